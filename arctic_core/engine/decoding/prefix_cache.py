"""Pages of earlier prompts and replies, for the next turn or any other prompt that starts the same way."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from arctic_core.api.row_keys import row_key, shared_length
from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.kv_cache import PAGE_TOKENS, BlockTable, KVCache

# Until a prompt has continued a reply, a run is taken to be single-turn, and gets this share of the room.
SINGLE_TURN_SHARE = 1 / 16


@dataclass(frozen=True, eq=False)
class CachedRow:
    token_ids: Ints
    table: BlockTable
    next_logits: Tensor | None
    """Of a prompt, so that the same prompt again needs no prefill and gets the same bits. None of a reply."""


class PrefixCache:
    """The least recently used row goes first. A page is free once no row and no sequence refers to it."""

    def __init__(self) -> None:
        self._is_multi_turn = False
        self.clear()

    def clear(self) -> None:
        """Starts a new pool of pages, so no sequence may be running."""
        self.kv = KVCache()
        self._by_age: dict[bytes, CachedRow] = {}
        self._keys: list[bytes] = []
        self._logits_bytes = 0

    @property
    def tables(self) -> list[BlockTable]:
        return [row.table for row in self._by_age.values()]

    @property
    def _num_tokens(self) -> int:
        """What it alone holds, with logits counted as the tokens that would take their place."""
        for_logits = self._logits_bytes and self._logits_bytes // self.kv.bytes_per_token
        return (self.kv.num_used - self.kv.num_pinned) * PAGE_TOKENS + for_logits

    def longest_prefix(self, token_ids: Ints) -> Ints:
        """The slots of as many of the first tokens as are cached."""
        at = bisect_left(self._keys, row_key(token_ids))
        found = [
            (shared_length(self._by_age[key].token_ids, token_ids), key)
            for key in self._keys[max(0, at - 1) : at + 1]
        ]
        length, key = max(found, default=(0, b""))
        if not length:
            return np.zeros(0, np.int64)
        row = self._use(key)
        self._is_multi_turn |= row.next_logits is None and length == len(row.token_ids)
        return row.table.slots[:length]

    def whole_prompt(self, token_ids: Ints) -> CachedRow | None:
        row = self._by_age.get(key := row_key(token_ids))
        return None if row is None or row.next_logits is None else self._use(key)

    def add(self, token_ids: Ints, table: BlockTable, next_logits: Tensor | None = None) -> None:
        key = row_key(token_ids)
        if key in self._by_age:
            if self._use(key).next_logits is not None or next_logits is None:
                return
            self._remove(key)
        own = self.kv.share(table.slots[: len(token_ids)], pinned=False)
        self._by_age[key] = CachedRow(token_ids, own, next_logits)
        self._keys.insert(bisect_left(self._keys, key), key)
        self._logits_bytes += 0 if next_logits is None else next_logits.nbytes

    def evict(self) -> bool:
        """Drops the oldest row, if there is any."""
        if not self._by_age:
            return False
        self._remove(next(iter(self._by_age)))
        return True

    def trim(self, room: int) -> None:
        while self._num_tokens > room * (1 if self._is_multi_turn else SINGLE_TURN_SHARE) and self.evict():
            pass

    def _use(self, key: bytes) -> CachedRow:
        row = self._by_age[key] = self._by_age.pop(key)
        return row

    def _remove(self, key: bytes) -> None:
        row = self._by_age.pop(key)
        del self._keys[bisect_left(self._keys, key)]
        self.kv.free(row.table)
        self._logits_bytes -= 0 if row.next_logits is None else row.next_logits.nbytes
