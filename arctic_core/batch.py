"""Samples as they travel: a few flat arrays, with values for the unmasked tokens only."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from arctic_core.samples import Floats, Ints, Sample


def join(arrays: Sequence[NDArray[Any]], dtype: type) -> NDArray[Any]:
    """Concatenate arrays, of which there may be none."""
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)


@dataclass(frozen=True)
class Batch:
    """A *target* is an unmasked token. Targets are numbered in row order."""

    token_ids: Ints
    loss_mask: NDArray[np.bool_]
    offsets: Ints
    """Row `i` is `offsets[i]:offsets[i + 1]` of the two arrays above."""
    fields: dict[str, Floats] = field(default_factory=dict)
    """The loss's inputs, one value per target."""

    @classmethod
    def of(cls, samples: Sequence[Sample], fields: dict[str, Floats] | None = None) -> Self:
        return cls(
            token_ids=join([sample.token_ids for sample in samples], np.int64),
            loss_mask=join([sample.loss_mask for sample in samples], np.bool_),
            offsets=np.cumsum([0, *map(len, samples)], dtype=np.int64),
            fields=fields or {},
        )

    @property
    def num_targets(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    def rows(self, flat: NDArray[Any]) -> list[NDArray[Any]]:
        return [flat[start:end] for start, end in pairwise(self.offsets.tolist())]

    def spread(self, per_target: Floats) -> list[Floats]:
        """One array per row, as long as the row, with 0 at masked tokens."""
        flat = np.zeros(len(self.token_ids), np.float32)
        flat[self.loss_mask] = per_target
        return self.rows(flat)
