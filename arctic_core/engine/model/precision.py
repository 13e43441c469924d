"""Passes in bf16 for a model whose master weights are in fp32.

A pass sees the types that transformers would load the model in, so the trainer, the reference model and the
sampler all run the same code on the same numbers.
"""

import copy
import re
from collections.abc import Callable, Iterable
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


class Root(nn.Module):
    """Makes any work on a model one call of a module, around which its weights can be exchanged."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def _rounded(master: Tensor, dtype: torch.dtype) -> Tensor:
    """A leaf, because autograd would go back through casts last, and hold each one's gradient till then."""

    def pass_on(own: Any) -> None:
        master.grad = own.grad.to(master.dtype) if master.grad is None else master.grad.add_(own.grad)
        own.grad = None

    if not master.requires_grad:
        return master.to(dtype)
    rounded = nn.Parameter(master.detach().to(dtype))
    rounded.register_post_accumulate_grad_hook(pass_on)
    return rounded


def with_rounded(module: nn.Module, names: Iterable[str], dtype: torch.dtype, work: Callable[[], T]) -> T:
    """While `work` runs, these tensors are rounded copies, whose gradients add up in the originals."""
    if not (names := list(names)):
        return work()
    tensors = named_tensors(module)
    rounded = {f"model.{name}": _rounded(tensors[name], dtype) for name in names}
    result: T = torch.func.functional_call(Root(module), rounded, (work,))
    return result
