"""The one sample type. Entry `i` of every array is about token `i`; nothing is padded or shifted."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arctic_core.api.images import Image, check_placeholders, checked_images, keyed
from arctic_core.api.jobs import Capabilities
from arctic_core.api.outputs import HEADS
from arctic_core.errors import InputError

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
Columns = dict[str, NDArray[Any]]

TOKEN_FIELDS = ("advantages", "old_logprobs", "ref_logprobs", "importance_weights", "weights")
LOGPROB_FIELDS = ("old_logprobs", "ref_logprobs")
# A loss gets columns, fields and outputs in one mapping.
TAKEN_NAMES = {"token_ids", "loss_mask", *TOKEN_FIELDS}.union(*(head.outputs for head in HEADS.values()))


class SampleArray(np.ndarray[Any, Any]):
    """A numpy array that torch also takes as an operand, so a loss function can mix it with tensors."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        import torch

        def convert(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(convert, value))
            return torch.from_numpy(np.array(value)) if isinstance(value, cls) else value

        return function(*convert(args), **{key: convert(value) for key, value in (kwargs or {}).items()})

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else array.view(SampleArray)


def _as_vector(name: str, values: Any, max_ndim: int = 1) -> NDArray[Any]:
    if isinstance(values, str | bytes):
        raise InputError(f"{name} is text ({values[:40]!r}). Tokenize it and pass the numbers.")
    if hasattr(values, "detach"):  # a torch tensor, on any device; numpy has no bfloat16
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
        values = values.numpy()
    try:
        vector = np.asarray(values)
    except ValueError:
        vector = np.asarray(None)
    if not 1 <= vector.ndim <= max_ndim or vector.dtype.kind not in "biuf":
        raise InputError(f"{name} must be a flat sequence of numbers, got {values!r:.80}.")
    return vector


def _frozen_copy(vector: NDArray[Any], dtype: type) -> NDArray[Any]:
    # Ops run after the call returns, so the caller's array must be free to change.
    with np.errstate(over="ignore"):
        copy: NDArray[Any] = vector.astype(dtype)
    copy.flags.writeable = False
    return copy


def as_token_ids(name: str, values: ArrayLike) -> Ints:
    vector = _as_vector(name, values)
    if vector.size and vector.dtype.kind not in "iu":
        raise InputError(f"{name} must hold integer token ids, got {vector.dtype} such as {vector[0]}.")
    return _frozen_copy(vector, np.int64)


def check_tokens(name: str, token_ids: Ints, capabilities: Capabilities) -> None:
    if len(token_ids) > capabilities.max_seq_len:
        raise InputError(
            f"{name} has {len(token_ids)} tokens, over max_seq_len={capabilities.max_seq_len}. "
            "Shorten it or raise max_seq_len."
        )
    outside = np.flatnonzero((token_ids < 0) | (token_ids >= capabilities.vocab_size))
    if outside.size:
        raise InputError(
            f"{name} has token id {token_ids[outside[0]]} at position {outside[0]}, outside the model's "
            f"vocabulary (0 to {capabilities.vocab_size - 1}). Use the model's own tokenizer."
        )


@dataclass(frozen=True, init=False, eq=False)
class Prompt:
    """Token ids, and the images whose tokens are among them, in their order."""

    token_ids: Ints
    images: tuple[Image, ...]
    keyed_ids: Ints
    """The row as rows are compared: each image's tokens are replaced by its key."""

    def __init__(self, token_ids: ArrayLike, images: Iterable[Image] | None = None) -> None:
        tokens, own = as_token_ids("token_ids", token_ids), checked_images(images)
        vars(self).update(token_ids=tokens, images=own, keyed_ids=keyed(tokens, own))

    def __len__(self) -> int:
        return len(self.token_ids)


def as_prompt(name: str, given: Prompt | ArrayLike) -> Prompt:
    return given if isinstance(given, Prompt) else Prompt(as_token_ids(name, given))


def check_row(name: str, row: "Prompt | Sample", capabilities: Capabilities) -> None:
    check_tokens(name, row.token_ids, capabilities)
    placeholder = capabilities.image_token_id
    if row.images and placeholder is None:
        raise InputError(f"{name} has images, and this model was loaded for text. Set images=True for it.")
    if any(image.placeholder != placeholder for image in row.images):
        raise InputError(f"{name} has an image for another model. Use this model's own Processor.")
    if len(row.images) > (most := capabilities.max_images_per_row or len(row.images)):
        raise InputError(f"{name} has {len(row.images)} images, and this backend takes {most} in a row.")
    if placeholder is not None:
        check_placeholders(name, row.keyed_ids, placeholder)


