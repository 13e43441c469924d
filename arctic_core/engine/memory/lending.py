"""Weights that a trainer and a sampler in one process share from a sync until either changes them.

Each weight has two buffers that swap roles. A step writes the new values where the gradient was, and the next
sync turns the sampler's old values into the gradient's buffer. Allocating instead would fragment the heap.
"""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from arctic_core.api.sampler_engine import WeightPiece


class LentPiece(WeightPiece):
    """A whole tensor that the sampler may keep without a copy, since the trainer will not write to it."""

    take_back: Callable[[Tensor], bool]
    """Offers the trainer the memory that it lent before, and says whether it had a use for that."""


class SharedWeights:
    """One side's weights whose memory the other side may be using too."""

    def __init__(self) -> None:
        self._weights: set[Tensor] = set()

    def lend(self, weight: Tensor, piece: WeightPiece, *, needs_gradient: bool) -> LentPiece:
        def take_back(memory: Tensor) -> bool:
            if needs_gradient:
                weight.grad = memory.zero_()
            return needs_gradient

        self._weights.add(weight)
        lent = LentPiece(*piece)
        lent.take_back = take_back
        return lent

    def borrow(self, weight: Tensor, piece: LentPiece) -> bool:
        """Whether that has freed memory."""
        before, was_lent = weight.data, weight in self._weights
        self._weights.add(weight)
        weight.data = piece.rows
        return before.data_ptr() != piece.rows.data_ptr() and not (was_lent and piece.take_back(before))

    def make_own(self, *only: Tensor) -> None:
        """Must come before any write to them, and before their memory is freed."""
        for weight in self._weights.intersection(only) if only else self._weights.copy():
            weight.data = weight.data.clone()
            self._weights.discard(weight)

    def scratch(self) -> Tensor:
        """What `writable` needs. It is made apart, so that a lack of memory changes nothing."""
        return torch.empty(max((each.nbytes for each in self._weights), default=0), dtype=torch.uint8)

    def writable(self, weights: Collection[Tensor], scratch: Tensor) -> Iterator[list[Tensor]]:
        """The weights in groups that may be stepped. Those that were shared lose their gradients after."""
        if own := [weight for weight in weights if weight not in self._weights]:
            yield own
        for weight in self._weights.intersection(weights):
            buffer = weight.grad
            assert buffer is not None
            weight.grad = scratch[: weight.nbytes].view(weight.dtype).view(weight.shape).copy_(buffer)
            weight.data = buffer.copy_(weight.data)
            self._weights.discard(weight)
            yield [weight]
            weight.grad = None
