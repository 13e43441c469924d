"""Lays rows out for the model: which rows go together, and which of their tokens are the same."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Self

import numpy as np

from arctic_core.api.batch import split_by_budget
from arctic_core.api.row_keys import prefix_order, shared_with_previous
from arctic_core.api.samples import Ints

# A micro-batch may end early only where that repeats at most this share of its tokens in the next.
CHEAP_CUT = 0.1


def num_unique_tokens(rows: Sequence[Ints]) -> int:
    return sum(map(len, rows)) - sum(shared_with_previous(rows))


def shared_batches(
    rows: Sequence[Ints], limit: int, enough: int, num_known: Sequence[int] = ()
) -> Iterator[list[int]]:
    """Row numbers in micro-batches of at most `limit` unique tokens, with like rows side by side.

    A micro-batch ends once it has `enough` tokens and little would be repeated. At the limit it ends
    where least is repeated. A row over the limit goes alone. A row's first `num_known` tokens are in the
    prefix cache, and cost nothing.
    """
    order = prefix_order(rows)
    shared = shared_with_previous([rows[index] for index in order])
    known = [num_known[index] if num_known else 0 for index in order]
    start = 0
    while start < len(order):
        size = len(rows[order[start]]) - known[start]
        end, least_repeated = len(order), float("inf")
        for candidate in range(start + 1, len(order)):
            repeated = max(0, shared[candidate] - known[candidate]) / size
            if repeated <= least_repeated:
                end, least_repeated = candidate, repeated
            added = len(rows[order[candidate]]) - max(shared[candidate], known[candidate])
            if size >= enough and repeated <= CHEAP_CUT:
                end = candidate
                break
            if added and size + added > limit:
                break
            size += added
        else:
            end = len(order)
        yield order[start:end]
        start = end


def padded_batches(rows: Sequence[Ints], limit: int, apart: Sequence[bool]) -> Iterator[list[int]]:
    """Row numbers in micro-batches of at most `limit` padded tokens, each with one value of `apart`."""
    # Rows with the same first image stay side by side, so that its features are not held for long.
    images = [int(row[(row < 0).argmax()].clip(max=0)) for row in rows]
    order = sorted(range(len(rows)), key=lambda index: (apart[index], images[index], -len(rows[index])))
    for _, side in groupby(order, key=lambda index: apart[index]):
        indices = list(side)
        lengths = [len(rows[index]) for index in indices]
        yield from (indices[run] for run in split_by_budget(lengths, limit, len(indices), padded=True))


@dataclass(frozen=True)
class PrefixTree:
    """Rows merged wherever they start alike, as a depth-first listing of their prefix tree."""

    token_ids: Ints
    positions: Ints
    subtree_ends: Ints
    """Token `k` is seen by the tokens `k` to `subtree_ends[k] - 1`: itself and its descendants."""
    paths: list[Ints]
    """For each row, the index of each of its tokens."""
    bounds: list[int]
    """Row `i` added the tokens `bounds[i]` to `bounds[i + 1] - 1`."""

    @classmethod
    def of(cls, rows: Sequence[Ints]) -> Self:
        """Each row shares what it has in common with the one before it."""
        shared = shared_with_previous(rows)
        tails = [row[start:] for row, start in zip(rows, shared, strict=True)]
        bounds = np.cumsum([0, *map(len, tails)]).tolist()
        positions, subtree_ends = np.empty((2, bounds[-1]), np.int64)
        paths: list[Ints] = []
        path = np.empty(0, np.int64)
        for num_shared, (start, end) in zip(shared, pairwise(bounds), strict=True):
            path = np.concatenate([path[:num_shared], np.arange(start, end)])
            positions[start:end] = np.arange(num_shared, len(path))
            subtree_ends[path] = end
            paths.append(path)
        return cls(np.concatenate(tails), positions, subtree_ends, paths, bounds)
