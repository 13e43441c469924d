"""Runs a stock model over a prefix tree with a chosen attention plan."""

import numpy as np
import pytest
import torch

from arctic_core.engine.model.attention import IMPLEMENTATION, AttentionPlan, use_attention_plan
from arctic_core.engine.model.packing import PrefixTree
from tests.support import reference

CPU = torch.device("cpu")
# torch.compile causes this warning itself, and hides it unless warnings are errors.
COMPILER_WARNINGS = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


def load(folder):
    model = reference.load(folder)
    model.set_attn_implementation(IMPLEMENTATION)
    return model


def random_rows(rng, count, longest_tail):
    """In depth-first order. Some start afresh, and some end inside another."""
    rows = [reference.tokens(rng, rng.integers(1, longest_tail))]
    for _ in range(count - 1):
        parent = rows[rng.integers(len(rows))]
        stem = parent[: rng.integers(len(parent) + 1)]
        rows.append(stem + reference.tokens(rng, rng.integers(0 if stem else 1, longest_tail)))
    return [np.array(row) for row in sorted(rows)]


def distributions(model, tree, plan, tokens=slice(None)):
    token_ids, positions = (torch.tensor(each[tokens])[None] for each in (tree.token_ids, tree.positions))
    with use_attention_plan(plan):
        output = model(token_ids, torch.ones_like(token_ids), position_ids=positions, use_cache=False)
    return output.logits[0].log_softmax(-1)


class _KeepingKeys(AttentionPlan):
    """Puts each layer's `earlier` keys and values before its own."""

    def __init__(self, plan, earlier=()):
        self.plan, self.earlier, self.kept = plan, earlier, []

    def attend(self, query, key, value, rule, params):
        if self.earlier:
            pairs = zip(self.earlier[len(self.kept)], (key, value), strict=True)
            key, value = (torch.cat(pair, 2) for pair in pairs)
        self.kept.append((key, value))
        return self.plan.attend(query, key, value, rule, params)


def shared_distributions(model, rows, make_plan, num_early=0):
    """The first row's first `num_early` tokens go in a pass of their own, and then bring only keys."""
    tree = PrefixTree.of(rows)
    plan = make_plan(tree, CPU, [num_early, *tree.bounds[1:-1]])
    if num_early:
        prefix = PrefixTree.of([rows[0][:num_early]])
        first = _KeepingKeys(make_plan(prefix, CPU))
        early = distributions(model, prefix, first)
        late = distributions(model, tree, _KeepingKeys(plan, first.kept), slice(num_early, None))
        found = torch.cat([early, late])
    else:
        found = distributions(model, tree, plan)
    return found[np.concatenate(tree.paths)]


def assert_matches_reference(model, naive, rows, make_plan, num_early=0):
    found = shared_distributions(model, rows, make_plan, num_early)
    expected = torch.cat([reference.distributions(naive, row.tolist()) for row in rows])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
    if torch.is_grad_enabled():
        weights = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
        reference.assert_same_gradient(
            reference.gradient_of((found * weights).sum(), model),
            reference.gradient_of((expected * weights).sum(), naive),
        )
