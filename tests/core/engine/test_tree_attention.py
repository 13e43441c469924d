"""The tiles that are too large to run whole, and the choice of kernel on a GPU."""

import numpy as np
import pytest
import torch

from arctic_core import Sample
from arctic_core.engine.model import tree_attention
from arctic_core.engine.model.attention import AttentionScoreParams
from arctic_core.engine.model.tree_attention import TreeAttention
from tests.core.engine import packed_rows
from tests.support import reference


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(tree_attention, "MAX_SCORES", 500)
    monkeypatch.setitem(tree_attention.TILE_TOKENS, "cpu", 30)


def rows_under_a_long_prompt():
    rng = np.random.default_rng(0)
    prompt = reference.tokens(rng, 70)
    return [np.array([*prompt, *row]) for row in packed_rows.random_rows(rng, 8, 25)]


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("num_early", [0, 65])
def test_tiles_in_slices_match_the_reference(architecture, num_early, tiny_model):
    model, naive = packed_rows.load(tiny_model(architecture)), reference.load(tiny_model(architecture))
    packed_rows.assert_matches_reference(model, naive, rows_under_a_long_prompt(), TreeAttention, num_early)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_slices_work_within_the_trainers_own_recomputation(checkpointing, tiny_model, make_client):
    folder = tiny_model("gemma2")
    client = make_client(folder, sampling_gpus=0, activation_checkpointing=checkpointing)
    samples = [Sample(row, [0, *[1] * (len(row) - 1)]) for row in rows_under_a_long_prompt()]
    client.fwd_bwd(samples, "cross_entropy")
    naive = reference.load(folder)
    expected = reference.gradient_of(reference.cross_entropy(naive, samples), naive)
    reference.assert_same_gradient(reference.take_gradient(client), expected)


@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt_oss"])
def test_what_a_long_row_saves_grows_with_its_length_not_the_square(architecture, tiny_model, monkeypatch):
    monkeypatch.setattr(tree_attention, "MAX_SCORES", 1 << 13)
    model = packed_rows.load(tiny_model(architecture))

    def saved_bytes(length):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
            packed_rows.shared_distributions(model, [np.full(length, 5)], TreeAttention)
        return sum(storage.nbytes() for storage in storages.values())

    assert saved_bytes(512) <= 4 * saved_bytes(128)


def test_tiles_on_a_gpu_keep_away_from_cudnn(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    allowed, cuda = [], torch.backends.cuda
    monkeypatch.setattr(
        tree_attention,
        "scaled_dot_product_attention",
        lambda *_, **__: allowed.append((cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled())),
    )
    states = torch.zeros(1, 2, 4, 8).as_subclass(OnGpu)
    tree_attention._fused_attention(states, states, states, None, AttentionScoreParams(1.0, None, None))
    assert allowed == [(False, True)]
    assert cuda.cudnn_sdp_enabled()
