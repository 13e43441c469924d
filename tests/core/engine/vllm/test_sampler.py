"""Real vLLM against stock transformers. A start takes many seconds, so these tests share one."""

import ipaddress
import os
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from arctic_core import ArcticRLClientConfig, BackendError, InputError, SamplingParams, UnsupportedError
from arctic_core.api.sampler_engine import WeightPiece
from arctic_core.api.sampling_params import sequence_requests
from arctic_core.engine.loaded_model import bit_checksum
from arctic_core.engine.vllm import sampler as front
from tests.core.engine.vllm.settings import HEAD, ON_CPU
from tests.support import reference
from tests.support.tiny_models import EOS, GROUPED, VOCAB_SIZE, tiny_tokenizer

pytestmark = pytest.mark.vllm

PROMPT = reference.tokens(np.random.default_rng(0), 70)
LONG = {"max_tokens": 40, "ignore_eos": True}


def new_model(seed):
    """Its files hold each expert apart, the trainer stacks them, and vLLM fuses them again."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    special = {"vocab_size": VOCAB_SIZE, "eos_token_id": EOS, "tie_word_embeddings": True}
    torch.manual_seed(seed)
    config = AutoConfig.for_model("qwen3_moe", **GROUPED | HEAD, **experts, **special, initializer_range=0.2)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    new_model(0).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "GLOO_SOCKET_IFNAME"):
            patch.delenv(name, raising=False)
        patch.setitem(front.BUFFER_BYTES, "cpu", 4096)  # smaller than most tensors
        before = dict(os.environ)
        engine = front.VllmSampler(ArcticRLClientConfig(model_name=folder, **ON_CPU), torch.device("cpu"))
        yield SimpleNamespace(
            engine=engine, environments=(before, dict(os.environ)), first=engine.fingerprint()
        )
        engine.close()


@pytest.fixture
def engine(started):
    sync(started.engine, new_model(0), 0)
    return started.engine


def pieces_of(model):
    """As two ranks would send them, the second first."""
    halves = [(name, len(weight) // 2, weight) for name, weight in model.named_parameters()]
    return [WeightPiece(name, at, weight[at:]) for name, at, weight in halves] + [
        WeightPiece(name, 0, weight[:at]) for name, at, weight in halves
    ]


def sync(engine, model, version, pieces=None):
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    engine.wake()
    engine.sync(shapes, pieces or pieces_of(model), version)


def submit(engine, prompts, **params):
    future = Future()
    params = SamplingParams(logprobs_mode="processed", **params)
    engine.submit(sequence_requests(prompts, params, engine.capabilities()), future)
    return future


def finish(engine, future):
    while engine.busy:
        engine.tick()
    return future.result(0)


def generate(engine, prompts, **params):
    return finish(engine, submit(engine, prompts, **params))


def assert_drawn_by(model, reply, temperature=1.0, prompt=PROMPT):
    expected = reference.reply_logprobs(model, prompt, reply, temperature)
    np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


def mismatched(fingerprint, model):
    own = {name: ("float32", bit_checksum(weight)) for name, weight in model.named_parameters()}
    return [name for name in own | fingerprint[1] if own.get(name) != fingerprint[1].get(name)]


def test_log_probs_are_the_models_before_and_after_a_sync(engine):
    for version, model in enumerate(map(new_model, (0, 1))):
        sync(engine, model, version)
        for _ in range(2):  # the second time from the prefix cache
            for reply in generate(engine, [PROMPT], n=3, temperature=0.7, **LONG):
                assert_drawn_by(model, reply, 0.7)
                assert (len(reply.token_ids), reply.finish_reason) == (40, "length")
                assert reply.weight_version == version


def test_filtered_log_probs_are_those_of_what_was_left(engine):
    filters = {"top_k": 5, "min_tokens": 6, "repetition_penalty": 1.3}
    (reply,) = generate(engine, [[4, 5]], max_tokens=6, **filters)
    model, seen = new_model(0), [4, 5]
    for token, logprob in zip(reply.token_ids, reply.logprobs, strict=True):
        logits = model(torch.tensor([seen])).logits[0, -1]
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        logits[EOS] = -torch.inf
        assert logprob == pytest.approx(float(logits[token] - logits.topk(5).values.logsumexp(0)), abs=1e-4)
        seen.append(token)


def test_penalties_and_biases_shape_the_draw_and_its_likeliest_tokens(engine):
    terms = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {7: 4.0, 8: -100}}
    (reply,) = generate(engine, [[4, 5]], max_tokens=12, ignore_eos=True, top_logprobs=30, **terms)
    model, drawn = new_model(0), reply.token_ids
    assert len(set(drawn)) < len(drawn)
    for at, found in enumerate(reply.top_logprobs):
        counts = torch.tensor(drawn[:at], dtype=torch.int64).bincount(minlength=VOCAB_SIZE)
        logits = model(torch.tensor([[4, 5, *drawn[:at]]])).logits[0, -1] - 0.25 * counts - 0.5 * (counts > 0)
        logits[[7, 8]] += torch.tensor([4.0, -100])
        values, tokens = (expected := logits.log_softmax(0)).topk(30)
        assert list(found) == tokens.tolist()
        np.testing.assert_allclose(
            [reply.logprobs[at], *found.values()], [expected[drawn[at]], *values], atol=1e-4
        )
    (reply,) = generate(engine, [[4, 5]], max_tokens=1, top_k=2, top_logprobs=5)
    assert [len(found) for found in reply.top_logprobs] == [2]


def test_a_seed_repeats_and_a_reply_ends_at_a_stop_token_or_string(engine):
    (whole,) = generate(engine, [PROMPT], seed=1, **LONG)
    at = next(
        at
        for at, token in enumerate(whole.token_ids)
        if at > 2 and token > 30 and token not in whole.token_ids[:at]
    )
    token = whole.token_ids[at]
    for stop in ({"stop_token_ids": [token]}, {"stop": engine.tokenizer.decode([token])}):
        (reply,) = generate(engine, [PROMPT], seed=1, **LONG, **stop)
        assert (reply.token_ids, reply.finish_reason) == (whole.token_ids[: at + 1], "stop")
    assert reply.text == engine.tokenizer.decode(whole.token_ids[:at], skip_special_tokens=True)
    ended = [each for each in generate(engine, [[4]], n=16, max_tokens=60) if each.finish_reason == "stop"]
    assert ended
    assert all(each.token_ids.index(EOS) == len(each.token_ids) - 1 for each in ended)


def test_replies_go_on_under_new_weights_and_say_which_drew_each_token(engine):
    models = [new_model(0), new_model(1)]
    future = submit(engine, [PROMPT], n=3, **LONG)
    engine.tick()
    sync(engine, models[1], 1)
    for reply in finish(engine, future):
        assert (reply.weight_version, set(reply.weight_versions)) == (0, {0, 1})
        under_each = [reference.reply_logprobs(model, PROMPT, reply) for model in models]
        np.testing.assert_allclose(reply.logprobs, np.choose(reply.weight_versions, under_each), atol=1e-4)
    assert generate(engine, [PROMPT], max_tokens=2)[0].weight_versions is None


def test_the_fingerprint_is_of_what_vllm_holds(started, engine, monkeypatch):
    assert mismatched(started.first, new_model(0)) == []
    model, lost = new_model(1), "model.layers.1.self_attn.k_proj.weight"
    sync(engine, model, 1, [piece for piece in pieces_of(model) if piece.name != lost])
    assert mismatched(engine.fingerprint(), model) == [lost]
    sync(engine, model, 1)
    norm = torch.cat([weight.flatten() for weight in model.parameters()]).norm().item()
    assert mismatched(found := engine.fingerprint(), model) == []
    assert found[0] == pytest.approx(norm, rel=1e-5)
    assert_drawn_by(model, generate(engine, [PROMPT], **LONG)[0])  # reading changed nothing


def test_a_sync_that_breaks_off_fails_running_replies_and_the_next_one_mends_it(engine):
    model, future = new_model(1), submit(engine, [PROMPT], **LONG)
    engine.tick()

    def half():
        yield from pieces_of(model)[:-5]
        raise BackendError("the trainer died")

    with pytest.raises(BackendError, match="the trainer died"):
        sync(engine, model, 1, half())
    assert "the trainer died" in str(future.exception(0))
    with pytest.raises(BackendError, match="mixed weights"):
        submit(engine, [PROMPT])
    sync(engine, model, 1)
    assert_drawn_by(model, generate(engine, [PROMPT], **LONG)[0])


def test_a_cancelled_or_bad_call_ends_alone(engine):
    kept, cancelled = (submit(engine, [PROMPT], max_tokens=limit, ignore_eos=True) for limit in (24, 180))
    engine.tick()
    cancelled.cancel()
    with pytest.raises(InputError, match=r"in place of temperature=0\.001"):
        submit(engine, [PROMPT], temperature=0.001)
    unfiltered = sequence_requests([PROMPT], SamplingParams(top_k=2), engine.capabilities())
    with pytest.raises(UnsupportedError, match="logprobs_mode='processed'"):
        engine.submit(unfiltered, Future())
    wider = engine.capabilities().replace(vocab_size=10**6, max_seq_len=10**6)
    for prompt, message in (([10**5], "token id 100000"), ([4] * 256, "vLLM refused")):
        with pytest.raises(InputError, match=message):
            engine.submit(sequence_requests([PROMPT, prompt], SamplingParams(**LONG), wider), Future())
    assert_drawn_by(new_model(0), finish(engine, kept)[0])
    assert engine._vllm.call("step") == [[]]  # vLLM has dropped the others too


def test_weights_that_are_not_finite_fail_the_call_and_not_the_sampler(engine):
    broken = new_model(0)
    broken.model.norm.weight[0] = torch.nan
    sync(engine, broken, 1)
    with pytest.raises(BackendError, match="NaN"):
        generate(engine, [PROMPT], **LONG)
    sync(engine, model := new_model(0), 2)
    assert_drawn_by(model, generate(engine, [PROMPT], **LONG)[0])


def test_it_listens_on_loopback_reports_nothing_and_leaves_our_environment_alone(started):
    assert started.environments[0] == started.environments[1]
    (child,) = (psutil.Process(each.pid) for each in started.engine._vllm._processes)
    addresses = [
        address.ip.removeprefix("::ffff:")
        for process in (child, *child.children(recursive=True))
        for link in process.net_connections()
        for address in (link.laddr, link.raddr)
        if address
    ]
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    # vLLM writes this file whenever it sends a report.
    assert not os.path.exists(os.path.expanduser("~/.config/vllm/usage_stats.json"))
