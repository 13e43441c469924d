"""Decides which rows, and which prefixes of rows, are the same to a model.

Every prefix tree, KV cache, cache of scores and seed asks here, and none compares tokens itself. Rows come
keyed, as `images.py` describes, so an input that can change a row's result belongs in the row. The weights
are not in the key: whatever changes them empties the caches.
"""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

from arctic_core.api.samples import Ints


def row_key(row: Ints) -> bytes:
    """Sorting by this puts rows with a common prefix side by side."""
    return row.tobytes()


def row_digest(row: Ints) -> str:
    """The same in a few characters, for seeds and for tables that outlive the row."""
    return hashlib.blake2b(row_key(row), digest_size=16).hexdigest()


def shared_length(left: Ints, right: Ints) -> int:
    length = min(len(left), len(right))
    differs = left[:length] != right[:length]
    return int(differs.argmax()) if differs.any() else length


def shared_with_previous(rows: Sequence[Ints]) -> list[int]:
    return [0, *(shared_length(left, right) for left, right in pairwise(rows))]


def prefix_order(rows: Sequence[Ints]) -> list[int]:
    """Row numbers in the order of their keys."""
    return sorted(range(len(rows)), key=lambda index: row_key(rows[index]))
