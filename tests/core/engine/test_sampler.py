import threading

import numpy as np
import pytest
import torch

from arctic_core import BackendError, ConfigError, InputError, Sample
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.trainer import Trainer
from tests.support import reference
from tests.support.tiny_models import EOS, SECOND_EOS, TOKENS, VOCAB_SIZE, tiny_tokenizer

PROMPT = [5, 9, 14, 7]
LONG = {"max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_model):
    return reference.load(tiny_model()).requires_grad_(False)


def as_sample(reply, prompt=PROMPT):
    pad, ones = [0] * len(prompt), [1] * len(reply.token_ids)
    return Sample(prompt + reply.token_ids, pad + ones, pad + ones, pad + reply.logprobs)


def assert_frequencies(client, params, expected, count=4000):
    replies = client.generate([PROMPT], params | {"n": count, "max_tokens": 1, "seed": 0}).result()
    found = np.bincount([reply.token_ids[0] for reply in replies], minlength=VOCAB_SIZE) / count
    assert not found[expected == 0].any()
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected * (1 - expected) / count) + 1 / count).all()
    return replies


def assert_matches_trainer(client, replies, temperature=1.0):
    scored = client.fwd_no_grad([as_sample(reply) for reply in replies], temperature).result().logprobs
    for reply, row in zip(replies, scored, strict=True):
        np.testing.assert_allclose(reply.logprobs, row[len(PROMPT) :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("penalty", [1.0, 1.8])
def test_greedy_equals_transformers_generate(penalty, client, model):
    params = {"temperature": 0, "max_tokens": 25, "min_tokens": 10, "repetition_penalty": penalty}
    (reply,) = client.generate([PROMPT], params).result()
    expected = model.generate(
        torch.tensor([PROMPT]), max_new_tokens=25, min_new_tokens=10, repetition_penalty=penalty
    )
    assert reply.token_ids == expected[0, len(PROMPT) :].tolist()
    np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, PROMPT, reply), atol=1e-4)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_p": 1e-9},
        {"min_p": 0.3},
        {"top_k": 8, "top_p": 0.7, "temperature": 1.4},
    ],
)
def test_filters_equal_those_of_transformers(params, client, model):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = reference.distributions(model, PROMPT, params.get("temperature", 1.0))[-1:]
    for key, warper in (
        ("min_p", MinPLogitsWarper),
        ("top_k", TopKLogitsWarper),
        ("top_p", TopPLogitsWarper),
    ):
        scores = warper(params[key])(None, scores) if key in params else scores
    expected = scores.softmax(-1)[0].numpy()
    for reply in assert_frequencies(client, params | {"logprobs_mode": "processed"}, expected)[:50]:
        assert reply.logprobs[0] == pytest.approx(np.log(expected[reply.token_ids[0]]), abs=1e-4)


def test_filters_leave_the_default_logprobs_comparable_with_the_trainer(client):
    params = LONG | {"n": 4, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3, "temperature": 0.7}
    assert_matches_trainer(client, client.generate([PROMPT], params).result(), 0.7)


def test_min_tokens_and_stop_ids(client):
    stops = list(range(3, 30))
    for reply in client.generate([PROMPT], {"n": 30, "min_tokens": 4, "stop_token_ids": stops}).result():
        assert (len(reply.token_ids) > 4, reply.finish_reason) == (True, "stop")
        assert [token in (EOS, *stops) for token in reply.token_ids] == [False] * (
            len(reply.token_ids) - 1
        ) + [True]


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_ends_the_reply_where_it_first_appears(include, client):
    params = LONG | {"n": 12, "seed": 3}
    free = client.generate([PROMPT], params).result()
    stops = [free[0].text[5:8], free[1].text[3:5], "b"]
    stopped = client.generate(
        [PROMPT], params | {"stop": stops, "include_stop_str_in_output": include}
    ).result()
    for whole, reply in zip(free, stopped, strict=True):
        texts = [
            tiny_tokenizer().decode(whole.token_ids[:end], skip_special_tokens=True) for end in range(21)
        ]
        end = next((end for end, text in enumerate(texts) if any(stop in text for stop in stops)), None)
        if end is None:
            assert (reply.token_ids, reply.text) == (whole.token_ids, whole.text)
            continue
        start, stop = min((texts[end].find(stop), stop) for stop in stops if stop in texts[end])
        assert (reply.token_ids, reply.finish_reason) == (whole.token_ids[:end], "stop")
        assert reply.text == texts[end][:start] + (stop if include else "")


