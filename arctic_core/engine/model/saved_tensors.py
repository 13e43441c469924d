"""Keeps recipes in place of the activations that are cheap to make again for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

Recipe = Callable[[], Tensor]

_declared = WeakTensorKeyDictionary()


def recompute_with(recipe: Recipe, tensor: Tensor) -> Tensor:
    """Declares that `recipe` gives the values and strides of `tensor`, which is a new copy."""
    if tensor.requires_grad:
        _declared[tensor] = recipe
    return tensor


def _declared_recipe(saved: Tensor) -> Recipe | None:
    if saved._version:  # changed in place since
        return None
    recipe: Recipe | None = _declared.get(saved)
    if recipe:
        return recipe
    if saved._base is not None and (whole := _declared.get(saved._base)):
        view = saved.size(), saved.stride(), saved.storage_offset()
        return lambda: whole().as_strided(*view)
    return None


def _recipe_for(saved: Tensor) -> Recipe:
    """Products and SiLUs are nearly half of the activations, and autograd keeps their inputs anyway."""
    node: Any = saved.grad_fn
    kind = node and node.name()
    if kind == "MulBackward0" and all(source for source, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    if kind == "SiluBackward0":
        return lambda: torch.nn.functional.silu(node._saved_self)
    kept = saved.detach()
    return _declared_recipe(saved) or (lambda: kept)


def recomputing() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_recipe_for, lambda recipe: recipe())
