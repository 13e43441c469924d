"""Attention over a prefix tree, in tiles, so that cost follows unique tokens times their depth.

In a depth-first listing, any run of tokens sees only itself and the ancestors of its first token. A
tile is such a run; it never looks at the rest of the batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from arctic_core.api.samples import Ints
from arctic_core.engine.devices import to_device
from arctic_core.engine.model.attention import (
    AttentionPlan,
    AttentionScoreParams,
    MaskRule,
    additive_mask,
    attend_partially,
)
from arctic_core.engine.model.packing import PrefixTree
from arctic_core.engine.model.saved_tensors import recompute_with

# Short branches share a tile up to this many tokens: more wastes matmul FLOPs, fewer adds kernel calls.
TILE_TOKENS = {"cpu": 128, "cuda": 1024}
# Each tile copies its ancestors' keys, so tiles under a deep prefix are allowed to be larger.
ANCESTORS_PER_TILE_TOKEN = 4
# A tile whose mask or scores would have more elements goes in slices, which the backward pass runs again.
MAX_SCORES = 1 << 25
# Not cuDNN, PyTorch's first choice on an H100: it builds a plan for each new shape, and most tiles have one.
CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class _Tile:
    ancestors: Ints
    start: int
    end: int
    is_chain: bool = True

    @property
    def num_queries(self) -> int:
        return self.end - self.start

    @property
    def keys(self) -> Ints:
        return np.concatenate([self.ancestors, np.arange(self.start, self.end)])


def _tiles(tree: PrefixTree, starts: Sequence[int], tile_tokens: int) -> Iterator[_Tile]:
    tile = None
    for path, start, end in zip(tree.paths, starts, tree.bounds[1:], strict=True):
        if start == end:
            continue
        ancestors = path[: len(path) - (end - start)]
        if tile is not None:
            adjoins = start == tile.end
            if adjoins and tile.is_chain and len(ancestors) == len(tile.ancestors) + tile.num_queries:
                tile.end = end
                continue
            if adjoins and end - tile.start <= max(tile_tokens, len(ancestors) // ANCESTORS_PER_TILE_TOKEN):
                tile.end, tile.is_chain = end, False
                continue
            yield tile
        tile = _Tile(ancestors, start, end)
    if tile is not None:
        yield tile


def _block_starts(tree: PrefixTree, in_block: NDArray[np.bool_]) -> Ints:
    """The first token that sees each token."""
    indices = np.arange(len(in_block))
    continues = in_block[1:] & in_block[:-1] & (tree.subtree_ends[:-1] > indices[1:])
    return np.maximum.accumulate(np.where(np.append(False, continues), 0, indices))


class TreeAttention(AttentionPlan):
    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        starts: Sequence[int] = (),
        in_block: NDArray[np.bool_] | None = None,
    ) -> None:
        """`starts` has each row's first token with a query. Its earlier ones bring only keys and values.

        The tokens of each run that `in_block` marks all see each other. No row branches off within one.
        """
        self._tiles = list(_tiles(tree, starts or tree.bounds[:-1], TILE_TOKENS[device.type]))
        keys = [tile.keys for tile in self._tiles]
        self._query_counts = [tile.num_queries for tile in self._tiles]
        self._key_counts = [len(indices) for indices in keys]
        self._key_indices = to_device(np.concatenate(keys), device)
        self._tile_keys = self._key_indices.split(self._key_counts)
        self._positions = to_device(tree.positions, device)
        self._subtree_ends = to_device(tree.subtree_ends, device)
        self._block_starts = None if in_block is None else to_device(_block_starts(tree, in_block), device)
        self._longest_row = max(map(len, tree.paths))
        self._masks: dict[object, Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, params: AttentionScoreParams
    ) -> Tensor:
        limit = rule if rule.limits(self._longest_row) else None
        # One gather and one split, because the backward of a slice per tile would each fill a whole batch.
        tiles = zip(self._split_queries(query), self._split_keys(key), self._split_keys(value), strict=True)
        outputs = [
            self._attend_tile(index, *states, limit, params).transpose(1, 2)
            for index, states in enumerate(tiles)
        ]
        if len(outputs) == 1:
            return outputs[0].contiguous()
        recompute = partial(torch.cat, [each.detach() for each in outputs], 1)
        return recompute_with(recompute, torch.cat(outputs, 1))

    def _split_queries(self, query: Tensor) -> list[Tensor]:
        return [part.transpose(1, 2) for part in query.transpose(1, 2).split(self._query_counts, dim=1)]

    def _split_keys(self, states: Tensor) -> list[Tensor]:
        by_token = states[0].transpose(0, 1)
        if len(self._key_indices) <= len(by_token):
            return [_by_head(part) for part in by_token.split(self._key_counts)]
        copies = by_token.index_select(0, self._key_indices).split(self._key_counts)
        return [
            recompute_with(partial(_gathered, by_token.detach(), indices), _by_head(copy))
            for copy, indices in zip(copies, self._tile_keys, strict=True)
        ]

    def _attend_tile(
        self,
        index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        limit: MaskRule | None,
        params: AttentionScoreParams,
    ) -> Tensor:
        tile, keys = self._tiles[index], self._tile_keys[index]
        fused = not params.softcap and params.sinks is None
        is_causal = limit is None and self._block_starts is None
        if fused and is_causal and tile.is_chain and len(tile.ancestors) <= tile.num_queries:
            return _fused_attention(query, key, value, None, params)
        attend = _fused_attention if fused else _explicit_attention
        step = max(1, MAX_SCORES // (len(keys) * (1 if fused else query.shape[1])))
        if tile.num_queries <= step:
            variant = (index, limit and limit.function, query.dtype)
            if variant not in self._masks:
                self._masks[variant] = self._mask(tile.start, query, keys, limit)
            return attend(query, key, value, self._masks[variant], params)

        def attend_slice(offset: int, part: Tensor, key: Tensor, value: Tensor) -> Tensor:
            own = len(tile.ancestors) + offset
            reach = limit.window if limit and limit.window and tile.is_chain else len(keys)
            seen = slice(max(0, own + 1 - reach), own + part.shape[2] if self._block_starts is None else None)
            mask = self._mask(tile.start + offset, part, keys[seen], limit)
            return attend(part, key[:, :, seen], value[:, :, seen], mask, params)

        outputs = [
            checkpoint(attend_slice, count * step, part, key, value, use_reentrant=False)
            for count, part in enumerate(query.split(step, dim=2))
        ]
        return torch.cat(outputs, 2)

    def _mask(self, start: int, query: Tensor, keys: Tensor, limit: MaskRule | None) -> Tensor:
        queries = torch.arange(start, start + query.shape[2], device=keys.device)[:, None]
        first_readers = keys if self._block_starts is None else self._block_starts[keys]
        visible = (first_readers <= queries) & (queries < self._subtree_ends[keys])
        if limit is not None:
            visible &= limit.allows(self._positions[queries], self._positions[keys]) | (keys > queries)
        return additive_mask(visible, query.dtype)


def _by_head(by_token: Tensor) -> Tensor:
    return by_token.transpose(0, 1)[None]


def _gathered(by_token: Tensor, indices: Tensor) -> Tensor:
    return _by_head(by_token.index_select(0, indices))


def _repeat_heads(states: Tensor, num_heads: int) -> Tensor:
    return states.repeat_interleave(num_heads // states.shape[1], dim=1)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, params: AttentionScoreParams
) -> Tensor:
    if query.is_cuda and (mask is not None or query.dtype == torch.float32):
        # CUDA's memory-efficient kernel, the one that takes these, needs a key head per query head.
        key, value = _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])
    # A chain needs no mask once blank queries stand in for its few ancestors.
    num_blanks = key.shape[2] - query.shape[2] if mask is None else 0
    with sdpa_kernel(CUDA_KERNELS) if query.is_cuda else nullcontext():
        output = scaled_dot_product_attention(
            pad(query, (0, 0, num_blanks, 0)) if num_blanks else query,
            key,
            value,
            attn_mask=mask,
            is_causal=mask is None,
            scale=params.scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )
    return output[:, :, num_blanks:] if num_blanks else output


def _explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, params: AttentionScoreParams
) -> Tensor:
    assert mask is not None
    key, value = _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])
    output, log_total = attend_partially(query, key, value, mask, params)
    if params.sinks is None:
        return output
    return output * (log_total - params.sinks[:, None, None]).sigmoid().to(output.dtype)
