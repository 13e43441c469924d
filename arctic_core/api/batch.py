"""Samples as they travel: a few flat arrays, with values for the unmasked tokens only."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from arctic_core.api.balancing import balance
from arctic_core.api.images import MAX_IMAGE_BYTES, Image, distinct, images_in
from arctic_core.api.outputs import CANDIDATE_IDS, CANDIDATE_LOGPROBS, input_columns
from arctic_core.api.row_keys import prefix_order, shared_with_previous
from arctic_core.api.samples import Columns, Ints, Sample
from arctic_core.errors import InputError


def join(arrays: Sequence[NDArray[Any]], dtype: type) -> NDArray[Any]:
    """Concatenate arrays, of which there may be none."""
    return np.asarray(np.concatenate(arrays, dtype=dtype)) if arrays else np.empty(0, dtype)


def at_targets(samples: Sequence[Sample], name: str) -> NDArray[Any]:
    """A column's entries for the unmasked tokens. A sample without it has ones."""
    parts = [
        (np.ones(len(sample), np.float32) if (own := sample.column(name)) is None else own)[sample.loss_mask]
        for sample in samples
    ]
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(f"The samples' {name} have the shapes {sorted(shapes)} per token. Give them one.")
    are_integers = parts and all(part.dtype == np.int64 for part in parts)
    return join(parts, np.int64 if are_integers else np.float32)


def split_by_budget(
    sizes: Sequence[int], max_total: int, max_count: int, *, padded: bool = False
) -> Iterator[slice]:
    """Consecutive runs under both limits. If `padded`, each item counts as much as its run's largest."""
    start = total = largest = 0
    for index, size in enumerate(sizes):
        count = index - start + 1
        total, largest = total + size, max(largest, size)
        if count > 1 and (count > max_count or (count * largest if padded else total) > max_total):
            yield slice(start, index)
            start, total, largest = index, size, size
    if sizes:
        yield slice(start, len(sizes))