def test_without_max_tokens_a_reply_runs_to_max_seq_len(make_client):
    (reply,) = make_client(max_seq_len=10).generate([PROMPT], {"ignore_eos": True}).result()
    assert (len(reply.token_ids), reply.finish_reason) == (6, "length")


def test_a_model_without_a_tokenizer_gives_no_text(tiny_model, make_client):
    client = make_client(tiny_model(tokenizer=False))
    assert client.generate([PROMPT], LONG).result()[0].text is None
    with pytest.raises(InputError, match="needs a tokenizer"):
        client.generate([PROMPT], {"stop": "a"})


def test_a_crowded_prompt_beside_many_lone_ones(client, model):
    prompts = [PROMPT] * 60 + [[first, 4] for first in range(3, 33)]
    for prompt, reply in zip(
        prompts, client.generate(prompts, LONG | {"max_tokens": 4}).result(), strict=True
    ):
        np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, prompt, reply), atol=1e-4)


def test_a_cache_budget_too_small_for_one_sequence_is_refused(make_client):
    with pytest.raises(ConfigError, match=r"max_cache_tokens=55 is too small.*Raise it to 56"):
        make_client(max_cache_tokens=55, max_seq_len=24)
    client = make_client(max_cache_tokens=56, max_seq_len=24)
    assert len(client.generate([PROMPT], LONG | {"n": 5}).result()) == 5


def test_diverged_weights_fail_the_call_and_a_checkpoint_mends_it(client):
    saved = client.save_checkpoint().result()
    client.fwd_bwd(reference.grouped_samples())
    client.step(learning_rate=1e38)
    client.sync_weights()
    with pytest.raises(BackendError, match="NaN or infinite logits"):
        client.generate([PROMPT], LONG).result()
    client.load_checkpoint(saved.path)
    assert_matches_trainer(client, client.generate([PROMPT], LONG).result())


def test_sampled_ids_reach_the_trainer_without_a_detour_through_text(client):
    a_then_b = [TOKENS.index("a"), TOKENS.index("b")]
    others = [token for token in range(VOCAB_SIZE) if token not in a_then_b]
    forced = {"n": 40, "min_tokens": 2, "max_tokens": 2, "stop_token_ids": others, "temperature": 3.0}
    reply = next(reply for reply in client.generate([PROMPT], forced).result() if reply.token_ids == a_then_b)
    assert tiny_tokenizer()(reply.text)["input_ids"] == [TOKENS.index("ab")]
    metrics = client.fwd_bwd([as_sample(reply)], temperature=3.0).result().metrics
    assert (metrics["num_targets"], metrics["ratio"]) == (2, pytest.approx(1, abs=1e-4))


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.5])
def test_sampler_and_trainer_apply_the_same_temperature(temperature, client, model):
    replies = client.generate([PROMPT], LONG | {"n": 4, "temperature": temperature}).result()
    assert_matches_trainer(client, replies, temperature)
    np.testing.assert_allclose(
        replies[0].logprobs, reference.reply_logprobs(model, PROMPT, replies[0], temperature), atol=1e-4
    )


