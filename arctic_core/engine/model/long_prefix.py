"""A shared prefix whose rows do not fit in one micro-batch, computed once all the same.

The prefix has a pass of its own. The rows' micro-batches attend to its keys and values, and their gradients
add up there. One backward pass through the prefix then takes the sum.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from arctic_core.api.row_keys import prefix_order, shared_with_previous
from arctic_core.api.samples import Ints
from arctic_core.engine.model.attention import AttentionPlan, AttentionScoreParams, MaskRule

# A prefix under this share of a micro-batch is cheaper to repeat than to give a pass.
SHORTEST_PREFIX = 0.05
# Prefixes within prefixes, such as a system prompt and then a question. Deeper ones are repeated.
MAX_DEPTH = 32


@dataclass(frozen=True)
class Pass:
    """Computes the tokens of these rows from `start` on. A prefix's pass stops at `end`."""

    rows: Sequence[int]
    start: int = 0
    end: int | None = None
    children: Sequence["Pass"] = ()


def longest_rows(rows: Sequence[Ints]) -> dict[int, list[int]]:
    """The rows that no other row continues, in prefix order, each with the rows that it contains."""
    order = prefix_order(rows)
    shared = [*shared_with_previous([rows[index] for index in order])[1:], 0]
    longest, contained = {}, []
    for index, with_next in zip(order, shared, strict=False):
        contained.append(index)
        if with_next < len(rows[index]):
            longest[index], contained = contained, []
    return longest


def plan_passes(
    rows: Sequence[Ints], limit: int, micro_batches: Callable[[list[int], int], Iterable[list[int]]]
) -> list[Pass]:
    """`rows` are in prefix order, and none continues another.

    `micro_batches` cuts some of them into passes, given how many of their first tokens are computed.
    """
    shared = np.array(shared_with_previous(rows))
    added = np.cumsum([0, *map(len, rows)]) - np.cumsum([0, *shared[: len(rows)]])

    def plan(first: int, last: int, start: int, depth: int) -> list[Pass]:
        prefixes: list[Pass] = []
        others: list[int] = []
        groups = [(first, last)]
        while groups:
            low, high = groups.pop()
            num_tokens = added[high] - added[low] + shared[low] - start
            if high - low < 2 or num_tokens <= limit or depth == MAX_DEPTH:
                others += range(low, high)
            elif (end := int(shared[low + 1 : high].min())) - start > SHORTEST_PREFIX * limit:
                prefixes.append(Pass(range(low, high), start, end, plan(low, high, end, depth + 1)))
            else:
                branches = low + 1 + np.flatnonzero(shared[low + 1 : high] == end)
                groups += pairwise([low, *branches.tolist(), high])
        # Like beside like, since several workers go through their passes in step.
        prefixes.sort(key=lambda each: -len(each.children))
        return prefixes + [Pass(indices, start) for indices in micro_batches(sorted(others), start)]

    return plan(0, len(rows), 0, 0)


class PrefixKV:
    """Each attention layer's keys and values for the first `length` tokens."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._computed: list[Tensor] = []
        self._detached: dict[nn.Module, list[Tensor]] = {}

    def record(self, layer: nn.Module, *states: Tensor) -> None:
        if layer not in self._detached:  # activation checkpointing runs a layer again
            self._computed += states
            self._detached[layer] = [each.detach().requires_grad_(each.requires_grad) for each in states]

    def followed_by(self, layer: nn.Module, *states: Tensor) -> list[Tensor]:
        return [torch.cat(pair, dim=2) for pair in zip(self._detached[layer], states, strict=True)]

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """The tensors of the prefix's own pass, each with what later passes have added up for it."""
        detached = (each for states in self._detached.values() for each in states)
        pairs = zip(self._computed, detached, strict=True)
        return [(computed, copy.grad) for computed, copy in pairs if copy.grad is not None]


@dataclass(frozen=True)
class PrefixAttention(AttentionPlan):
    """Puts the keys and values of `past` before a pass's own, and notes them all in `record`."""

    plan: AttentionPlan
    past: PrefixKV | None
    record: PrefixKV | None

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, params: AttentionScoreParams
    ) -> Tensor:
        if self.past:
            key, value = self.past.followed_by(params.layer, key, value)
        if self.record:
            self.record.record(params.layer, key, value)
        return self.plan.attend(query, key, value, rule, params)