@dataclass(frozen=True)
class Batch:
    """A *target* is an unmasked token. Targets are numbered in row order."""

    token_ids: Ints
    """Keyed: an image's tokens are replaced by its key."""
    loss_mask: NDArray[np.bool_]
    offsets: Ints
    """Row `i` is `offsets[i]:offsets[i + 1]` of the two arrays above."""
    fields: Columns = field(default_factory=dict)
    """The inputs of the loss and of the outputs, with an entry per target."""
    images: tuple[Image, ...] = ()
    """Each once."""

    @classmethod
    def of(cls, samples: Sequence[Sample], fields: Columns | None = None) -> Self:
        return cls(
            token_ids=join([sample.keyed_ids for sample in samples], np.int64),
            loss_mask=join([sample.loss_mask for sample in samples], np.bool_),
            offsets=np.cumsum([0, *map(len, samples)], dtype=np.int64),
            fields=fields or {},
            images=distinct(image for sample in samples for image in sample.images),
        )

    @classmethod
    def for_outputs(cls, samples: Sequence[Sample], outputs: Iterable[str]) -> Self:
        """With the columns that a pass needs to give these outputs."""
        names = input_columns(outputs)
        for index, sample in enumerate(samples):
            if missing := [name for name in names if name not in sample.columns]:
                raise InputError(
                    f"These outputs need {missing[0]}, and samples[{index}] has none. "
                    f"Set it with columns={{{missing[0]!r}: ...}}."
                )
        return cls.of(samples, {name: at_targets(samples, name) for name in names})

    def check_candidates(self, vocab_size: int) -> None:
        ids = self.fields.get(CANDIDATE_IDS)
        if ids is None or not len(ids):
            return
        if ids.ndim != 2 or ids.dtype != np.int64 or not ids.size:
            raise InputError(f"{CANDIDATE_IDS} must have a row of integer token ids for each token.")
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise InputError(
                f"{CANDIDATE_IDS} has token id {outside[0]}, outside the model's vocabulary "
                f"(0 to {vocab_size - 1}). Take them from a model with the same tokenizer."
            )

    def output_shape(self, name: str) -> tuple[int, ...]:
        return self.fields[CANDIDATE_IDS].shape if name == CANDIDATE_LOGPROBS else (self.num_targets,)

    @property
    def num_candidates(self) -> int:
        """For each target."""
        return self.fields[CANDIDATE_IDS].shape[-1] if CANDIDATE_IDS in self.fields else 0

    @property
    def num_targets(self) -> int:
        return int(np.count_nonzero(self.loss_mask))

    @property
    def num_unique_tokens(self) -> int:
        """With each prefix that rows share counted once."""
        rows = self.rows(self.token_ids)
        return len(self.token_ids) - sum(shared_with_previous([rows[index] for index in prefix_order(rows)]))

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def target_offsets(self) -> Ints:
        """Row `i` has the targets `target_offsets[i]` to `target_offsets[i + 1] - 1`."""
        return np.searchsorted(np.flatnonzero(self.loss_mask), self.offsets)

    def parts(
        self, max_cells: int, max_rows: int, *, padded: bool, max_image_bytes: int = MAX_IMAGE_BYTES
    ) -> Iterator[tuple[Self, Ints]]:
        """The rows that have targets, like ones together, with the numbers of each part's targets."""
        order = self._order()
        runs = split_by_budget(self.lengths[order].tolist(), max_cells, max_rows, padded=padded)
        parts = [order[run] for run in runs]
        if self.images:
            parts = list(self._within_image_bytes(parts, max_image_bytes, padded=padded))
        return self._select(parts)

    def _within_image_bytes(self, parts: list[list[int]], limit: int, *, padded: bool) -> Iterator[list[int]]:
        """A padded row brings its own copy of an image. Otherwise neighbours share theirs."""
        images = [images_in(row, self.images) for row in self.rows(self.token_ids)]
        for part in parts:
            sizes = [
                sum(image.nbytes for image in own if padded or image not in before)
                for before, own in pairwise([(), *(images[index] for index in part)])
            ]
            yield from (part[run] for run in split_by_budget(sizes, limit, len(part)))

    def divide(self, count: int) -> list[tuple[Self, Ints]]:
        """The same in `count` parts, of which the largest has few unique tokens. Some may be empty.

        Rows with a common prefix stay together unless parting them makes the largest part smaller.
        """
        order, rows = self._order(), self.rows(self.token_ids)
        shares = balance([rows[index] for index in order], count)
        return list(self._select([order[place] for place in share] for share in shares))

    def _order(self) -> list[int]:
        has_targets = np.diff(self.target_offsets) > 0
        return [index for index in prefix_order(self.rows(self.token_ids)) if has_targets[index]]

    def _select(self, choices: Iterable[list[int]]) -> Iterator[tuple[Self, Ints]]:
        rows, masks, bounds = self.rows(self.token_ids), self.rows(self.loss_mask), self.target_offsets
        for chosen in choices:
            targets = join([np.arange(bounds[index], bounds[index + 1]) for index in chosen], np.int64)
            token_ids = join([rows[index] for index in chosen], np.int64)
            part = type(self)(
                token_ids,
                join([masks[index] for index in chosen], np.bool_),
                np.cumsum([0, *(len(rows[index]) for index in chosen)], dtype=np.int64),
                {name: values[targets] for name, values in self.fields.items()},
                self.images and distinct(images_in(token_ids, self.images)),
            )
            yield part, targets

    def rows(self, flat: NDArray[Any]) -> list[NDArray[Any]]:
        return [flat[start:end] for start, end in pairwise(self.offsets.tolist())]

    def spread(self, per_target: NDArray[Any]) -> list[NDArray[Any]]:
        """One array per row, as long as the row, with 0.0 at masked tokens and nowhere else."""
        if per_target.dtype.kind == "f":
            per_target = np.where(per_target == 0, -0.0, per_target).astype(np.float32)  # unlike padding
        flat = np.zeros((len(self.token_ids), *per_target.shape[1:]), per_target.dtype)
        flat[self.loss_mask] = per_target
        return self.rows(flat)