def test_an_eos_keeps_its_own_logprob_and_none_is_added(client):
    replies = client.generate([PROMPT], {"n": 64, "max_tokens": 20}).result()
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}
    for reply in replies:
        assert (reply.token_ids[-1] == EOS) == (reply.finish_reason == "stop")
        assert len(reply.token_ids) == len(reply.logprobs) <= 20
    assert min(reply.logprobs[-1] for reply in replies if reply.finish_reason == "stop") < -3
    assert_matches_trainer(client, replies)


def test_the_models_generation_defaults_are_not_applied(tiny_model, make_client, model):
    client = make_client(tiny_model(generation={"do_sample": True, "top_k": 1, "temperature": 0.1}))
    assert_frequencies(client, {}, reference.distributions(model, PROMPT)[-1].exp().numpy())


def test_every_eos_id_stops(tiny_model, make_client):
    client = make_client(tiny_model(generation={"eos_token_id": [EOS, SECOND_EOS]}))
    replies = client.generate([PROMPT], {"n": 60, "max_tokens": 40}).result()
    assert {reply.token_ids[-1] for reply in replies if reply.finish_reason == "stop"} == {EOS, SECOND_EOS}
    for reply in replies:
        assert not {EOS, SECOND_EOS} & set(reply.token_ids[:-1])
        assert reply.finish_reason == "stop" or reply.token_ids[-1] not in (EOS, SECOND_EOS)


def test_a_seed_repeats_a_call_without_duplicating_its_samples(client):
    def sample(prompts, **params):
        return [tuple(reply.token_ids) for reply in client.generate(prompts, LONG | params).result()]

    group = sample([PROMPT], n=8, seed=1)
    assert len(set(group)) == 8
    assert sample([PROMPT] * 8, seed=1) == sample([PROMPT], n=8, seed=1) == group
    assert len({*group, *sample([PROMPT], n=8, seed=2), *sample([PROMPT], n=8), *sample([PROMPT], n=8)}) == 32


def test_the_config_seed_repeats_a_run_in_any_order_of_prompts(make_client):
    def sample(seed, prompts):
        return [reply.token_ids for reply in make_client(seed=seed).generate(prompts, LONG).result()]

    assert sample(1, [PROMPT, [8]]) == sample(1, [[8], PROMPT])[::-1] != sample(2, [PROMPT, [8]])


def test_a_sync_during_sampling_mixes_no_versions(make_client, model):
    from arctic_core import create_arctic_rl_client

    client, decoding = make_client(), threading.Event()
    reference.train(client, 2)
    with (
        create_arctic_rl_client(client.reconnect_config()) as other,
        torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: decoding.set()),
    ):
        running = other.generate([PROMPT], LONG | {"max_tokens": 600})
        assert decoding.wait(30)
        assert client.sync_weights().result().weight_version == 2
        after = client.generate([PROMPT], LONG | {"n": 2}).result()
        (before,) = running.result()
    assert (before.weight_version, after[0].weight_version) == (0, 2)
    np.testing.assert_allclose(before.logprobs, reference.reply_logprobs(model, PROMPT, before), atol=1e-4)
    assert_matches_trainer(client, after)
    assert not np.allclose(after[0].logprobs, reference.reply_logprobs(model, PROMPT, after[0]), atol=1e-2)


