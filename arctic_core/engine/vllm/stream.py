"""Pieces of weights on their way through one shared buffer, and their assembly into whole tensors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from arctic_core.api.sampler_engine import WeightPiece

Layout = Mapping[str, tuple[tuple[int, ...], str]]
ALIGNMENT = 64


class Part(NamedTuple):
    """Some elements of a flattened tensor, and where in the buffer they are."""

    name: str
    first: int
    length: int
    first_byte: int

    def within(self, buffer: Tensor, dtype: torch.dtype) -> Tensor:
        return buffer[self.first_byte :][: self.length * dtype.itemsize].view(dtype)


def fill(buffer: Tensor, pieces: Iterable[WeightPiece], layout: Layout) -> Iterator[list[Part]]:
    """Yields what the buffer holds each time that it is full. The copy converts to the sampler's type."""
    parts: list[Part] = []
    used = 0
    for name, first_row, rows in pieces:
        dtype = getattr(torch, layout[name][1])
        left, first = rows.flatten(), first_row * rows.shape[1:].numel()
        while len(left):
            part = Part(name, first, min(len(left), (len(buffer) - used) // dtype.itemsize), used)
            part.within(buffer, dtype).copy_(left[: part.length])
            parts.append(part)
            left, first = left[part.length :], first + part.length
            used += -(-part.length * dtype.itemsize // ALIGNMENT) * ALIGNMENT
            if used == len(buffer):
                yield parts
                parts, used = [], 0
    if parts:
        yield parts


class Assembly:
    """vLLM takes whole tensors, while each of a trainer's ranks sends its own rows."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._open: dict[str, tuple[Tensor, int]] = {}

    def add(self, buffer: Tensor, parts: list[Part]) -> list[tuple[str, Tensor]]:
        """The tensors that these parts complete. They are copies, so the buffer is free again."""
        complete = []
        for part in parts:
            shape, dtype = self._layout[part.name]
            if part.name not in self._open:
                self._open[part.name] = buffer.new_empty(shape, dtype=getattr(torch, dtype)), 0
            whole, filled = self._open.pop(part.name)
            whole.view(-1)[part.first :][: part.length] = part.within(buffer, whole.dtype)
            if filled + part.length == whole.numel():
                complete.append((part.name, whole))
            else:
                self._open[part.name] = whole, filled + part.length
        return complete
