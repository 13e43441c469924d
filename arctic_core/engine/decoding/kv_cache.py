"""The sampler's KV cache, and the attention plans that fill and read it.

A prompt is stored once however many sequences continue it, and one matmul serves all their queries.
Each sequence's own tokens are stored apart, and the two partial softmaxes are then joined.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.prefix_cache import CachedSegment
from arctic_core.engine.devices import to_device
from arctic_core.engine.model.attention import (
    AttentionPlan,
    AttentionScoreParams,
    MaskRule,
    additive_mask,
    attend_partially,
)
from arctic_core.engine.model.packing import PrefixTree
from arctic_core.engine.model.tree_attention import TreeAttention

Owner = TypeVar("Owner")


def capacity(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, ...: few reallocations, and at most a third unused."""
    power = 1 << (size - 1).bit_length()
    return 0 if size == 0 else power * 3 // 4 if size <= power * 3 // 4 else power


class KVSlots(Generic[Owner]):
    """Per layer, keys and values of shape [slots, heads, length, dim]. Slot `i` is `owners[i]`'s."""

    def __init__(self) -> None:
        self.owners: list[Owner] = []
        self.num_slots = self.length = 0
        self.layers: list[list[Tensor]] = []

    def resize(self, num_slots: int, length: int) -> None:
        if (num_slots, length) == (self.num_slots, self.length):
            return
        kept = (slice(min(num_slots, self.num_slots)), slice(None), slice(min(length, self.length)))
        self.num_slots, self.length = num_slots, length
        for layer in self.layers:
            for index, old in enumerate(layer):
                layer[index] = self._blank(old)
                layer[index][kept] = old[kept]

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's storage, which is made on first use because only the model knows its shape."""
        if index == len(self.layers):
            self.layers.append([self._blank(key), self._blank(value)])
        return self.layers[index]

    def copy_of(self, slot: int, start: int, end: int) -> list[list[Tensor]]:
        return [[storage[slot, :, start:end].clone() for storage in layer] for layer in self.layers]

    def fill(self, slot: int, segment: CachedSegment) -> None:
        length = len(segment.token_ids)
        for index in range(len(segment.layers)):
            whole = [torch.cat(segment.kv(index, which, 0, length), dim=1)[None] for which in (0, 1)]
            for storage, kv in zip(self.layer(index, *whole), whole, strict=True):
                storage[slot, :, :length] = kv[0]

    def _blank(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.num_slots, like.shape[1], self.length, like.shape[3])

    def keep(self, wanted: Sequence[bool]) -> None:
        """Drop the other slots, and fill their holes from the end so that the used ones stay dense."""
        count = sum(wanted)
        holes = [slot for slot in range(count) if not wanted[slot]]
        movers = [slot for slot in range(count, len(wanted)) if wanted[slot]]
        for hole, mover in zip(holes, movers, strict=True):
            self.owners[hole] = self.owners[mover]
        del self.owners[count:]
        if holes and self.layers:
            targets, sources = to_device([holes, movers], self.layers[0][0].device)
            for storage in (storage for layer in self.layers for storage in layer):
                storage.index_copy_(0, targets, storage.index_select(0, sources))


@dataclass(eq=False)
class CachedPrompt:
    key: str
    token_ids: Ints
    next_logits: Tensor | None = None
    source: CachedSegment | None = None
    """Where the keys and values of its first `num_known` tokens come from."""
    num_known: int = 0
    segment: CachedSegment | None = None
    """Its own entry in the prefix cache."""


