"""RMS normalization in four ops, where a model's own code takes about ten.

On the few rows of a decode step, a CPU's time goes to starting ops and not to their arithmetic. A layer is
recognized by what it computes, not by its class.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def _rms_norm(weight: Tensor, floor: Tensor, zero: Tensor, hidden: Tensor) -> Tensor:
    """`floor` is `sqrt(width * eps)`. Constants are tensors, because an op would make one of a number."""
    length = torch.linalg.vector_norm(hidden, 2, -1, True).hypot_(floor)
    return torch.addcmul(zero, hidden / length, weight, value=math.sqrt(hidden.shape[-1]))


def _short_forward(layer: Any) -> partial[Tensor] | None:
    if list(layer.children()):
        return None
    weights = list(layer.parameters())
    eps = getattr(layer, "variance_epsilon", None) or getattr(layer, "eps", None)
    if len(weights) != 1 or weights[0].ndim != 1 or not isinstance(eps, float):
        return None
    width = len(weights[0])
    forward = partial(_rms_norm, weights[0], torch.tensor(math.sqrt(width * eps)), torch.zeros(()))
    # The mean tells it from a LayerNorm, the small row shows eps, and the large one a clamp.
    sample = (torch.arange(width).sin() + 0.5) * torch.tensor([[1e4], [1.0], [math.sqrt(eps)]])
    try:
        own = layer(sample)
        return forward if own.shape == sample.shape and own.allclose(forward(sample), 1e-5, 1e-7) else None
    except Exception:  # it takes other inputs, or gives other outputs
        return None


def _dispatch(layer: nn.Module, short: partial[Tensor], *arguments: Any, **keywords: Any) -> Any:
    if keywords or len(arguments) != 1:  # such as a gate
        return type(layer).forward(layer, *arguments, **keywords)
    return short(arguments[0])


def shorten_norms(module: nn.Module) -> list[nn.Module]:
    """Returns the layers that were changed. Deleting a layer's `forward` restores it."""
    changed = []
    for layer in module.modules():
        if "forward" not in vars(layer) and (short := _short_forward(layer)):
            layer.forward = partial(_dispatch, layer, short)
            changed.append(layer)
    return changed
