"""The attention plans that fill and read the KV cache.

In decode, one matmul serves all the queries of a prompt's sequences. Each sequence reads its own tokens
apart, and the two partial softmaxes are then joined.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.kv_cache import KVCache
from arctic_core.engine.devices import to_device
from arctic_core.engine.model.attention import (
    AttentionPlan,
    AttentionScoreParams,
    MaskRule,
    additive_mask,
    attend_partially,
    attend_partially_fused,
)
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.packing import PrefixTree

# One gather copies at most this much of a layer, or one span. On a CPU the copy then stays in its caches.
GATHER_BYTES = {"cpu": 4 << 20, "cuda": 256 << 20}
# Padding this many tokens costs about as much as another gather and matmul.
PADDING_TOKENS = {"cpu": 512, "cuda": 32768}


class PrefillAttention(AttentionPlan):
    """Computes each row's tokens from its start on. Token `k` of the tree is, or goes, in `slots[k]`."""

    def __init__(
        self, kv: KVCache, tree: PrefixTree, starts: Sequence[int], slots: Ints, model: CausalLM
    ) -> None:
        device = model.device
        self._plan = model.attention_plan(tree, starts)
        self.computed: Ints = np.concatenate(list(map(np.arange, starts, tree.bounds[1:])))
        """The tokens to run through the model."""
        self._kv, self._layer = kv, 0
        self._new_slots = to_device(slots[self.computed], device)
        self._all_slots = to_device(slots, device) if len(self.computed) < len(slots) else None

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, params: AttentionScoreParams
    ) -> Tensor:
        storage = self._kv.write(self._layer, self._new_slots, key, value)
        self._layer += 1
        if self._all_slots is not None:
            key, value = _keys_and_values(storage.index_select(0, self._all_slots), 1, key.shape[-1])
        return self._plan.attend(query, key, value, rule, params)


def _keys_and_values(stored: Tensor, count: int, key_dim: int) -> tuple[Tensor, Tensor]:
    """From [count x length, heads, both dims] to two of [count, heads, length, dim]."""
    by_head = stored.view(count, -1, *stored.shape[1:]).transpose(1, 2)
    return by_head[..., :key_dim], by_head[..., key_dim:]


@dataclass(frozen=True)
class Span:
    """Consecutive tokens, and the sequences that attend to them."""

    slots: Ints
    first_position: int
    readers: list[int]


def _batches(spans: Sequence[Span], max_tokens: int, max_padding: int) -> Iterator[list[Span]]:
    """Spans of like length and like number of readers."""
    batch: list[Span] = []
    padding = 0
    for span in sorted(spans, key=lambda each: (-(len(each.readers) - 1).bit_length(), -len(each.slots))):
        if batch:
            longest = len(batch[0].slots)
            padding += longest - len(span.slots)
            alike = (len(span.readers) - 1).bit_length() == (len(batch[0].readers) - 1).bit_length()
            if not alike or padding > max_padding or (len(batch) + 1) * longest > max_tokens:
                yield batch
                batch, padding = [], 0
        batch.append(span)
    if batch:
        yield batch


