"""The attention function that we register with transformers.

The model sees one long row of tokens with their true positions. An `AttentionPlan` says which of them
see which. It reaches each layer in place of the mask, so it is still there when activation
checkpointing runs a layer again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

IMPLEMENTATION = "arctic"


class UnsupportedAttentionError(Exception):
    """The model asks for something that a plan cannot give exactly."""


@dataclass(frozen=True)
class AttentionScoreParams:
    """How a layer turns query-key dot products into attention weights."""

    scale: float
    softcap: float | None
    sinks: Tensor | None
    """One extra logit per head, which takes weight but has no value."""
    layer: Any = None
    """The module that is attending."""


@dataclass(frozen=True, eq=False)
class MaskRule:
    """The model's own rule for which positions a layer sees, such as a sliding window."""

    plan: "AttentionPlan"
    function: Callable[..., Any]
    window: int | None

    def limits(self, length: int) -> bool:
        """Whether the rule hides more than causality does, in sequences up to this long."""
        return self.function is not causal_mask_function and (self.window is None or length > self.window)

    def allows(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        visible: Tensor = self.function(0, 0, query_positions, key_positions)
        return visible


class AttentionPlan(ABC):
    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rule: MaskRule, params: AttentionScoreParams
    ) -> Tensor:
        """From [1, heads, tokens, dim] inputs to a [1, tokens, heads, dim] output."""


_current_plan: ContextVar[AttentionPlan] = ContextVar("attention_plan")


@contextmanager
def use_attention_plan(plan: AttentionPlan) -> Iterator[None]:
    token = _current_plan.set(plan)
    try:
        yield
    finally:
        _current_plan.reset(token)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    # The lowest finite number rather than -inf, so that a row that sees nothing is not NaN.
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(
        ~visible, torch.finfo(dtype).min
    )


def attend_partially(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, params: AttentionScoreParams
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the log of its softmax denominator for joining the rest."""
    # Rounded to bf16, a score near 45 would be off by 0.1, and its weight by a tenth.
    scores = (query.float() @ key.float().mT) * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    if mask is not None:
        scores = scores + mask
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1, keepdim=True)


def attend_partially_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, params: AttentionScoreParams
) -> tuple[Tensor, Tensor]:
    """The same in one op: on a CPU, with no cap and one head size. The public SDPA drops the denominator."""
    output, log_total = torch._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=mask, scale=params.scale
    )
    return output, log_total.unsqueeze(-1)


def _mask_rule(
    mask_function: Callable[..., Tensor], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> MaskRule:
    if use_vmap:
        raise UnsupportedAttentionError("it builds its own attention mask")
    return MaskRule(_current_plan.get(), mask_function, local_size)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, MaskRule):
        raise UnsupportedAttentionError("it builds its own attention mask")
    if unknown := [name for name, extra in extras.items() if isinstance(extra, Tensor)]:
        raise UnsupportedAttentionError(f"its attention takes {unknown}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    params = AttentionScoreParams(scale, softcap, s_aux, module)
    # Some rotary embeddings leave queries and keys wider than the values.
    if not query.dtype == key.dtype == value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    return attention_mask.plan.attend(query, key, value, attention_mask, params), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask_rule)
