"""FlexAttention on a prefix tree. Only Inductor's kernels read the block lists, so we check those apart."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import masking_utils

from arctic_core.engine.model import block_lists, causal_lm
from arctic_core.engine.model.attention import AttentionScoreParams, MaskRule, UnsupportedAttentionError
from arctic_core.engine.model.block_lists import BlockLists
from arctic_core.engine.model.flex_attention import FlexTreeAttention
from arctic_core.engine.model.packing import PrefixTree
from arctic_core.engine.model.tree_attention import TreeAttention
from tests.core.engine import packed_rows
from tests.core.engine.packed_rows import CPU
from tests.support import reference

pytestmark = packed_rows.COMPILER_WARNINGS

TracedFlex = partial(FlexTreeAttention, backend="aot_eager")
PLAIN_SCORES = AttentionScoreParams(0.3, None, None)


@pytest.fixture(autouse=True)
def small_blocks_and_cpu_gradients(monkeypatch):
    monkeypatch.setattr(block_lists, "BLOCK_TOKENS", 8)
    # torch refuses gradients on a CPU because Inductor has no kernel for them there.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


def rule_of(kind, size):
    if kind == "causal":
        return MaskRule(None, masking_utils.causal_mask_function, None)
    if kind == "window":
        return MaskRule(None, masking_utils.sliding_window_causal_mask_function(size), size)
    return MaskRule(None, masking_utils.chunked_causal_mask_function(size, torch.zeros(1, dtype=int)), size)


def random_starts(rng, tree):
    starts = [int(rng.integers(*bounds, endpoint=True)) for bounds in pairwise(tree.bounds)]
    return [min(starts[0], tree.bounds[1] - 1), *starts[1:]]


def random_states(tree, starts):
    num_queries, num_keys = sum(tree.bounds[1:]) - sum(starts), len(tree.token_ids)
    return torch.randn(1, 6, num_queries, 16), *torch.randn(2, 1, 2, num_keys, 16)


def listed(counts, indices, width):
    matrix = np.zeros((len(counts), width), int)
    for row, count in enumerate(counts):
        np.add.at(matrix[row], indices[row, :count], 1)
    return matrix


@pytest.mark.parametrize("seed", range(60))
def test_block_lists_hold_exactly_the_blocks_that_the_models_rule_shows(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([2, 4, 8]))
    monkeypatch.setattr(block_lists, "BLOCK_TOKENS", size)
    tree = PrefixTree.of(packed_rows.random_rows(rng, rng.integers(1, 12), rng.integers(2, 60)))
    starts = random_starts(rng, tree) if seed % 2 else tree.bounds[:-1]
    rule = rule_of(["causal", "window", "chunks"][seed % 3], int(rng.integers(1, 40)))
    mask = FlexTreeAttention(tree, CPU, starts)._mask(rule)
    first, own, ends = (each.numpy() for each in mask[:3])
    keys = np.arange(len(ends))
    visible = (first[:, None] <= keys) & (keys <= own[:, None]) & (own[:, None] < ends)

    expected = []
    for path, start, end in zip(tree.paths, starts, tree.bounds[1:], strict=True):
        for position in tree.positions[start:end]:
            allowed = rule.allows(torch.tensor(position), torch.arange(len(path))).numpy()
            expected.append(np.isin(keys, path[allowed]))
    np.testing.assert_array_equal(visible[: len(expected)], expected)

    blocks = [visible[low : len(expected)][:size] for low in range(0, len(own), size)]
    blocks = [block.reshape(len(block), len(keys) // size, size) for block in blocks]
    some = np.array([block.any((0, 2)) for block in blocks])
    full = some & [block.all((0, 2)) for block in blocks]
    tables, partly = {name: table.numpy() for name, table in mask.tables.items()}, some & ~full
    for name, matrix in {"kv": partly, "full_kv": full, "q": partly.T, "full_q": full.T}.items():
        found = listed(tables[f"{name}_num_blocks"], tables[f"{name}_indices"], matrix.shape[1])
        np.testing.assert_array_equal(found, matrix)
    for side in ("kv", "q"):
        assert tables[f"{side}_indices"].shape == tables[f"full_{side}_indices"].shape


def test_block_lists_under_a_window_grow_with_the_tokens_not_their_square():
    tree = PrefixTree.of([np.zeros(8000, np.int64)])
    lists = BlockLists.of(tree, [0], np.maximum(tree.positions - 31, 0))
    assert {table.shape for table in lists.tables.values()} == {(1000,), (1000, 5)}


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_values_and_gradients_match_the_reference(architecture, tiny_model):
    folder = tiny_model(architecture)
    model, naive = packed_rows.load(folder), reference.load(folder)
    rng = np.random.default_rng(0)
    prompt = reference.tokens(rng, 21)
    rows = [np.array([*prompt, *row]) for row in packed_rows.random_rows(rng, 5, 14)] + [np.array([2, 9])]
    for num_early in (0, 19):
        packed_rows.assert_matches_reference(model, naive, rows, TracedFlex, num_early)


def test_one_graph_serves_all_token_counts_windows_and_layouts():
    counter, rng = CompileCounterWithBackend("eager"), np.random.default_rng(0)
    rows = [[np.zeros(length, np.int64)] for length in (16, 1, 2, 6, 8, 64, 128)]
    for index, each in enumerate(rows + [packed_rows.random_rows(rng, 6, 40) for _ in range(12)]):
        tree, rule = PrefixTree.of(each), rule_of(["causal", "window", "chunks"][index % 3], 3 + index)
        starts = random_starts(rng, tree) if index % 2 else tree.bounds[:-1]
        states = random_states(tree, starts)
        if index % 4 == 3:
            states = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in states]
        found = FlexTreeAttention(tree, CPU, starts, backend=counter).attend(*states, rule, PLAIN_SCORES)
        torch.testing.assert_close(
            found, TreeAttention(tree, CPU, starts).attend(*states, rule, PLAIN_SCORES)
        )
    assert counter.frame_count == 1


def test_a_mask_of_another_kind_is_refused():
    tree = PrefixTree.of([np.zeros(9, np.int64)])
    strided = MaskRule(None, lambda batch, head, q, k: (k <= q) & ((q - k) % 2 == 0), 4)
    with pytest.raises(UnsupportedAttentionError, match="sliding window"):
        TracedFlex(tree, CPU).attend(*random_states(tree, [0]), strided, PLAIN_SCORES)


def test_it_refuses_to_run_uncompiled():
    tree = PrefixTree.of([np.zeros(9, np.int64)])
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(UnsupportedAttentionError, match="turned off"),
    ):
        TracedFlex(tree, CPU).attend(*random_states(tree, [0]), rule_of("causal", None), PLAIN_SCORES)


def test_the_sampler_prefills_with_the_models_plan(tiny_model, make_client, monkeypatch):
    seen_starts = []

    def plan(tree, device, starts=()):
        seen_starts.append(list(starts))
        return TracedFlex(tree, device, starts)

    monkeypatch.setattr(causal_lm, "TreeAttention", plan)
    folder = tiny_model("mistral")
    client, naive = make_client(folder, training_gpus=0), reference.load(folder)
    first = reference.tokens(np.random.default_rng(0), 40)
    for prompt in (first, [*first, 5, 6, 7]):
        [reply] = client.generate([prompt], {"max_tokens": 2, "ignore_eos": True}).result()
        np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(naive, prompt, reply), atol=1e-4)
    assert seen_starts[-1][0] >= 32