def _selection(indices: Ints, device: torch.device) -> slice | Tensor:
    """A slice where one will do, because that copies nothing."""
    if (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return to_device(indices, device)


class _Read:
    """One gather and one matmul: a batch of spans against their readers' queries."""

    def __init__(self, spans: list[Span], positions: Ints, device: torch.device) -> None:
        self.spans = sorted(spans, key=lambda span: span.readers[0])
        lengths = np.array([len(span.slots) for span in self.spans])
        self.width = max(len(span.readers) for span in spans)
        slots = np.empty((len(spans), lengths.max()), np.int64)
        readers = np.empty((len(spans), self.width), np.int64)
        for index, span in enumerate(self.spans):
            # A span is padded with itself. A mask would not keep out a NaN in another's page, or a free one.
            slots[index], readers[index] = span.slots[0], span.readers[0]
            slots[index, : len(span.slots)], readers[index, : len(span.readers)] = span.slots, span.readers
        self.num_tokens = slots.size
        self._slots = _selection(slots.ravel(), device)
        self._readers = None
        if not np.array_equal(readers.ravel(), np.arange(len(positions))):
            self._readers = _selection(readers.ravel(), device)
        self._lengths, self._query_positions, self._device = lengths, positions[readers], device
        self._masks: dict[object, Tensor | None] = {}
        self._views: dict[object, tuple[Tensor, Tensor, Tensor]] = {}

    def attend(
        self,
        queries: Tensor,
        storage: Tensor,
        scratch: Tensor,
        limit: MaskRule | None,
        params: AttentionScoreParams,
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives [readers, key heads, group, dim]. The second result is the softmax's log total."""
        count, (_, _, group_size, key_dim) = len(self.spans), queries.shape
        if isinstance(self._slots, slice):
            keys, values = _keys_and_values(storage[self._slots], count, key_dim)
        else:
            if (variant := (id(scratch), key_dim)) not in self._views:
                gathered = scratch[: self.num_tokens]
                self._views[variant] = gathered, *_keys_and_values(gathered, count, key_dim)
            gathered, keys, values = self._views[variant]
            torch.index_select(storage, 0, self._slots, out=gathered)
        if self._readers is not None:
            queries = queries[self._readers]
        mask = self._mask(limit, group_size)
        fuses = queries.is_cpu and not params.softcap and key_dim == values.shape[-1]
        attend = attend_partially_fused if fuses else attend_partially
        if self.width == 1:
            return attend(queries, keys, values, mask, params)
        # [spans, key heads, width x group, dim]
        grouped = queries.unflatten(0, (count, -1)).transpose(1, 2).flatten(2, 3)
        output, log_total = (
            result.unflatten(2, (self.width, -1)).transpose(1, 2).flatten(0, 1)
            for result in attend(grouped, keys, values, mask, params)
        )
        return output, log_total

    def _mask(self, limit: MaskRule | None, group_size: int) -> Tensor | None:
        variant = (limit and limit.function, group_size)
        if variant not in self._masks:
            is_needed = limit is not None or self._lengths.min() < self._lengths.max()
            self._masks[variant] = self._new_mask(limit, group_size) if is_needed else None
        return self._masks[variant]

    def _new_mask(self, limit: MaskRule | None, group_size: int) -> Tensor:
        offsets = torch.arange(int(self._lengths.max()), device=self._device)
        visible = offsets < to_device(self._lengths, self._device)[:, None, None]
        if limit is not None:
            queries = to_device(self._query_positions.repeat(group_size, axis=1), self._device)
            firsts = to_device([span.first_position for span in self.spans], self._device)
            visible = visible & limit.allows(queries[:, :, None], firsts[:, None, None] + offsets)
        return additive_mask(visible[:, None], torch.float32)


class _Reads:
    """Spans that no sequence reads two of, and where each sequence's result is among those of their reads."""

    def __init__(self, spans: Sequence[Span], positions: Ints, max_tokens: int, device: torch.device) -> None:
        batches = _batches(spans, max_tokens, PADDING_TOKENS[device.type])
        self.reads = [_Read(batch, positions, device) for batch in batches]
        self.reads.sort(key=lambda read: read.spans[0].readers[0])
        order, num_results = np.full(len(positions), -1), 0
        for read in self.reads:
            for span in read.spans:
                order[span.readers] = num_results + np.arange(len(span.readers))
                num_results += read.width
        self._left_out = to_device(order < 0, device)[:, None, None, None] if (order < 0).any() else None
        in_order = np.array_equal(order, np.arange(num_results))
        self._order = None if in_order else to_device(order.clip(0), device)

    def join(self, results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        output, log_total = results[0] if len(results) == 1 else map(torch.cat, zip(*results, strict=True))
        if self._order is not None:
            output, log_total = output.index_select(0, self._order), log_total.index_select(0, self._order)
        if self._left_out is not None:
            return output.masked_fill(self._left_out, 0), log_total.masked_fill(self._left_out, -torch.inf)
        return output, log_total


class DecodeAttention(AttentionPlan):
    """One new token for each sequence: the last of `own[i]`. `shared` has the tokens before, if any are."""

    def __init__(
        self, kv: KVCache, own: Sequence[Span], shared: Sequence[Span], device: torch.device
    ) -> None:
        self.positions: Ints = np.array([span.first_position + len(span.slots) - 1 for span in own])
        self._kv, self._layer = kv, 0
        self._new_slots = to_device([span.slots[-1] for span in own], device)
        self._longest_row = int(self.positions.max()) + 1
        max_tokens = GATHER_BYTES[device.type] // kv.layers[0][0].nbytes
        self._parts = [_Reads(spans, self.positions, max_tokens, device) for spans in (own, shared) if spans]
        self._scratch: dict[object, Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, params: AttentionScoreParams
    ) -> Tensor:
        _, num_heads, count, key_dim = query.shape
        storage = self._kv.write(self._layer, self._new_slots, key, value)
        self._layer += 1
        # [sequences, key heads, group, dim]
        queries = query.view(key.shape[1], -1, count, key_dim).permute(2, 0, 1, 3)
        inputs = (
            queries,
            storage,
            self._scratch_for(storage),
            rule if rule.limits(self._longest_row) else None,
        )
        parts = [part.join([read.attend(*inputs, params) for read in part.reads]) for part in self._parts]

        output, log_total = parts[0]
        for from_prompt, prompt_total in parts[1:]:
            output = output.lerp(from_prompt, (prompt_total - log_total).sigmoid_().to(output.dtype))
            if params.sinks is not None:
                log_total = log_total.logaddexp(prompt_total)
        if params.sinks is not None:
            sinks = params.sinks.view(*queries.shape[1:3], 1)
            output = output * (log_total - sinks).sigmoid().to(output.dtype)
        return output.reshape(1, count, num_heads, -1)

    def _scratch_for(self, storage: Tensor) -> Tensor:
        """Room for the largest gather, which all reads and all layers of one shape use in turn."""
        if (variant := (storage.shape[1:], storage.dtype)) not in self._scratch:
            num_tokens = max(read.num_tokens for part in self._parts for read in part.reads)
            self._scratch[variant] = storage.new_empty(num_tokens, *storage.shape[1:])
        return self._scratch[variant]