@dataclass(frozen=True, init=False, eq=False)
class Sample:
    """One sequence, with equally long per-token arrays.

    `loss_mask` marks the tokens to score and train on, by default all but the first. What the other
    arrays hold where it is 0 is never read. `weights` multiplies a token's whole loss;
    `importance_weights` multiplies only the policy term of the PPO loss. `columns` holds any further arrays
    that a loss reads, each with a number or a row of numbers per token. Integers among them stay integers.
    `images` are as in a `Prompt`. Their tokens have no log-probs, and are never marked.
    """

    token_ids: Ints
    loss_mask: NDArray[np.bool_]
    advantages: Floats | None
    old_logprobs: Floats | None
    ref_logprobs: Floats | None
    importance_weights: Floats | None
    weights: Floats | None
    columns: Columns
    images: tuple[Image, ...]

    def __init__(
        self,
        token_ids: ArrayLike,
        loss_mask: ArrayLike | None = None,
        advantages: ArrayLike | None = None,
        old_logprobs: ArrayLike | None = None,
        ref_logprobs: ArrayLike | None = None,
        importance_weights: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        columns: Mapping[str, ArrayLike] | Any = None,
        images: Iterable[Image] | None = None,
    ) -> None:
        object.__setattr__(self, "token_ids", as_token_ids("token_ids", token_ids).view(SampleArray))
        object.__setattr__(self, "images", checked_images(images))
        object.__setattr__(self, "loss_mask", self._checked_mask(loss_mask).view(SampleArray))
        given = (advantages, old_logprobs, ref_logprobs, importance_weights, weights)
        for name, values in zip(TOKEN_FIELDS, given, strict=True):
            object.__setattr__(self, name, None if values is None else self._checked_field(name, values))
        if not isinstance(columns, Mapping | None):
            raise InputError(f"columns must map names to arrays, got {columns!r:.80}.")
        own = {name: self._checked_column(name, values) for name, values in (columns or {}).items()}
        object.__setattr__(self, "columns", own)

    @cached_property
    def keyed_ids(self) -> Ints:
        """As in a `Prompt`."""
        return keyed(self.token_ids, self.images)

    def column(self, name: str) -> NDArray[Any] | None:
        """A field or a further column, by name."""
        return getattr(self, name) if name in TOKEN_FIELDS else self.columns.get(name)

    def __len__(self) -> int:
        return len(self.token_ids)

    def _aligned(self, name: str, values: ArrayLike, max_ndim: int = 1) -> NDArray[Any]:
        vector = _as_vector(name, values, max_ndim)
        if len(vector) != len(self):
            raise InputError(
                f"{name} has {len(vector)} entries but token_ids has {len(self)}. "
                "Give one entry per token, prompt included."
            )
        return vector

    def _checked_mask(self, values: ArrayLike | None) -> NDArray[np.bool_]:
        in_image = self.keyed_ids < 0 if self.images else np.False_
        mask = (
            (np.arange(len(self)) > 0) & ~in_image if values is None else self._aligned("loss_mask", values)
        )
        odd = np.flatnonzero((mask != 0) & (mask != 1))
        if odd.size:
            raise InputError(
                f"loss_mask[{odd[0]}] is {mask[odd[0]]}; it must be 0 or 1. Use weights= to scale a token."
            )
        if mask[:1].any():
            raise InputError(
                "loss_mask[0] is 1, but nothing precedes the first token, so it has no log-prob. Set it to 0."
            )
        if self.images and (marked := np.flatnonzero(in_image & (mask != 0))).size:
            raise InputError(
                f"loss_mask[{marked[0]}] is 1 within an image, which has no log-probs. Set it to 0."
            )
        return _frozen_copy(mask, np.bool_)

    def _checked_column(self, name: str, values: ArrayLike) -> NDArray[Any]:
        if not isinstance(name, str) or name in TAKEN_NAMES:
            raise InputError(f"A column cannot be named {name!r}. Use text other than {sorted(TAKEN_NAMES)}.")
        array = self._aligned(name, values, max_ndim=2)
        return self._finite(name, _frozen_copy(array, np.int64 if array.dtype.kind in "iu" else np.float32))

    def _checked_field(self, name: str, values: ArrayLike) -> Floats:
        return self._finite(name, _frozen_copy(self._aligned(name, values), np.float32))

    def _finite(self, name: str, field: NDArray[Any]) -> NDArray[Any]:
        broken = np.flatnonzero(self.loss_mask & ~np.isfinite(field).all(tuple(range(1, field.ndim))))
        if broken.size:
            raise InputError(
                f"{name}[{broken[0]}] is {field[broken[0]]} on an unmasked token. "
                "Give a finite value or set loss_mask to 0 there."
            )
        return field.view(SampleArray)


def refuse_padded_logprobs(index: int, sample: Sample, names: Iterable[str], trained: NDArray[Any]) -> None:
    """`trained` marks the tokens that the loss depends on.

    Padding is 0.0, and the client reports the log-prob of a certain token as -0.0. Another sampler may
    give 0.0 here and there, but hardly for a row's second token, or for all of a row.
    """
    for name in names:
        if name not in LOGPROB_FIELDS or (values := getattr(sample, name)) is None:
            continue
        bits = np.asarray(values).view(np.uint32)
        if len(bits) > 1 and trained[1] and not bits[1]:
            raise InputError(
                f"samples[{index}] trains on token 1, whose {name} is 0: that is a prompt's padding, not a "
                "log-prob. Give a loss_mask that is 0 on the prompt."
            )
        if not bits[trained].any() and np.count_nonzero(trained) > 1:
            raise InputError(
                f"samples[{index}] has {name} of 0 on every token that it trains on: that is padding, not "
                "log-probs. Take them from generate or fwd_no_grad, or set loss_mask to 0 there."
            )


def checked_samples(samples: Iterable[Sample], capabilities: Capabilities) -> list[Sample]:
    if not isinstance(samples, Iterable):
        raise InputError(f"Expected a list of Sample, got one {type(samples).__name__}. Wrap it in a list.")
    rows = list(samples)
    for index, sample in enumerate(rows):
        if not isinstance(sample, Sample):
            raise InputError(f"samples[{index}] is a {type(sample).__name__}. Build a Sample from it.")
        check_row(f"samples[{index}]", sample, capabilities)
    return rows


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def checked_temperature(temperature: float) -> float:
    if not (_is_finite(temperature) and temperature > 0):
        raise InputError(f"temperature={temperature!r} must be above 0. To score greedy samples, use 1.0.")
    return float(temperature)


def checked_learning_rate(rate: float | None) -> float | None:
    if rate is not None and not (_is_finite(rate) and rate >= 0):
        raise InputError(f"learning_rate={rate!r} must be a finite number, 0 or more.")
    return None if rate is None else float(rate)