class PrefillAttention(TreeAttention):
    """Prefills new prompts and stores each row's keys and values in its `(buffer, slot)`."""

    def __init__(
        self, tree: PrefixTree, places: Sequence[tuple[KVSlots[CachedPrompt], int]], device: torch.device
    ) -> None:
        # For each row: its source, the range of its own tokens that are there, and how many follow them.
        self._segments = []
        for (buffer, slot), (start, end) in zip(places, pairwise(tree.bounds), strict=True):
            prompt = buffer.owners[slot]
            first = len(prompt.token_ids) - (end - start)
            last = max(first, prompt.num_known)
            self._segments.append((prompt.source, first, last, len(prompt.token_ids) - last))
        ends = tree.bounds[1:]
        starts = [end - count for end, (*_, count) in zip(ends, self._segments, strict=True)]
        self.computed: Ints = np.concatenate(list(map(np.arange, starts, ends)))
        """The tokens to run through the model."""
        self._all_are_new = len(self.computed) == len(tree.token_ids)
        super().__init__(tree, device, starts)
        self._layer = 0
        self._writes = []
        for buffer in dict.fromkeys(buffer for buffer, _ in places):
            rows = [
                (slot, path) for (own, slot), path in zip(places, tree.paths, strict=True) if own is buffer
            ]
            indices = np.hstack(
                [[np.full_like(path, slot), tree.positions[path], path] for slot, path in rows]
            )
            self._writes.append((buffer, to_device(indices, device)))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, params: AttentionScoreParams
    ) -> Tensor:
        if not self._all_are_new:
            key, value = self._with_known(key, 0), self._with_known(value, 1)
        for buffer, (slots, positions, tokens) in self._writes:
            for storage, kv in zip(buffer.layer(self._layer, key, value), (key, value), strict=True):
                storage[slots, :, positions] = kv[0].transpose(0, 1).index_select(0, tokens)
        self._layer += 1
        return super().attend(query, key, value, rule, params)

    def _with_known(self, kv: Tensor, which: int) -> Tensor:
        parts = []
        new_kv = kv[0].split([count for *_, count in self._segments], dim=1)
        for (source, first, last, _), new in zip(self._segments, new_kv, strict=True):
            parts += [*(source.kv(self._layer, which, first, last) if source else ()), new]
        return torch.cat(parts, dim=1)[None]


@dataclass(frozen=True)
class _PromptRead:
    """One matmul: some slots of a KV buffer against the queries of their sequences."""

    buffer: KVSlots[CachedPrompt]
    slots: slice
    length: int
    lengths: Tensor
    readers: Tensor
    """[slots, width] sequence numbers, padded with 0."""


