"""Divides rows among workers so that the busiest has few unique tokens.

The best division is NP-hard to find. This one searches for the lowest limit under which a greedy packing of
the rows' prefix tree succeeds. A packing keeps each subtree whole wherever it fits.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from arctic_core.api.row_keys import shared_with_previous
from arctic_core.api.samples import Ints

# The search ends within this share of the limit, which bounds the number of packings.
TOLERANCE = 0.001


class _Subtree(NamedTuple):
    rows: range
    num_tokens: int
    """With the prefix that leads to it."""
    depth: int
    """The length of the prefix that it shares with its siblings."""


class _Packer:
    def __init__(self, rows: Sequence[Ints], num_workers: int) -> None:
        self._num_workers = num_workers
        self._shared = np.array(shared_with_previous(rows))
        self._before = np.cumsum([0, *(np.array([len(row) for row in rows]) - self._shared)])
        self.root = self._subtree(0, len(rows), 0)
        self._children = cache(self._find_children)

    def _subtree(self, start: int, end: int, depth: int) -> _Subtree:
        num_tokens = self._shared[start] + self._before[end] - self._before[start]
        return _Subtree(range(start, end), int(num_tokens), depth)

    def _find_children(self, rows: range) -> list[_Subtree]:
        """The smallest first."""
        shared = self._shared[rows.start + 1 : rows.stop]
        depth = int(shared.min())
        bounds = [rows.start, *(rows.start + 1 + np.flatnonzero(shared == depth)).tolist(), rows.stop]
        children = (self._subtree(start, end, depth) for start, end in pairwise(bounds))
        return sorted(children, key=lambda child: child.num_tokens)

    def pack(self, limit: int) -> tuple[int, list[list[int]]] | None:
        """The busiest worker's tokens and each worker's rows, unless some row finds no room."""
        shares: list[list[int]] = [[] for _ in range(self._num_workers)]
        # `held` is how much of the present subtree's prefix each worker has already.
        loads, held = np.zeros((2, self._num_workers), np.int64)
        waiting = [self.root]
        while waiting:
            rows, num_tokens, depth = waiting.pop()
            np.minimum(held, depth, out=held)
            # Where least is repeated, and then where there is most room.
            room = limit - num_tokens + held - loads
            worker = np.where(room < 0, -1, held * limit + room).argmax()
            if room[worker] >= 0:
                shares[worker] += rows
                loads[worker] += num_tokens - held[worker]
                held[worker] = num_tokens
            elif len(rows) > 1:
                waiting += self._children(rows)
            else:
                return None
        return int(loads.max()), shares


def balance(rows: Sequence[Ints], num_workers: int) -> list[list[int]]:
    """Each worker's row numbers. `rows` are in prefix order. A prefix counts once on each worker with it."""
    if not rows:
        return [[] for _ in range(num_workers)]
    packer = _Packer(rows, num_workers)
    too_low = max(-(-packer.root.num_tokens // num_workers), *map(len, rows)) - 1
    # With many rows, when a packing is dear, the answer is near that bound. So the search starts there.
    step = precision = max(1, int(too_low * TOLERANCE))
    while (best := packer.pack(too_low + step)) is None:
        too_low, step = too_low + step, 2 * step
    while best[0] - too_low > precision:
        limit = (too_low + best[0]) // 2
        if packed := packer.pack(limit):
            best = packed
        else:
            too_low = limit
    return [sorted(share) for share in best[1]]
