"""Decoding on the model's own attention and cache, for models on which sharing would not be exact."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.row_keys import row_key
from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.decoder import Decoder, Row
from arctic_core.engine.decoding.kv_cache import PAGE_TOKENS
from arctic_core.engine.model.causal_lm import CausalLM

# A row may be padded by its own length and this many tokens. More costs more than a batch of its own.
FREE_PADDING = 64


@dataclass(eq=False)
class _Batch(Generic[Row]):
    """Sequences that started together, padded on the left to one width."""

    rows: list[Row]
    padding: Ints
    cache: Any = None

    @property
    def width(self) -> int:
        return self.rows[0].length + int(self.padding[0])


class PlainDecoder(Decoder[Row]):
    joins_running_batch = False

    def __init__(self, model: CausalLM) -> None:
        super().__init__(model)
        self.clear()

    def clear(self) -> None:
        self.running = []
        self._batches: list[_Batch[Row]] = []

    @property
    def num_held_tokens(self) -> int:
        return _num_tokens(self._batches, 0)

    def num_that_fit(self, waiting: Sequence[Row]) -> int:
        room = self.budget - _num_tokens(self._batches, PAGE_TOKENS)
        count = int(np.count_nonzero(np.cumsum([row.length for row in waiting]) <= room))
        while count and _num_tokens(list(self._batched(waiting[:count])), PAGE_TOKENS) > room:
            count = count * 7 // 8
        return count

    def can_advance(self, num_steps: int) -> bool:
        return _num_tokens(self._batches, num_steps) <= self.budget

    def _batched(self, rows: Sequence[Row]) -> Iterator[_Batch[Row]]:
        kinds: dict[object, list[Row]] = {}
        for row in sorted(rows, key=lambda each: (-each.length, each.prompt_key)):
            kinds.setdefault(self._kind(row), []).append(row)
        for alike in kinds.values():
            groups: list[list[Row]] = [[]]
            distinct: set[bytes] = set()
            for row in alike:
                width, key = (groups[-1] or [row])[0].length, row_key(row.all_token_ids)
                is_full = (len(distinct) + 1) * width > self.model.config.max_tokens_per_micro_batch
                if distinct and key not in distinct and (is_full or width > 2 * row.length + FREE_PADDING):
                    groups.append([])
                    distinct = set()
                groups[-1].append(row)
                distinct.add(key)
            for group in groups:
                yield _Batch(group, np.array([group[0].length - row.length for row in group]))

    def _kind(self, row: Row) -> object:
        """Rows of one kind can share a batch. LongRoPE switches a whole batch, so all must cross at once."""
        is_past = self.model.past_rope_switch(row.length)
        will_cross = is_past != self.model.past_rope_switch(len(row.prompt) + row.max_tokens)
        return is_past, row.length if will_cross or not self.model.decodes_padded else None

    def start(self, joining: list[Row]) -> Tensor:
        batches = list(self._batched(joining))
        logits = _in_order(joining, batches, [self._prefill(batch) for batch in batches])
        self._batches, self.running = self._batches + batches, self.running + joining
        return logits

    def advance(self) -> Tensor:
        batches: list[_Batch[Row]] = []
        for batch in self._batches:
            # Padding that outlived the row that needed it can take a batch past what the model was built for.
            is_stale = (
                batch.width > self.model.max_seq_len or batch.rows[0].length - 1 == self.model.rope_switch
            )
            batches += self._batched(batch.rows) if is_stale else [batch]
        self._batches = batches
        logits = [self._prefill(batch) if batch.cache is None else self._decode(batch) for batch in batches]
        return _in_order(self.running, batches, logits)

    def _prefill(self, batch: _Batch[Row]) -> Tensor:
        """Computes each distinct row once."""
        rows = [row.all_token_ids for row in batch.rows]
        places: dict[bytes, int] = {}
        copies = [places.setdefault(row_key(row), len(places)) for row in rows]
        firsts = np.unique(copies, return_index=True)[1]
        token_ids = np.array([_padded(rows[index], batch.padding[index]) for index in firsts])
        logits = self._feed(batch, token_ids, batch.padding[firsts])
        if len(firsts) < len(rows):
            self._select(batch, copies)
        return logits[self.model.on_device(copies)]

    def _decode(self, batch: _Batch[Row]) -> Tensor:
        return self._feed(batch, np.array([row.token_ids[-1:] for row in batch.rows]), batch.padding)

    def _feed(self, batch: _Batch[Row], token_ids: Ints, padding: Ints) -> Tensor:
        argument = self.model.cache_argument
        caching = {"use_cache": True, argument: batch.cache} if argument else {}
        inputs = {"input_ids": self.model.on_device(token_ids)}
        positions = np.arange(batch.width) - padding[:, None]
        # Without a mask, a few architectures build no causal one. A recurrent state has no padding to hide.
        if batch.cache is None or (padding.any() and argument == "past_key_values"):
            inputs["attention_mask"] = self.model.on_device((positions >= 0).astype(np.int64))
        vision, run = self.model.vision, self.model.run
        if vision and token_ids.min() < 0:
            own = np.stack(vision.stacked_positions(list(token_ids)), 1) - padding[:, None]
            run = partial(self.model.run_with_images, token_ids, own.clip(0))
        elif vision or (padding.any() and self.model.takes_positions):
            # Without positions, a model with M-RoPE would shift these rows as it did its last with images.
            if batch.cache is not None:
                positions += np.array([row.position_shift for row in batch.rows])[:, None]
            inputs["position_ids"] = self.model.on_device(positions[:, -token_ids.shape[1] :].clip(0))
        with self.model.head_input(lambda hidden: hidden[:, -1:]):
            output = run(**inputs, **caching)
        batch.cache = output[argument] if argument else None
        logits: Tensor = output.logits[:, -1]
        return logits.float()

    def _select(self, batch: _Batch[Row], indices: list[int]) -> None:
        if batch.cache is not None:
            batch.cache.reorder_cache(self.model.on_device(indices))

    def release(
        self, rows: Collection[Row], next_prompt_key: str | None = None, *, sound: bool = True
    ) -> None:
        leaving = set(rows)
        self.running = [row for row in self.running if row not in leaving]
        for batch in self._batches:
            kept = [index for index, row in enumerate(batch.rows) if row not in leaving]
            if 0 < len(kept) < len(batch.rows):
                self._select(batch, kept)
            batch.rows, batch.padding = [batch.rows[index] for index in kept], batch.padding[kept]
        self._batches = [batch for batch in self._batches if batch.rows]


def _padded(row: Ints, count: int) -> Ints:
    return np.pad(row, (count, 0), constant_values=max(0, row[0]))  # an image's key would be one more image


def _num_tokens(batches: list[_Batch[Row]], ahead: int) -> int:
    """What the batches hold after up to `ahead` more steps. A row's latest token is not in its cache."""
    return sum(
        batch.width - 1 + min(ahead, row.max_tokens - len(row.token_ids))
        for batch in batches
        for row in batch.rows
    )


def _in_order(rows: list[Row], batches: list[_Batch[Row]], logits: list[Tensor]) -> Tensor:
    by_row = {
        row: own
        for batch, part in zip(batches, logits, strict=True)
        for row, own in zip(batch.rows, part, strict=True)
    }
    return torch.stack([by_row[row] for row in rows])
