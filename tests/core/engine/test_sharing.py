"""Shared prefixes: computed once, at a cost that follows the unique tokens, with no leak between rows."""

import numpy as np
import pytest

from arctic_core import Sample
from arctic_core.engine import scorer
from arctic_core.engine.model import tree_attention
from arctic_core.engine.model.packing import PrefixTree, num_unique_tokens, shared_batches
from tests.support import reference
from tests.support.tiny_models import VOCAB_SIZE


def branching_rows(rng, count):
    rows = [np.array(reference.tokens(rng, 3))]
    for _ in range(count - 1):
        parent = rows[rng.integers(len(rows))]
        stem = parent[: rng.integers(len(parent) + 1)].tolist()
        rows.append(
            np.array(stem + reference.tokens(rng, rng.integers(0 if stem else 1, 12)), dtype=np.int64)
        )
    return rows


@pytest.mark.parametrize("seed", range(40))
def test_micro_batches_hold_each_row_once_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    rows, limit = branching_rows(rng, 25), int(rng.integers(1, 120))
    batches = list(shared_batches(rows, limit, enough=int(rng.integers(1, limit + 1))))
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    for batch in batches:
        members = [rows[index] for index in batch]
        tree = PrefixTree.of(members)
        prefixes = {tuple(row[:length]) for row in members for length in range(1, len(row) + 1)}
        assert len(tree.token_ids) == num_unique_tokens(members) == len(prefixes)
        assert len(prefixes) <= max(limit, len(members[0]))
        for row, path in zip(members, tree.paths, strict=True):
            assert tree.token_ids[path].tolist() == row.tolist()
            assert tree.positions[path].tolist() == list(range(len(row)))


@pytest.mark.parametrize("seed", range(12))
def test_any_prefix_tree_tiling_and_chunking_gives_the_naive_gradient(
    seed, tiny_model, make_client, monkeypatch
):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(
        tree_attention, "TILE_TOKENS", dict.fromkeys(("cpu", "cuda"), int(rng.integers(1, 30)))
    )
    monkeypatch.setattr(
        scorer, "LOGITS_PER_CHUNK", dict.fromkeys(("cpu", "cuda"), VOCAB_SIZE * int(rng.integers(1, 30)))
    )
    folder = tiny_model(["llama", "gemma2", "mistral"][seed % 3])
    client = make_client(folder, sampling_gpus=0, max_tokens_per_micro_batch=int(rng.integers(10, 150)))
    samples = [Sample(row, [0, *rng.integers(2, size=len(row) - 1)]) for row in branching_rows(rng, 16)]
    client.fwd_bwd(samples, "cross_entropy")
    model = reference.load(folder)
    expected = reference.gradient_of(reference.cross_entropy(model, samples), model)
    reference.assert_same_gradient(reference.take_gradient(client), expected)


def test_training_and_scoring_compute_each_prompt_once(client, embedded_tokens):
    rng = np.random.default_rng(0)
    prompts = [[first, *reference.tokens(rng, 299)] for first in (3, 4)]
    samples = [
        reference.make_sample(rng, prompt, [3 + index, *reference.tokens(rng, 32)])
        for index in range(8)
        for prompt in prompts
    ]
    unique = 2 * (300 + 8 * 32)
    assert client.fwd_bwd(samples).result().metrics["num_computed_tokens"] == sum(embedded_tokens) == unique
    client.fwd_no_grad(samples).result()
    assert sum(embedded_tokens) == 2 * unique


def test_sampling_computes_each_prompt_once_even_when_its_group_takes_turns(make_client, embedded_tokens):
    client = make_client(max_concurrent_sequences=3)
    embedded_tokens.clear()
    prompts = [[3] * 100, [4] * 60] * 4
    client.generate(prompts, {"max_tokens": 5, "ignore_eos": True}).result()
    assert sum(embedded_tokens) == 160 + 8 * 4


def test_attention_work_grows_with_the_tokens_not_their_square(make_client, monkeypatch):
    client = make_client(max_tokens_per_micro_batch=1 << 20)
    products = []
    real = tree_attention.scaled_dot_product_attention

    def counting(query, key, *rest, **options):
        products.append(query.shape[2] * key.shape[2])
        return real(query, key, *rest, **options)

    monkeypatch.setattr(tree_attention, "scaled_dot_product_attention", counting)
    rng = np.random.default_rng(0)
    prompt = reference.tokens(rng, 200)

    def work(num_rows):
        products.clear()
        client.fwd_no_grad([Sample(prompt + reference.tokens(rng, 20)) for _ in range(num_rows)]).result()
        return sum(products)

    assert work(400) < 11 * work(40)


def test_packed_rows_do_not_see_each_other(client):
    samples = reference.grouped_samples()
    before = client.fwd_no_grad(samples).result().logprobs
    edited = Sample([*samples[4].token_ids[:12], *[9] * 40], samples[4].loss_mask)
    after = client.fwd_no_grad([*samples[:4], edited, samples[5]]).result().logprobs
    assert not np.allclose(before[4], after[4], atol=1e-2)
    for index in (0, 1, 2, 3, 5):
        np.testing.assert_allclose(after[index], before[index], atol=1e-5)

    client.fwd_bwd(samples, "cross_entropy")
    shared = reference.take_gradient(client)
    total = sum(sample.loss_mask.sum() for sample in samples)
    for row in samples:
        weights = np.full(len(row), row.loss_mask.sum() / total)
        client.fwd_bwd([Sample(row.token_ids, row.loss_mask, weights=weights)], "cross_entropy")
    reference.assert_same_gradient(shared, reference.take_gradient(client))


@pytest.mark.parametrize("architecture", ["gpt2", "bloom"])
def test_a_row_scores_the_same_alone_and_in_a_ragged_batch(architecture, tiny_model, make_client):
    client, samples = make_client(tiny_model(architecture)), reference.grouped_samples()
    for sample, together in zip(samples, client.fwd_no_grad(samples).result().logprobs, strict=True):
        np.testing.assert_allclose(client.fwd_no_grad([sample]).result().logprobs[0], together, atol=1e-5)
