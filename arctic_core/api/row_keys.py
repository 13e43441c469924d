"""Decides which rows, and which prefixes of rows, are the same to a model.

Every prefix tree, KV cache, cache of scores and seed asks here, and none compares tokens itself. So an input
that can change a row's result belongs in `position_keys` and nowhere else. The weights are not in the key:
whatever changes them empties the caches.
"""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

from arctic_core.api.samples import Ints


def position_keys(row: Ints) -> Ints:
    """A number for each position. Two rows may share a prefix as far as these agree."""
    return row


def row_key(row: Ints) -> bytes:
    """Sorting by this puts rows with a common prefix side by side."""
    return position_keys(row).tobytes()


def row_digest(row: Ints) -> str:
    """The same in a few characters, for seeds and for tables that outlive the row."""
    return hashlib.blake2b(row_key(row), digest_size=16).hexdigest()


def shared_length(left: Ints, right: Ints) -> int:
    length = min(len(left), len(right))
    differs = position_keys(left)[:length] != position_keys(right)[:length]
    return int(differs.argmax()) if differs.any() else length


def shared_with_previous(rows: Sequence[Ints]) -> list[int]:
    return [0, *(shared_length(left, right) for left, right in pairwise(rows))]


def prefix_order(rows: Sequence[Ints]) -> list[int]:
    """Row numbers in the order of their keys."""
    return sorted(range(len(rows)), key=lambda index: row_key(rows[index]))
