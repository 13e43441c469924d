"""The engine against each architecture's own plain forward pass."""

import inspect

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertLMHeadModel, RecurrentGemmaConfig, RecurrentGemmaForCausalLM
from transformers.models.gptj import modeling_gptj

from arctic_core import BackendError, ModelError, Sample
from arctic_core.engine import probe
from arctic_core.engine.model import onednn
from arctic_core.engine.model.packing import PrefixTree
from arctic_core.engine.model.tree_attention import TreeAttention
from tests.support import reference
from tests.support.tiny_models import GROUPED, PLAIN, SHARING, SIZES

ARCHITECTURES = [*SHARING, *PLAIN]
SHARERS = {*SHARING, *(["gptj"] if "ALL_ATTENTION_FUNCTIONS" in inspect.getsource(modeling_gptj) else [])}


def varied_samples():
    rng = np.random.default_rng(1)
    samples = reference.grouped_samples(reply_lengths=(1, 3, 5, 9, 150), prompt_lengths=(12, 7))
    two_turns = reference.tokens(rng, 30)
    return [
        *samples,
        samples[2],  # the same row twice
        Sample(samples[-1].token_ids[:20]),  # a prefix of another row, trained on its prompt too
        Sample(two_turns, [0] * 5 + [1] * 5 + [0] * 6 + [1] * 8 + [0] * 6),
        Sample(reference.tokens(rng, 2)),
    ]


def check_scores_and_gradient(client, model):
    samples = varied_samples()
    scored = client.fwd_no_grad(samples, 0.8, entropy=True).result()
    with torch.no_grad():
        for sample, logprobs, entropies in zip(samples, scored.logprobs, scored.entropies, strict=True):
            for found, naive in ((logprobs, reference.logprobs), (entropies, reference.entropies)):
                expected = naive(model, sample.token_ids, 0.8).numpy() * sample.loss_mask
                np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)

    result = client.fwd_bwd(samples, "cross_entropy", 0.8).result()
    loss = reference.cross_entropy(model, samples, 0.8)
    assert result.loss == pytest.approx(loss.item(), abs=1e-5)
    reference.assert_same_gradient(reference.take_gradient(client), reference.gradient_of(loss, model))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logprobs_and_gradient_match_the_naive_reference(architecture, recompute, tiny_model, make_client):
    client = make_client(tiny_model(architecture), sampling_gpus=0, activation_checkpointing=recompute)
    assert client.capabilities.shares_prompts == (architecture in SHARERS)
    check_scores_and_gradient(client, reference.load(tiny_model(architecture)))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampler_matches_the_naive_reference(architecture, tiny_model, make_client):
    client = make_client(tiny_model(architecture), training_gpus=0, max_concurrent_sequences=5)
    assert client.capabilities.shares_prompts == (architecture in SHARERS)
    model = reference.load(tiny_model(architecture))
    rng = np.random.default_rng(2)
    work = [(reference.tokens(rng, length), limit) for length, limit in ((11, 12), (1, 3), (40, 8), (4, 1))]
    futures = [client.generate([prompt], {"n": 3, "max_tokens": limit}) for prompt, limit in work]
    for (prompt, _), future in zip(work, futures, strict=True):
        for reply in future.result():
            with torch.no_grad():  # token by token, as LongRoPE changes with the length so far
                expected = [
                    reference.distributions(model, prompt + reply.token_ids[:index])[-1, token]
                    for index, token in enumerate(reply.token_ids)
                ]
            np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "phi"])
def test_onednn_layers_match_the_naive_reference(architecture, tiny_model, make_client, monkeypatch):
    monkeypatch.setattr(onednn, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(onednn, "is_faster", torch.backends.mkldnn.is_available)
    client = make_client(tiny_model(architecture), sampling_gpus=0, device="cpu")
    assert client.capabilities.shares_prompts
    check_scores_and_gradient(client, reference.load(tiny_model(architecture)))


def test_the_numeric_probe_alone_sends_an_inexact_model_to_the_plain_path(
    tiny_model, make_client, monkeypatch
):
    monkeypatch.setattr(probe, "_obstacle_to_sharing", lambda model: None)
    client = make_client(tiny_model("lfm2"))
    assert not client.capabilities.shares_prompts
    check_scores_and_gradient(client, reference.load(tiny_model("lfm2")))


def test_recurrent_layers_that_the_config_does_not_list_rule_sharing_out(tmp_path, make_client, caplog):
    layers = {"lru_width": 32, "block_types": ["recurrent", "attention"]}
    RecurrentGemmaForCausalLM(RecurrentGemmaConfig(vocab_size=50, **GROUPED, **layers)).save_pretrained(
        tmp_path
    )
    assert not make_client(str(tmp_path), sampling_gpus=0, dtype="bfloat16").capabilities.shares_prompts
    assert "layers other than attention" in caplog.text


def test_longrope_shares_prompts_below_its_switch(tiny_model, make_client):
    assert make_client(tiny_model("phi3"), max_seq_len=16).capabilities.shares_prompts


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_bfloat16_shares_prompts_and_stays_near_the_reference(architecture, tiny_model, make_client):
    client = make_client(tiny_model(architecture), dtype="bfloat16")
    assert client.capabilities.shares_prompts
    model, samples = reference.load(tiny_model(architecture)), reference.grouped_samples()
    (reply,) = client.generate([[5, 6, 7]], {"max_tokens": 12, "ignore_eos": True}).result()
    np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, [5, 6, 7], reply), atol=0.1)
    client.fwd_bwd(samples, "cross_entropy")
    expected = reference.gradient_of(reference.cross_entropy(model, samples), model)
    reference.assert_same_gradient(reference.take_gradient(client), expected, tolerance=0.1)


def test_a_published_model_keeps_every_shortcut_in_bfloat16(make_client, caplog):
    """Its rounding noise is near the fixed tolerance, which that of a tiny random model is not."""
    client = make_client("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
    assert client.capabilities.shares_prompts
    assert "because" not in caplog.text


def test_a_wrong_mask_does_not_pass_for_rounding_in_bfloat16(make_client, monkeypatch, caplog):
    real = PrefixTree.of

    def leaking(rows):
        tree = real(rows)
        tree.subtree_ends[:] = len(tree.token_ids)
        return tree

    monkeypatch.setattr(PrefixTree, "of", leaking)
    assert not make_client(dtype="bfloat16").capabilities.shares_prompts
    assert "sharing does not reproduce its forward pass" in caplog.text


def test_a_probe_that_raises_says_so_and_a_lack_of_memory_stops_the_start(make_client, monkeypatch, caplog):
    def failing(error):
        def attend(*_):
            raise error

        monkeypatch.setattr(TreeAttention, "attend", attend)

    failing(RuntimeError("tensors on two devices"))
    assert not make_client().capabilities.shares_prompts
    assert "sharing raises RuntimeError: tensors on two devices (test_architectures.py:" in caplog.text
    failing(torch.OutOfMemoryError("no room"))
    with pytest.raises(BackendError, match="ran out of memory"):
        make_client()


def test_a_model_that_sees_later_tokens_is_refused(tmp_path, make_client):
    BertLMHeadModel(BertConfig(vocab_size=50, initializer_range=0.2, **SIZES)).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="lets tokens see later ones"):
        make_client(str(tmp_path))


def test_a_model_with_missing_weights_is_refused(tmp_path, tiny_model, make_client):
    reference.load(tiny_model()).model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"no weights for lm_head\.weight"):
        make_client(str(tmp_path))
