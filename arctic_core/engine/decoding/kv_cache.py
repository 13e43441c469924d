"""The sampler's KV cache: a pool of pages that grows as it is used, and block tables into it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.samples import Ints
from arctic_core.engine.devices import to_device

PAGE_TOKENS = 16


def num_pages(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


def _slots_of(pages: Ints) -> Ints:
    return (pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()


@dataclass(eq=False)
class BlockTable:
    """Where a row's keys and values are.

    It names a slot for each token, not only the pages, so that a row can branch off another in the middle
    of a page and copy nothing. A table writes only to pages that it took itself.
    """

    slots: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """By position. Those past the row's end are the rest of its last page."""
    pinned: bool = True
    """Whether a running sequence needs it. The prefix cache's tables can be evicted."""

    @property
    def pages(self) -> Ints:
        return np.unique(self.slots // PAGE_TOKENS)


class KVCache:
    def __init__(self) -> None:
        self.layers: list[Tensor] = []
        """[slots, heads, key dim + value dim]. A slot holds garbage until it is written."""
        self.capacity = self.num_used = self.num_pinned = self.num_touched = 0
        """In pages."""
        self._references = np.zeros(0, np.int64)
        self._pins = np.zeros(0, np.int64)

    @property
    def bytes_per_token(self) -> int:
        return sum(layer[0].nbytes for layer in self.layers)

    def pinned_pages(self) -> Ints:
        return np.flatnonzero(self._pins)

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Stores [1, heads, tokens, dim] keys and values, and returns the layer's whole storage."""
        both = torch.cat([key, value], -1)[0].transpose(0, 1)
        if layer == len(self.layers):  # only the model knows a layer's shape
            self.layers.append(both.new_empty(self.capacity * PAGE_TOKENS, *both.shape[1:]))
        return self.layers[layer].index_copy_(0, slots, both)

    def share(self, slots: Ints, *, pinned: bool = True) -> BlockTable:
        """A new table over slots that are in use."""
        table = BlockTable(slots, pinned)
        self._count(table.pages, 1, pinned)
        return table

    def extend(self, table: BlockTable, count: int) -> None:
        """Adds `count` pages, which must be free. The lowest go first, so that memory is touched late."""
        pages = np.flatnonzero(self._references == 0)[:count]
        assert len(pages) == count
        self._count(pages, 1, table.pinned)
        self.num_touched = max(self.num_touched, int(pages.max(initial=-1)) + 1)
        table.slots = np.concatenate([table.slots, _slots_of(pages)])

    def free(self, table: BlockTable) -> None:
        self._count(table.pages, -1, table.pinned)
        table.slots = table.slots[:0]

    def _count(self, pages: Ints, change: int, pinned: bool) -> None:
        self.num_used += _add(self._references, pages, change)
        if pinned:
            self.num_pinned += _add(self._pins, pages, change)

    def grow(self, capacity: int) -> None:
        """Layer by layer, so that only one layer is ever held twice."""
        kept = self.num_touched * PAGE_TOKENS
        for index, old in enumerate(self.layers):
            new = old.new_empty(capacity * PAGE_TOKENS, *old.shape[1:])
            new[:kept] = old[:kept]
            self.layers[index] = new
        added = (0, capacity - self.capacity)
        self._references, self._pins = np.pad(self._references, added), np.pad(self._pins, added)
        self.capacity = capacity

    def shrink(self, tables: Iterable[BlockTable]) -> None:
        """Gives back the memory of the free pages. `tables` are all that there are, and are renumbered."""
        used = np.flatnonzero(self._references)
        if self.layers and len(used):
            kept = to_device(_slots_of(used), self.layers[0].device)
            for index, old in enumerate(self.layers):
                self.layers[index] = old.index_select(0, kept)
        else:
            self.layers = []
        for table in tables:
            pages, offsets = np.divmod(table.slots, PAGE_TOKENS)
            table.slots = np.searchsorted(used, pages) * PAGE_TOKENS + offsets
        self._references, self._pins = self._references[used], self._pins[used]
        self.capacity = self.num_touched = len(used)


def _add(counts: Ints, pages: Ints, change: int) -> int:
    """Returns by how many the pages with a count have grown."""
    before = np.count_nonzero(counts[pages])
    counts[pages] += change
    return int(np.count_nonzero(counts[pages]) - before)
