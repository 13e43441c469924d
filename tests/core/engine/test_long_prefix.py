"""A prefix whose rows do not fit in one micro-batch is still computed once."""

import numpy as np
import pytest

from arctic_core import Sample
from arctic_core.engine.model.long_prefix import MAX_DEPTH, longest_rows, plan_passes
from arctic_core.engine.model.packing import num_unique_tokens
from tests.core.engine.test_architectures import check_scores_and_gradient
from tests.support import reference
from tests.support.tiny_models import SHARING


@pytest.mark.parametrize("architecture", SHARING)
def test_scores_and_gradient_match_the_naive_reference(architecture, tiny_model, make_client, caplog):
    recompute = list(SHARING).index(architecture) % 2 == 1
    settings = {"max_tokens_per_micro_batch": 16, "activation_checkpointing": recompute}
    client = make_client(tiny_model(architecture), sampling_gpus=0, **settings)
    assert "because" not in caplog.text
    check_scores_and_gradient(client, reference.load(tiny_model(architecture)))


@pytest.mark.parametrize("lora", [None, {"rank": 2, "target_modules": ["v_proj"]}], ids=str)
def test_prefixes_within_prefixes_are_each_computed_once(lora, make_client, embedded_tokens):
    rng = np.random.default_rng(0)
    system = reference.tokens(rng, 200)
    prompts = [[*system, first, *reference.tokens(rng, 120)] for first in (3, 4)]
    samples = [
        Sample([*prompt, first, *reference.tokens(rng, 30)]) for prompt in prompts for first in range(3, 11)
    ]
    small, large = (
        make_client(sampling_gpus=0, lora=lora, max_tokens_per_micro_batch=limit) for limit in (100, 10_000)
    )
    embedded_tokens.clear()
    result = small.fwd_bwd(samples, "cross_entropy").result()
    assert result.metrics["num_computed_tokens"] == sum(embedded_tokens) == 200 + 2 * (121 + 8 * 30)
    large.fwd_bwd(samples, "cross_entropy")
    reference.assert_same_gradient(reference.take_gradient(small), reference.take_gradient(large))


def test_the_turns_of_one_long_conversation_are_one_pass(make_client):
    whole = reference.tokens(np.random.default_rng(0), 300)
    turns = [Sample(whole[:end], [0] * (end - 10) + [1] * 10) for end in range(30, 301, 30)]
    result = (
        make_client(sampling_gpus=0, max_tokens_per_micro_batch=50).fwd_bwd(turns, "cross_entropy").result()
    )
    assert result.metrics["num_computed_tokens"] == 299


def test_a_branch_at_every_token_is_planned_to_a_bounded_depth():
    rows = [np.array([1] * length + [2]) for length in range(2000)]
    rows = [rows[index] for index in longest_rows(rows)]
    assert num_unique_tokens(rows) == 3999
    passes, depth, planned = plan_passes(rows, 4, lambda indices, start: [[each] for each in indices]), 0, []
    while passes:
        planned += [own.rows[0] for own in passes if not own.children]
        passes, depth = [child for own in passes for child in own.children], depth + 1
    assert (sorted(planned), depth) == (list(range(2000)), MAX_DEPTH + 1)
