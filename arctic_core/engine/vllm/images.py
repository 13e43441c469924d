"""Processed images as vLLM's engine takes them, so that it sees the very pixels that the trainer does."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.images import GRID, Image, image_spans, unkeyed
from arctic_core.api.samples import Ints
from arctic_core.engine.image_probe import probe_pictures
from arctic_core.errors import InputError, UnsupportedError


def _tensors(image: Image) -> dict[str, Tensor]:
    """vLLM lists an image's patches or tiles along the first axis, and counts them by a grid or a number."""
    tensors = {name: torch.tensor(values) for name, values in image.tensors.items()}
    if tensors["pixel_values"].ndim == 5:
        tensors = {name: each[0] for name, each in tensors.items()}
    return (
        tensors
        if GRID in tensors
        else tensors | {"num_patches": torch.tensor([len(tensors["pixel_values"])])}
    )


def _form(image: Image) -> tuple[Mapping[str, Any], Fraction]:
    """The shapes of one patch or tile, and the tokens that it takes."""
    first = 2 if image.tensors["pixel_values"].ndim == 5 else 1
    shapes = {name: values.shape[first:] for name, values in image.tensors.items()}
    num_tokens = int((image.token_ids == image.placeholder).sum())
    return shapes, Fraction(num_tokens, image.tensors["pixel_values"].shape[first - 1])


class ImageCheck:
    """An image that does not fit the model would end vLLM's engine, and not only its own request."""

    def __init__(self, config: ArcticRLClientConfig) -> None:
        processor, pictures = probe_pictures(config)
        self._form, other = (_form(processor.image(each)) for each in pictures)
        if self._form != other:
            raise UnsupportedError(
                f"We cannot give vLLM the images of {config.model_name!r}, which come in neither patches nor "
                'tiles of one size. Use sampler="arctic".'
            )

    def __call__(self, image: Image) -> None:
        if _form(image) != self._form:
            raise InputError(
                "An image's tensors or tokens do not fit the model. Use the model's own processor."
            )


def refuse_bidirectional_images(model_config: Any) -> None:
    if model_config.is_mm_prefix_lm:
        raise UnsupportedError(
            "The tokens of this model's images all see each other, which we have not checked on vLLM. Use "
            'sampler="arctic".'
        )


class ImageInputs:
    def __init__(self, model_config: Any) -> None:
        from vllm.multimodal import MULTIMODAL_REGISTRY

        self._processor = MULTIMODAL_REGISTRY.create_processor(model_config)
        self._dtype = model_config.dtype

    def item(self, image: Image) -> Any:
        from vllm.multimodal.inputs import MultiModalKwargsItems

        tensors = _tensors(image)
        tensors["pixel_values"] = tensors["pixel_values"].to(self._dtype)
        # vLLM has no public way to learn how a model's tensors are batched.
        fields = self._processor._get_mm_fields_config(tensors, {})
        return MultiModalKwargsItems.from_hf_inputs(tensors, fields)["image"][0]


def image_prompt(row: Ints, images: Sequence[Image], items: Mapping[int, Any]) -> Any:
    """An image's key is its hash in vLLM's caches of features and of prefixes."""
    from vllm.inputs import mm_input
    from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

    places = []
    for span, image in image_spans(row, {each.key: each for each in images}):
        is_filled = torch.tensor(image.token_ids == image.placeholder)
        places.append(PlaceholderRange(span.start, len(is_filled), None if is_filled.all() else is_filled))
    return mm_input(
        unkeyed(row, images).tolist(),
        MultiModalKwargsItems({"image": [items[image.key] for image in images]}),
        {"image": [str(image.key) for image in images]},
        {"image": places},
    )
