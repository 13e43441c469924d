"""Which blocks of keys each block of queries sees in a prefix tree, as FlexAttention's kernels read that."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from arctic_core.api.samples import Ints
from arctic_core.engine.model.packing import PrefixTree

# The tiles of FlexAttention's kernels all divide this.
BLOCK_TOKENS = 128
# torch.compile makes a graph of its own for a size of 1.
MIN_SIZE = 2


def num_blocks(num_tokens: int) -> int:
    return max(MIN_SIZE, -(-num_tokens // BLOCK_TOKENS))


@dataclass(frozen=True)
class BlockLists:
    """Query `q` sees key `k` where `first_keys[q] <= k <= own_keys[q] < subtree_ends[k]`.

    Both are padded to whole blocks. No query sees a key of the padding.
    """

    first_keys: Ints
    own_keys: Ints
    subtree_ends: Ints
    tables: dict[str, Ints]
    """By `BlockMask`'s names: the key blocks that each query block sees in part, those that it sees in full,
    and for the backward pass the same from the keys' side."""

    @classmethod
    def of(cls, tree: PrefixTree, starts: Sequence[int], first_positions: Ints) -> Self:
        """A query at position `p` sees its ancestors from `first_positions[p]` on, which never falls."""
        num_key_blocks = num_blocks(len(tree.token_ids))
        firsts, owns, pairs, num_queries = [], [], [], 0
        for path, start, end in zip(tree.paths, starts, tree.bounds[1:], strict=True):
            if start == end:
                continue
            own, first = np.arange(start, end), path[first_positions[tree.positions[start:end]]]
            blocks = path // BLOCK_TOKENS
            blocks = blocks[np.diff(blocks, prepend=-1) > 0]
            # Together, the row's queries in one block see a stretch of its path.
            edges = [0, *range(BLOCK_TOKENS - num_queries % BLOCK_TOKENS, len(own), BLOCK_TOKENS), len(own)]
            for query_block, (low, high) in enumerate(pairwise(edges), num_queries // BLOCK_TOKENS):
                stretch = blocks.searchsorted([first[low] // BLOCK_TOKENS, own[high - 1] // BLOCK_TOKENS])
                pairs.append(query_block * num_key_blocks + blocks[stretch[0] : stretch[1] + 1])
            firsts.append(first)
            owns.append(own)
            num_queries += len(own)

        first_keys, own_keys = (_in_blocks(np.concatenate(each), repeat=True) for each in (firsts, owns))
        subtree_ends = _in_blocks(tree.subtree_ends, repeat=False)
        queries, keys = np.divmod(np.unique(np.concatenate(pairs)), num_key_blocks)
        full = (
            (first_keys.max(1)[queries] <= keys * BLOCK_TOKENS)
            & ((keys + 1) * BLOCK_TOKENS - 1 <= own_keys[queries, 0])
            & (own_keys[queries, -1] < subtree_ends.min(1)[keys])
        )
        order = keys.argsort(kind="stable")
        tables = _tables("kv", queries, keys, full, len(own_keys))
        tables |= _tables("q", keys[order], queries[order], full[order], num_key_blocks)
        return cls(first_keys.ravel(), own_keys.ravel(), subtree_ends.ravel(), tables)


def _in_blocks(values: Ints, *, repeat: bool) -> Ints:
    """Padded with the last value, or with zeros."""
    padded = np.full((num_blocks(len(values)), BLOCK_TOKENS), values[-1] if repeat else 0)
    padded.ravel()[: len(values)] = values
    return padded


def _tables(name: str, rows: Ints, columns: Ints, full: NDArray[np.bool_], num_rows: int) -> dict[str, Ints]:
    """From pairs in order of their rows. The kernels step through both tables of indices by one stride."""
    width = max(MIN_SIZE, int(np.bincount(rows).max()))
    tables: dict[str, Ints] = {}
    for prefix, chosen in ((name, ~full), (f"full_{name}", full)):
        counts = np.bincount(rows[chosen], minlength=num_rows)
        indices = np.zeros((num_rows, width), np.int64)
        indices[np.arange(width) < counts[:, None]] = columns[chosen]
        tables |= {f"{prefix}_num_blocks": counts, f"{prefix}_indices": indices}
    return tables
