"""Keys and values of finished sequences, for the next turn or any other prompt that starts the same way."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from arctic_core.api.row_keys import row_key, shared_length
from arctic_core.api.samples import Ints

# Until a prompt has continued a reply, a run is taken to be single-turn, and gets this share of the room.
SINGLE_TURN_SHARE = 1 / 16


@dataclass(eq=False)
class CachedSegment:
    """The keys and values of `token_ids[start:]`. Those before them are in `parent`."""

    token_ids: Ints
    start: int
    layers: list[list[Tensor]]
    """Per layer, keys and values of shape [heads, tokens, dim]."""
    parent: "CachedSegment | None"
    is_reply: bool
    next_logits: Tensor | None = None
    """Of a prompt, so that the same prompt again needs no prefill and gets the same bits."""

    @cached_property
    def key(self) -> bytes:
        return row_key(self.token_ids)

    def lineage(self) -> Iterator["CachedSegment"]:
        segment: CachedSegment | None = self
        while segment is not None:
            yield segment
            segment = segment.parent

    def kv(self, layer: int, which: int, start: int, end: int) -> list[Tensor]:
        """The keys (0) or values (1) of tokens `start` to `end - 1`, in order."""
        parts = []
        for segment in self.lineage():
            if end > (first := max(start, segment.start)):
                parts.append(segment.layers[layer][which][:, first - segment.start : end - segment.start])
                end = first
        return parts[::-1]


class PrefixCache:
    """The least recently used segment goes first. A parent is always more recent than its children."""

    def __init__(self) -> None:
        self._is_multi_turn = False
        self.clear()

    def clear(self) -> None:
        self._by_age: dict[CachedSegment, None] = {}
        self._by_key: list[CachedSegment] = []
        self._num_tokens = 0

    def longest_prefix(self, token_ids: Ints) -> tuple[CachedSegment | None, int]:
        at = bisect_left(self._by_key, row_key(token_ids), key=lambda segment: segment.key)
        found = [
            (segment, shared_length(segment.token_ids, token_ids))
            for segment in self._by_key[max(0, at - 1) : at + 1]
        ]
        segment, length = max(found, key=lambda pair: pair[1], default=(None, 0))
        if segment is None or not length:
            return None, 0
        segment = next(each for each in segment.lineage() if each.start < length)
        self._is_multi_turn |= segment.is_reply and length >= len(segment.token_ids)
        self.add(segment)
        return segment, length

    def whole_prompt(self, token_ids: Ints) -> CachedSegment | None:
        key = row_key(token_ids)
        at = bisect_left(self._by_key, key, key=lambda segment: segment.key)
        found = next((segment for segment in self._by_key[at : at + 1] if segment.key == key), None)
        if found is None or found.next_logits is None:
            return None
        self.add(found)
        return found

    def add(self, newest: CachedSegment) -> None:
        for segment in newest.lineage():
            if segment in self._by_age:
                del self._by_age[segment]
            else:
                insort(self._by_key, segment, key=lambda each: each.key)
                self._num_tokens += self._size(segment)
            self._by_age[segment] = None

    def trim(self, room: int) -> None:
        while self._by_age and self._num_tokens > room * (1 if self._is_multi_turn else SINGLE_TURN_SHARE):
            oldest = next(iter(self._by_age))
            del self._by_age[oldest]
            first_like = bisect_left(self._by_key, oldest.key, key=lambda segment: segment.key)
            del self._by_key[self._by_key.index(oldest, first_like)]
            self._num_tokens -= self._size(oldest)

    @staticmethod
    def _size(segment: CachedSegment) -> int:
        """In tokens, with its logits counted as the tokens that would take their place."""
        num_tokens = len(segment.token_ids) - segment.start
        if segment.next_logits is None:
            return num_tokens
        per_token = sum(kv[:, :1].nbytes for layer in segment.layers for kv in layer)
        return num_tokens + segment.next_logits.nbytes // per_token
