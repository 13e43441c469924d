"""Attention over a prefix tree in one compiled FlexAttention call a layer.

The number of blocks is the only size that varies, and it is compiled as a symbol from the first call on.
This is for CUDA. Inductor's CPU kernel has no backward pass, and wants block lists of quadratic size.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from arctic_core.api.samples import Ints
from arctic_core.engine.devices import to_device
from arctic_core.engine.model import block_lists
from arctic_core.engine.model.attention import (
    AttentionPlan,
    AttentionScoreParams,
    MaskRule,
    UnsupportedAttentionError,
)
from arctic_core.engine.model.block_lists import BlockLists
from arctic_core.engine.model.packing import PrefixTree

# The CUDA kernels refuse narrower heads.
MIN_HEAD_DIM = 16
# A process compiles a graph for each model, device and set of inputs that need a gradient. torch allows 8.
MAX_GRAPHS = 128


class _Mask(NamedTuple):
    """`BlockLists` on the device."""

    first_keys: Tensor
    own_keys: Tensor
    subtree_ends: Tensor
    tables: dict[str, Tensor]


class FlexTreeAttention(AttentionPlan):
    def __init__(
        self, tree: PrefixTree, device: torch.device, starts: Sequence[int] = (), *, backend: str = "inductor"
    ) -> None:
        """`starts` is as for `TreeAttention`. A `backend` but Inductor makes every score, so is for tests."""
        self._tree, self._device, self._backend = tree, device, backend
        self._starts = starts or tree.bounds[:-1]
        self._longest_row = max(map(len, tree.paths))
        self._masks: dict[object, _Mask] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, params: AttentionScoreParams
    ) -> Tensor:
        blocks = [_in_blocks(states) for states in (query, key, value)]
        # Autocast has already had its effect on the inputs, and would only be one more reason to compile.
        with (
            torch.autocast(self._device.type, enabled=False),
            torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS),
        ):
            output = _compiled(self._backend)(
                *blocks, self._mask(rule), params.scale, params.softcap, params.sinks
            )
        return output[:, : query.shape[2], :, : value.shape[3]].contiguous()

    def _mask(self, rule: MaskRule) -> _Mask:
        limit = rule.function if rule.limits(self._longest_row) else None
        if limit not in self._masks:
            positions = np.arange(self._longest_row)
            first = _first_positions(rule, positions, self._device) if limit else np.zeros_like(positions)
            lists = BlockLists.of(self._tree, self._starts, first)
            self._masks[limit] = _Mask(
                self._on_device(lists.first_keys),
                self._on_device(lists.own_keys),
                self._on_device(lists.subtree_ends),
                {name: self._on_device(table) for name, table in lists.tables.items()},
            )
        return self._masks[limit]

    def _on_device(self, array: Ints) -> Tensor:
        tensor = to_device(array.astype(np.int32), self._device)
        torch._dynamo.mark_dynamic(tensor, list(range(tensor.ndim)))
        return tensor


def _first_positions(rule: MaskRule, positions: Ints, device: torch.device) -> Ints:
    """The earliest position that each one sees. transformers gives a window's size and a chunk's alike."""

    def allows(keys: Ints) -> Tensor:
        try:
            return rule.allows(torch.from_numpy(positions), torch.from_numpy(keys))
        except RuntimeError:  # the rule for chunks holds a tensor of the device, so it has to be asked there
            return rule.allows(to_device(positions, device), to_device(keys, device))

    if size := rule.window:
        for first in (np.maximum(positions - size + 1, 0), positions // size * size):
            before = np.maximum(first - 1, 0)
            if (allows(first) & allows(positions)).all() and not allows(before)[size:].any():
                return first
    raise UnsupportedAttentionError("its attention mask is not causal, a sliding window or in chunks")


def _in_blocks(states: Tensor) -> Tensor:
    """From [1, heads, tokens, dim] to [blocks, tokens, heads, dim], with the same strides for any input.

    The kernels then check no bounds, and short inputs do not go to the kernel for decoding.
    """
    _, num_heads, num_tokens, dim = states.shape
    count, size = block_lists.num_blocks(num_tokens), block_lists.BLOCK_TOKENS
    padding = (0, max(0, MIN_HEAD_DIM - dim), 0, 0, 0, count * size - num_tokens)
    blocks = pad(states.squeeze(0).transpose(0, 1), padding).contiguous().view(count, size, num_heads, -1)
    torch._dynamo.mark_dynamic(blocks, 0)
    return blocks


@cache
def _compiled(backend: str) -> Callable[..., Tensor]:
    # With `fullgraph`, too many graphs are an error. Otherwise torch would go on without compiling.
    return torch.compile(_attend, backend=backend, fullgraph=True, dynamic=False)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: _Mask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if not torch.compiler.is_compiling():
        raise UnsupportedAttentionError("torch.compile is turned off, and FlexAttention needs it")
    size = query.shape[1]
    query, key, value = (states.flatten(0, 1)[None].transpose(1, 2) for states in (query, key, value))
    first_keys, own_keys, subtree_ends, tables = mask

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        own = own_keys[q]
        return (first_keys[q] <= k) & (k <= own) & (own < subtree_ends[k])

    def capped(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        assert softcap
        return (score / softcap).tanh() * softcap

    lists: dict[str, Any] = {name: table[None, None] for name, table in tables.items()}
    lengths = query.shape[2], key.shape[2]
    output, extras = flex_attention(
        query,
        key,
        value,
        score_mod=capped if softcap else None,
        block_mask=BlockMask(lengths, BLOCK_SIZE=(size, size), mask_mod=visible, **lists),
        scale=scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None:
        assert extras.lse is not None  # a natural logarithm, with a gradient
        output = (output * (extras.lse - sinks[:, None]).sigmoid()[..., None]).to(output.dtype)
    return output.transpose(1, 2)
