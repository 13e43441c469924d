"""Passes in bf16 for a model whose master weights are in fp32.

A pass sees the types that transformers would load the model in, so the trainer, the reference model and the
sampler all run the same code on the same numbers.
"""

import copy
import re
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


def named_tensors(module: nn.Module, **options: Any) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(**options), module.named_buffers(**options)))


def names_to_round(module: Any, dtype: torch.dtype) -> set[str]:
    """Of an fp32 model's tensors, all but those that it always keeps in fp32, as many do their routers."""
    with torch.device("meta"):
        narrow = named_tensors(type(module)._from_config(copy.deepcopy(module.config), dtype=dtype))
    kept = [pattern.replace("*", ".*") for pattern in module._keep_in_fp32_modules_strict or ()]
    return {
        name
        for name, tensor in named_tensors(module).items()
        if tensor.dtype == torch.float32 and (name not in narrow or narrow[name].dtype == dtype)
        if not any(re.search(pattern, name) for pattern in kept)
    }


def _rounded(master: Tensor, dtype: torch.dtype) -> Tensor:
    """A leaf, because autograd would go back through casts last, and hold each one's gradient till then."""

    def pass_on(own: Any) -> None:
        master.grad = own.grad.to(master.dtype) if master.grad is None else master.grad.add_(own.grad)
        own.grad = None

    if not isinstance(master, nn.Parameter):
        return master.to(dtype)
    rounded = nn.Parameter(master.detach().to(dtype), master.requires_grad)
    if master.requires_grad:
        rounded.register_post_accumulate_grad_hook(pass_on)
    return rounded


def with_rounded(module: nn.Module, names: set[str], dtype: torch.dtype, work: Callable[[], T]) -> T:
    """While `work` runs, these tensors are rounded copies, whose gradients add up in the originals."""
    tensors = named_tensors(module) if names else {}
    rounded = {tensors[name]: _rounded(tensors[name], dtype) for name in names}
    # Not by `torch.func.functional_call`, which leaves the copy in a module that has two parents.
    places = [
        (layer, name, tensor)
        for layer in (module.modules() if names else ())
        for name, tensor in named_tensors(layer, recurse=False, remove_duplicate=False).items()
        if tensor in rounded
    ]
    try:
        for layer, name, tensor in places:
            setattr(layer, name, rounded[tensor])
        return work()
    finally:
        for layer, name, tensor in places:
            setattr(layer, name, tensor)
