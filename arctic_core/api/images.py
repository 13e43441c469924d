"""Images as a model takes them, and their place in a row.

In a *keyed* row, each of an image's tokens is replaced by the image's key, a negative number. Rows are
compared in that form, so two that have the same tokens and different images share nothing from there on.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arctic_core.errors import InputError

# A policy may draw the placeholder token like any other. This many in a row are an image that is missing.
SHORTEST_IMAGE = 4
MAX_IMAGE_BYTES = 1 << 29
GRID = "image_grid_thw"


def _frozen_tensor(name: str, values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # a torch tensor; numpy has no bfloat16
        values = (values.float() if values.is_floating_point() else values).detach().cpu().numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise InputError(f"An image's {name} must be an array of numbers, got {values!r:.80}.")
    kind = "b" if name.endswith("_mask") else array.dtype.kind  # as integers, a mask is most of an image
    copy: NDArray[Any] = np.array(array, {"f": np.float32, "b": np.bool_}.get(kind, np.int64), order="C")
    if copy.dtype == np.float32 and not np.isfinite(copy).all():
        raise InputError(f"An image's {name} has NaN or infinite values.")
    copy.flags.writeable = False
    return copy


@dataclass(frozen=True, init=False, eq=False)
class Image:
    """One image after the model's processor. `Processor` makes these."""

    token_ids: NDArray[np.int64] = field(repr=False)
    """What stands for it in a row, from its first placeholder token to its last."""
    tensors: Mapping[str, NDArray[Any]] = field(repr=False)
    """The model's inputs for this image alone, such as `pixel_values`."""
    key: int

    def __init__(self, token_ids: ArrayLike, tensors: Mapping[str, Any]) -> None:
        tokens = _frozen_tensor("token_ids", token_ids)
        if tokens.ndim != 1 or tokens.dtype != np.int64 or tokens[0] != tokens[-1] or tokens.min() < 0:
            raise InputError("An image's token_ids must begin and end with the model's placeholder token.")
        own = {name: _frozen_tensor(name, tensors[name]) for name in sorted(tensors)}
        if "pixel_values" not in own:
            raise InputError(f"An image needs pixel_values, and this one has {list(own)}.")
        if (size := sum(each.nbytes for each in own.values())) > MAX_IMAGE_BYTES:
            raise InputError(
                f"An image takes {size >> 20} MiB once processed, over the limit of {MAX_IMAGE_BYTES >> 20}. "
                "Make it smaller."
            )
        # A model allocates by the grid before it looks at the pixels.
        if GRID in own and (own[GRID].min() < 1 or own[GRID].prod(dtype=float) != len(own["pixel_values"])):
            raise InputError(f"An image's {GRID} does not fit its {len(own['pixel_values'])} patches.")
        digest = hashlib.sha256()
        for name, values in (("token_ids", tokens), *own.items()):
            digest.update(repr((name, values.shape, values.dtype.str)).encode())
            digest.update(values.data)
        key = -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)
        vars(self).update(token_ids=tokens, tensors=own, key=key)

    @property
    def placeholder(self) -> int:
        return int(self.token_ids[0])

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.tensors.values())


def checked_images(images: Iterable[Image] | None) -> tuple[Image, ...]:
    own = tuple(images) if isinstance(images, Iterable) else () if images is None else None
    if own is None or not all(isinstance(each, Image) for each in own):
        raise InputError(f"images must be a list of what Processor.image gives, got {images!r:.80}.")
    return own


def distinct(images: Iterable[Image]) -> tuple[Image, ...]:
    return tuple({image.key: image for image in images}.values())


def keyed(token_ids: NDArray[np.int64], images: Sequence[Image]) -> NDArray[np.int64]:
    """The row with each image, in order, at the next place that has its tokens."""
    if not images:
        return token_ids
    row, end = np.array(token_ids), 0
    for index, image in enumerate(images):
        length = len(image.token_ids)
        starts = (end + np.flatnonzero(row[end:] == image.placeholder)).tolist()
        start = next((at for at in starts if np.array_equal(row[at : at + length], image.token_ids)), None)
        if start is None:
            raise InputError(
                f"The row has no place for images[{index}], which takes {length} tokens. Give the images in "
                "the row's order, tokenize with the same processor and options, and do not cut an image off."
            )
        row[start : (end := start + length)] = image.key
    row.flags.writeable = False
    return row


def check_placeholders(name: str, row: NDArray[np.int64], placeholder: int) -> None:
    """Refuses a keyed row in which an image is missing, or has more tokens than it should."""
    if not (loose := np.flatnonzero(row == placeholder)).size:
        return
    in_image = np.pad(row < 0, 1)
    unfilled = in_image[loose] | in_image[loose + 2]
    firsts, lasts = loose[: 1 - SHORTEST_IMAGE], loose[SHORTEST_IMAGE - 1 :]
    unfilled[: len(firsts)] |= lasts - firsts == SHORTEST_IMAGE - 1
    if unfilled.any():
        raise InputError(
            f"{name} has image tokens at position {loose[unfilled][0]} that no image fills. Give each of its "
            "images, from the same processor and options as its tokens."
        )


def image_spans(row: NDArray[np.int64], images: Mapping[int, Image]) -> Iterator[tuple[slice, Image]]:
    """Where each image of a keyed row is."""
    inside, count = np.flatnonzero(row < 0), 0
    while count < len(inside):
        start = int(inside[count])
        image = images[int(row[start])]
        count += len(image.token_ids)
        yield slice(start, start + len(image.token_ids)), image


def images_in(row: NDArray[np.int64], images: Iterable[Image]) -> tuple[Image, ...]:
    """A keyed row's images in its order, out of these."""
    return tuple(image for _, image in image_spans(row, {image.key: image for image in images}))


def unkeyed(row: NDArray[np.int64], images: Iterable[Image]) -> NDArray[np.int64]:
    """The token ids of a keyed row."""
    if not (by_key := {image.key: image for image in images}):
        return row
    token_ids = row.copy()
    for span, image in image_spans(row, by_key):
        token_ids[span] = image.token_ids
    return token_ids
