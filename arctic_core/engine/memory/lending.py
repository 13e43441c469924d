"""Weights that a trainer and a sampler in one process share from a sync until either changes them."""

from torch import Tensor

from arctic_core.api.sampler_engine import WeightPiece


class LentPiece(WeightPiece):
    """A whole tensor that the sampler may keep without a copy, since the trainer will not write to it."""


class SharedWeights:
    """One side's weights whose memory the other side may be using too."""

    def __init__(self) -> None:
        self._weights: set[Tensor] = set()

    def __len__(self) -> int:
        return len(self._weights)

    def lend(self, weight: Tensor, piece: WeightPiece) -> LentPiece:
        self._weights.add(weight)
        return LentPiece(*piece)

    def borrow(self, weight: Tensor, piece: LentPiece) -> None:
        self._weights.add(weight)
        weight.data = piece.rows

    def make_own(self, *only: Tensor) -> None:
        """Must come before any write to them, and before their memory is freed."""
        for weight in self._weights.intersection(only) if only else self._weights.copy():
            weight.data = weight.data.clone()
            self._weights.discard(weight)
