"""Drops the activations that are cheap to recompute, and recomputes them in the backward pass.

This reads autograd's private fields because PyTorch's selective checkpointing is slower. Set to save
matmuls and attention, that takes 1.09 times as long, for 0.75 times the activation memory (SmolLM2-135M
on two CPU cores, a 300-token prompt with 8 replies of 32).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

Recompute = Callable[[], Tensor]

_declared = WeakTensorKeyDictionary()


def recompute_with(recompute: Recompute, tensor: Tensor) -> Tensor:
    """Declares that `recompute` gives the values and strides of `tensor`, which is a new copy."""
    if tensor.requires_grad:
        _declared[tensor] = recompute
    return tensor


def _declared_recompute(saved: Tensor) -> Recompute | None:
    if saved._version:  # changed in place since
        return None
    recompute: Recompute | None = _declared.get(saved)
    if recompute:
        return recompute
    if saved._base is not None and (whole := _declared.get(saved._base)):
        view = saved.size(), saved.stride(), saved.storage_offset()
        return lambda: whole().as_strided(*view)
    return None


def _pack(on_keep: Callable[[Tensor], None] | None, saved: Tensor) -> Recompute:
    """Elementwise multiplies and SiLUs are nearly half of the activations. Autograd saves their inputs."""
    node: Any = saved.grad_fn
    kind = node and node.name()
    if kind == "MulBackward0" and all(source for source, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    if kind == "SiluBackward0":
        return lambda: torch.nn.functional.silu(node._saved_self)
    if recompute := _declared_recompute(saved):
        return recompute
    if on_keep:
        on_keep(saved)
    detached = saved.detach()
    return lambda: detached


def recomputing(on_keep: Callable[[Tensor], None] | None = None) -> torch.autograd.graph.saved_tensors_hooks:
    """`on_keep` is told of each tensor that is saved after all."""
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, on_keep), lambda recompute: recompute())