class DecodeAttention(AttentionPlan):
    """One new token for each sequence. Sequence `i` continues `prompts[i]` and owns slot `i` of `replies`."""

    def __init__(
        self,
        prompt_kv: Sequence[KVSlots[CachedPrompt]],
        replies: KVSlots[Owner],
        prompts: Sequence[CachedPrompt],
        num_stored: Ints,
        device: torch.device,
    ) -> None:
        self.positions: Ints = num_stored + [len(prompt.token_ids) for prompt in prompts]
        self._device = device
        self._replies = replies
        self._reply_length = int(num_stored.max()) + 1
        self._slots = torch.arange(len(prompts), device=device)
        self._num_stored = to_device(num_stored, device)
        self._positions = to_device(self.positions, device)
        self._longest_row = int(self.positions.max()) + 1
        self._layer = 0
        self._masks: dict[object, list[Tensor]] = {}

        readers: dict[CachedPrompt, list[int]] = {}
        for index, prompt in enumerate(prompts):
            readers.setdefault(prompt, []).append(index)
        self._reads: list[_PromptRead] = []
        self._num_outputs = 0
        self._output_of = np.empty(len(prompts), np.int64)
        for buffer in prompt_kv:
            self._plan_reads(buffer, [readers.get(prompt, []) for prompt in buffer.owners])
        self._output_order = to_device(self._output_of, device)

    def _plan_reads(self, buffer: KVSlots[CachedPrompt], readers: list[list[int]]) -> None:
        # Every slot is padded to the most readers, so a prompt with far more than the rest is read alone.
        crowded = max(8, 4 * sum(map(len, readers)) // max(1, len(readers)))
        self._add_read(buffer, 0, [group if len(group) <= crowded else [] for group in readers])
        for slot, group in enumerate(readers):
            if len(group) > crowded:
                self._add_read(buffer, slot, [group])

    def _add_read(self, buffer: KVSlots[CachedPrompt], first_slot: int, readers: list[list[int]]) -> None:
        width = max(map(len, readers), default=0)
        if not width:
            return
        table = np.zeros((len(readers), width), np.int64)
        for slot, group in enumerate(readers):
            table[slot, : len(group)] = group
            self._output_of[group] = self._num_outputs + slot * width + np.arange(len(group))
        self._num_outputs += table.size
        slots = slice(first_slot, first_slot + len(readers))
        lengths = [len(prompt.token_ids) for prompt in buffer.owners[slots]]
        on_device = [to_device(values, self._device) for values in (lengths, table)]
        self._reads.append(_PromptRead(buffer, slots, max(lengths), *on_device))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, params: AttentionScoreParams
    ) -> Tensor:
        _, num_heads, count, _ = query.shape
        # [sequences, key heads, group, dim]
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))
        reply_mask, *prompt_masks = self._layer_masks(rule, queries.shape[2])

        stored = self._replies.layer(self._layer, key, value)
        for storage, kv in zip(stored, (key, value), strict=True):
            storage[self._slots, :, self._num_stored] = kv[0].transpose(0, 1)
        keys, values = (storage[:count, :, : self._reply_length] for storage in stored)
        from_reply, reply_total = attend_partially(queries, keys, values, reply_mask, params)

        parts = [self._read(*pair, queries, params) for pair in zip(self._reads, prompt_masks, strict=True)]
        from_prompt, prompt_total = (torch.cat(part)[self._output_order] for part in zip(*parts, strict=True))
        self._layer += 1

        output = from_reply.lerp(from_prompt, (prompt_total - reply_total).sigmoid().to(value.dtype))
        if params.sinks is not None:
            sinks = params.sinks.view(*queries.shape[1:3], 1)
            output = output * (prompt_total.logaddexp(reply_total) - sinks).sigmoid().to(value.dtype)
        return output.reshape(1, count, num_heads, -1)

    def _read(
        self, read: _PromptRead, mask: Tensor, queries: Tensor, params: AttentionScoreParams
    ) -> list[Tensor]:
        keys, values = (storage[read.slots, :, : read.length] for storage in read.buffer.layers[self._layer])
        # [slots, key heads, width x group, dim]
        grouped = queries[read.readers].transpose(1, 2).flatten(2, 3)
        return [
            result.unflatten(2, (read.readers.shape[1], -1)).transpose(1, 2).flatten(0, 1)
            for result in attend_partially(grouped, keys, values, mask, params)
        ]

    def _layer_masks(self, rule: MaskRule, group_size: int) -> list[Tensor]:
        limit = rule if rule.limits(self._longest_row) else None
        variant = (limit and limit.function, group_size)
        if variant not in self._masks:
            ages = self._num_stored[:, None] - torch.arange(self._reply_length, device=self._device)
            in_reply = ages >= 0
            if limit is not None:
                in_reply &= limit.allows(self._positions[:, None], self._positions[:, None] - ages)
            visible = [in_reply[:, None], *(self._in_prompt(read, limit, group_size) for read in self._reads)]
            self._masks[variant] = [additive_mask(part[:, None], torch.float32) for part in visible]
        return self._masks[variant]

    def _in_prompt(self, read: _PromptRead, limit: MaskRule | None, group_size: int) -> Tensor:
        key_positions = torch.arange(read.length, device=self._device)
        visible = key_positions < read.lengths[:, None, None]
        if limit is None:
            return visible
        query_positions = self._positions[read.readers].repeat_interleave(group_size, dim=1)
        return visible & limit.allows(query_positions[:, :, None], key_positions)
