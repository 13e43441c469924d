"""fp32 linear layers on oneDNN.

PyTorch sends fp32 matmuls to MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships
in the same wheel and uses it. With AVX2 alone, MKL is the faster on all but a few rows, which are
`packed_linear`'s job. The choice depends on the processor and not on a timing, so that a machine
always rounds the same way.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Below this many weights, a call into oneDNN costs more than it saves.
MIN_WEIGHTS = 1 << 16


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return matmul(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        wants_inputs, wants_weight, wants_bias = ctx.needs_input_grad
        rows = upstream.reshape(-1, upstream.shape[-1]).contiguous()
        return (
            matmul(rows, weight.T).view(*upstream.shape[:-1], -1) if wants_inputs else None,
            matmul(rows.T, inputs.reshape(len(rows), -1).contiguous().T) if wants_weight else None,
            rows.sum(0) if wants_bias else None,
        )


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if inputs.numel() == 0:  # an expert that got no token
        return nn.functional.linear(inputs, weight, bias)
    if not torch.is_grad_enabled():
        return matmul(inputs, weight, bias)
    result: Tensor = _Linear.apply(inputs, weight, bias)  # type: ignore[no-untyped-call]
    return result


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias)


class OneDnnConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return _linear(x, self.weight.T, self.bias)


def is_faster() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512")


def use_onednn(module: nn.Module) -> None:
    replacements: dict[type, type[nn.Module]] = {nn.Linear: OneDnnLinear, Conv1D: OneDnnConv1D}
    for layer in module.modules():
        if type(layer) in replacements and layer.get_parameter("weight").numel() >= MIN_WEIGHTS:
            layer.__class__ = replacements[type(layer)]