def test_waking_keeps_the_synced_weights(client):
    reference.train(client, 1)
    for op in (client.sync_weights, client.sleep_inference, client.wake_inference, client.reset_prefix_cache):
        op().result()
    replies = client.generate([PROMPT], LONG).result()
    assert replies[0].weight_version == 1
    assert_matches_trainer(client, replies)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_withheld_tensor_is_named(dtype, tiny_model, make_client, monkeypatch):
    client, tied = make_client(tiny_model(tie_word_embeddings=True), dtype=dtype), "model.embed_tokens.weight"
    assert client.weight_norm().result().in_sync
    stale, real = reference.saved_state(client)[tied], Trainer.weights
    reference.train(client, 1)

    def without(self):
        return real(self) | {
            "shapes": {name: shape for name, shape in real(self)["shapes"].items() if name != tied}
        }

    monkeypatch.setattr(Trainer, "weights", without)
    with pytest.raises(BackendError, match=f"missing: {tied}"):
        client.sync_weights().result()
    assert client.generate([PROMPT], LONG).result()[0].weight_version == 0

    monkeypatch.setattr(
        Trainer, "weights", lambda self: real(self) | {"pieces": [*real(self)["pieces"], (tied, 0, stale)]}
    )
    client.sync_weights()
    assert client.weight_norm().result().mismatched == [tied]

    monkeypatch.undo()
    client.sync_weights()
    norms = client.weight_norm().result()
    assert norms.in_sync
    assert norms.sampling_norm == pytest.approx(norms.training_norm, rel=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt2", "deepseek_v3"])
@pytest.mark.parametrize("max_cache_tokens", [None, 600])
def test_later_turns_reuse_earlier_ones_until_the_weights_change(
    architecture, max_cache_tokens, make_client, tiny_model, monkeypatch
):
    folder, rng, computed = tiny_model(architecture), np.random.default_rng(0), []
    client = make_client(folder, max_seq_len=128, max_cache_tokens=max_cache_tokens)
    model, prefill = reference.load(folder), CausalLM.packed_hidden_states
    monkeypatch.setattr(
        CausalLM,
        "packed_hidden_states",
        lambda own, ids, *rest: computed.append(len(ids)) or prefill(own, ids, *rest),
    )
    system = reference.tokens(rng, 9)
    rows = [system + reference.tokens(rng, length) for length in (0, 2, 20)] * 2
    for turn in range(4):
        computed.clear()
        replies = client.generate(rows, {"max_tokens": 6}).result()
        for row, reply in zip(rows, replies, strict=True):
            np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, row, reply), atol=1e-4)
        assert not turn or max_cache_tokens or sum(computed) <= 4 * len(rows)
        rows = [
            row + reply.token_ids + reference.tokens(rng, 3) for row, reply in zip(rows, replies, strict=True)
        ]

    reference.train(client, 1)
    client.sync_weights()
    (reply,) = client.generate(rows[:1], {"max_tokens": 4}).result()
    scored = client.fwd_no_grad([Sample(rows[0] + reply.token_ids)]).result().logprobs[0]
    np.testing.assert_allclose(reply.logprobs, scored[len(rows[0]) :], atol=1e-4)


def test_drawing_in_bursts_as_on_a_gpu_changes_no_sample_and_reads_once_a_burst(make_client, monkeypatch):
    def sample(client):
        params = [{"min_tokens": 11}, {"top_k": 9, "stop": "z"}, {"temperature": 0.5, "ignore_eos": True}]
        calls = [
            client.generate([PROMPT, [9]], {"n": 3, "max_tokens": 33, "seed": 1} | each) for each in params
        ]
        return [(reply.token_ids, reply.finish_reason) for call in calls for reply in call.result()]

    client, reads = make_client(training_gpus=0), []
    expected = sample(client)
    monkeypatch.setattr("arctic_core.engine.sampler.BURST_TOKENS", {"cpu": 8})
    for name in ("tolist", "item", "__bool__", "__int__", "numpy", "cpu"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *all, read=read: reads.append(read) or read(*all))
    assert sample(client) == expected
    assert len(reads) <= 2 * (1 + 32 // 8)


def test_a_sync_that_breaks_off_stops_sampling_until_the_next(client, monkeypatch):
    def breaking(self):
        def pieces():
            yield real(self)["pieces"][0]
            raise ConnectionError("on purpose")

        return real(self) | {"pieces": pieces()}

    real = Trainer.weights
    monkeypatch.setattr(Trainer, "weights", breaking)
    client.sync_weights()
    with pytest.raises(BackendError, match="left mixed weights"):
        client.generate([PROMPT]).result()
    monkeypatch.undo()
    client.sync_weights()
    assert client.generate([PROMPT], {"max_tokens": 2}).result()
