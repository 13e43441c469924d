"""Packed and fused matmuls and short norms, against the naive reference."""

import numpy as np
import pytest
import torch

from arctic_core import Sample
from arctic_core.engine.model import onednn, packed_linear, short_norms
from tests.support import reference
from tests.support.ticking import generate, new_sampler
from tests.support.tiny_models import PLAIN, SHARING

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN here")
PROMPTS = [[5, 9, 14, 7], [8] * 11]


@pytest.fixture(autouse=True)
def matmuls(monkeypatch):
    """For each call into oneDNN, whether its weights were packed. Every layer counts as large."""
    calls, real = [], onednn.matmul
    monkeypatch.setattr(onednn, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(onednn, "matmul", lambda *all: calls.append(all[1].is_mkldnn) or real(*all))
    return calls


def assert_matches_the_reference(sampler, folder):
    model = reference.load(folder)
    for prompts in (PROMPTS, PROMPTS[:1]):
        for prompt, reply in zip(prompts, generate(sampler, prompts, max_tokens=5), strict=True):
            np.testing.assert_allclose(
                reply.logprobs, reference.reply_logprobs(model, prompt, reply), atol=1e-4
            )


@pytest.mark.parametrize("architecture", [*SHARING, *PLAIN])
def test_packed_weights_match_the_naive_reference(architecture, tiny_model, matmuls):
    sampler = new_sampler(tiny_model(architecture))
    matmuls.clear()
    assert_matches_the_reference(sampler, tiny_model(architecture))
    assert any(matmuls)


def test_layers_with_one_input_are_one_matmul(tiny_model, matmuls):
    sampler = new_sampler(tiny_model())
    matmuls.clear()
    generate(sampler, PROMPTS, max_tokens=3)
    assert matmuls == [True] * 3 * (2 * 4 + 1)


@pytest.mark.parametrize("architecture", ["llama", "phi", "gpt2"])
def test_weights_are_not_copied_where_memory_is_short(architecture, tiny_model, matmuls, monkeypatch):
    monkeypatch.setattr(packed_linear, "free_memory", lambda device: 1000)
    sampler = new_sampler(tiny_model(architecture))
    matmuls.clear()
    assert_matches_the_reference(sampler, tiny_model(architecture))
    assert set(matmuls) == {False}


def test_the_probe_turns_off_a_shortcut_that_is_wrong(tiny_model, monkeypatch):
    real = onednn.matmul
    monkeypatch.setattr(onednn, "matmul", lambda *all: real(*all) * (1.01 if all[1].is_mkldnn else 1))
    assert_matches_the_reference(new_sampler(tiny_model()), tiny_model())


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("phi", None),
        ("llama", None),
        ("gpt2", None),
        ("llama", {"rank": 4}),
        ("llama", {"rank": 4, "target_modules": ["k_proj", "lm_head"]}),
    ],
)
def test_packed_weights_follow_syncs_and_sleep(architecture, lora, tiny_model, make_client, matmuls):
    client, params = make_client(tiny_model(architecture), lora=lora), {"max_tokens": 5, "ignore_eos": True}
    for step, ops in enumerate(
        ([], [client.sleep_inference], [client.sleep_inference, client.wake_inference])
    ):
        reference.train(client, 1, step)
        for op in (*ops, client.sync_weights, *ops):
            op().result()
        matmuls.clear()
        (reply,) = client.generate(PROMPTS[:1], params).result()
        assert any(matmuls)
        scored = client.fwd_no_grad([Sample(PROMPTS[0] + reply.token_ids)]).result().logprobs[0]
        np.testing.assert_allclose(reply.logprobs, scored[len(PROMPTS[0]) :], atol=1e-4)
        assert client.weight_norm().result().in_sync


def test_sleep_frees_the_packed_copy(tiny_model):
    sampler = new_sampler(tiny_model())
    fused = sampler.model.packed_linears._fused
    assert {each.packed is None for each in fused} == {False}
    sampler.sleep()
    assert {each.packed is None for each in fused} == {True}


@pytest.mark.parametrize(
    ("architecture", "count"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("cohere", 0)]
)
def test_only_plain_rms_norms_are_shortened(architecture, count, tiny_model):
    assert len(short_norms.shorten_norms(reference.load(tiny_model(architecture)))) == count
