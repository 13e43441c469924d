"""The sampler's fp32 linear layers on a CPU, for the few rows of a decode step.

With few rows, a matmul is mostly the reading and rearranging of its weights. oneDNN can keep them in the
order that its kernels read ("packed"), and layers that take the same input can be one matmul ("fused").
The packed weights are a copy. The model's own stay the truth for syncs, LoRA, sleep and large batches.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from arctic_core.engine.devices import free_memory
from arctic_core.engine.model import onednn

# With more rows, rearranging the weights is a small part of a matmul.
MAX_ROWS = 128
# The number of rows that oneDNN chooses the packed order for. That order serves the others as well.
TYPICAL_ROWS = 16
# Weights are packed only where the copy takes at most this share of the free memory.
MAX_MEMORY_SHARE = 0.25
LINEAR_TYPES = (nn.Linear, Conv1D, onednn.OneDnnLinear, onednn.OneDnnConv1D)


def _weight(layer: Any) -> Tensor:
    """[outputs, inputs]."""
    weight: Tensor = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return weight


class _FusedLinear:
    """Layers that take the same input. The first one that is called computes the outputs of all."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.packed: Tensor | None = None
        self.is_stale = True
        self._bias: Tensor | None = None
        self._sizes = [len(_weight(layer)) for layer in layers]
        self._max_elements = MAX_ROWS * _weight(layers[0]).shape[1]
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, index: int, input: Tensor) -> Tensor:
        if input is self._input and index in self._outputs:
            return self._outputs.pop(index)
        if not 0 < input.numel() <= self._max_elements:
            output: Tensor = type(self.layers[index]).forward(self.layers[index], input)
            return output
        if self.is_stale:
            self._pack()
        assert self.packed is not None
        output = onednn.matmul(input, self.packed, self._bias)
        if len(self._sizes) == 1:
            return output
        self._input, self._outputs = input, dict(enumerate(output.split_with_sizes(self._sizes, -1)))
        return self._outputs.pop(index)

    def _pack(self) -> None:
        # Freed only now, so that the new copy gets memory that is already mapped.
        self.packed = None
        weights = [_weight(layer).detach() for layer in self.layers]
        whole = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(whole, TYPICAL_ROWS)
        if self.layers[0].bias is not None:
            self._bias = torch.cat([layer.bias.detach() for layer in self.layers])
        self.is_stale = False


def _unpacked_forward(layer: Any, input: Tensor) -> Tensor:
    """With the operands swapped, what oneDNN rearranges is the few rows and not the weights."""
    weight = layer.weight
    if isinstance(layer, Conv1D) or not 0 < input.numel() <= MAX_ROWS * weight.shape[1]:
        output: Tensor = type(layer).forward(layer, input)
        return output
    output = onednn.matmul(weight, input.reshape(-1, weight.shape[1]).contiguous()).T.contiguous()
    return (output if layer.bias is None else output.add_(layer.bias)).view(*input.shape[:-1], -1)


def same_input_layers(module: nn.Module, run: Callable[[], object]) -> list[list[nn.Module]]:
    """The large linear layers that `run` calls, grouped by the tensor that they are first given."""
    inputs: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        # Asked during the call, because that is when peft puts an adapted weight in a parameter's place.
        weight = layer.weight if arguments and type(layer) in LINEAR_TYPES else None
        if isinstance(weight, nn.Parameter) and weight.numel() >= onednn.MIN_WEIGHTS:
            inputs.setdefault(layer, arguments[0])

    if not torch.backends.mkldnn.is_available():
        return []
    with ExitStack() as hooks:
        for layer in module.modules():
            if type(layer) in LINEAR_TYPES and "forward" not in vars(layer):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        run()
    groups: dict[object, list[nn.Module]] = {}
    for layer, input in inputs.items():
        groups.setdefault((id(input), layer.bias is None), []).append(layer)
    return list(groups.values())


class PackedLinears:
    """Takes over the `forward` of these layers, each group of them as one matmul, until `remove`."""

    def __init__(self, groups: list[list[Any]]) -> None:
        self._layers = [layer for group in groups for layer in group]
        size = sum(layer.weight.nbytes for layer in self._layers)
        packs = size <= MAX_MEMORY_SHARE * free_memory(torch.device("cpu"))
        self._fused = [_FusedLinear(group) for group in groups if packs]
        for layer in self._layers:
            layer.forward = partial(_unpacked_forward, layer)
        for fused in self._fused:
            for index, layer in enumerate(fused.layers):
                layer.forward = partial(fused.forward, index)

    def invalidate(self, changed: Iterable[Tensor]) -> None:
        """Whatever was packed from these tensors is packed again when it is next used."""
        if not self._fused:
            return
        addresses = {tensor.untyped_storage().data_ptr() for tensor in changed}
        for fused in self._fused:
            sources = (weight for layer in fused.layers for weight in layer.parameters())
            fused.is_stale |= any(weight.untyped_storage().data_ptr() in addresses for weight in sources)

    def free(self) -> None:
        for fused in self._fused:
            fused.packed, fused.is_stale = None, True

    def remove(self) -> None:
        for layer in self._layers:
            del layer.forward
        self._layers, self._fused = [], []
