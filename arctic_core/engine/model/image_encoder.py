"""The vision tower, run apart from the decoder so that each distinct image goes through it once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from arctic_core.api.images import Image
from arctic_core.api.sized_cache import SizedCache
from arctic_core.engine.devices import to_device
from arctic_core.errors import InputError

CACHE_BYTES = 1 << 28
EMBEDDINGS = "pooler_output"
OF_THE_TOWER = ("last_hidden_state", "hidden_states", "attentions")

Features = dict[str, Any]
"""The fields of a model's `get_image_features` that its decoder reads."""


class ImageEncoder:
    def __init__(self, host: Any, device: torch.device, dtype: torch.dtype, *, is_trained: bool) -> None:
        self.is_trained = is_trained
        self._encode, self._device, self._dtype = host.get_image_features, device, dtype
        self._width = host.get_input_embeddings().weight.shape[1]
        self._output_type: Any = None
        self._cache: SizedCache[int, Features] = SizedCache(CACHE_BYTES)
        self._uses_left: Counter[int] = Counter()
        self._awaiting_backward: dict[int, tuple[Features, Features]] = {}

    def forget(self) -> None:
        """For when the tower's weights change, or memory is wanted."""
        self._cache.clear()

    @contextmanager
    def across(self, passes: Iterable[Iterable[int]]) -> Iterator[None]:
        """For training passes that run one after another, given the keys of the images in each.

        An image that several have is encoded for the first, and the last takes all their gradients back.
        """
        self._uses_left = Counter(chain.from_iterable(map(set, passes)))
        try:
            yield
        finally:
            self._uses_left, self._awaiting_backward = Counter(), {}

    def output(self, images: Sequence[Image]) -> Any:
        """What the model's own `get_image_features` would give for all of these."""
        features = {key: self._features(image) for key, image in {each.key: each for each in images}.items()}
        parts = [features[image.key] for image in images]
        output = self._output_type()
        for name in parts[0]:
            setattr(output, name, _joined([part[name] for part in parts]))
        return output

    def _features(self, image: Image) -> Features:
        if self.is_trained and torch.is_grad_enabled():
            return self._with_gradient(image)
        if (features := self._cache.get(image.key)) is None:
            with torch.no_grad():
                features = self._run(image)
            self._cache.put(image.key, features, sum(each.nbytes for each in tree_leaves(features)))
        return features

    def _with_gradient(self, image: Image) -> Features:
        if not (is_last := self._uses_left[image.key] <= 1):
            self._uses_left[image.key] -= 1
        if image.key not in self._awaiting_backward:
            features = self._run(image)
            if is_last:
                return features
            leaves = tree_map_only(Tensor, lambda own: own.detach().requires_grad_(), features)
            self._awaiting_backward[image.key] = features, leaves
        if not is_last:
            return self._awaiting_backward[image.key][1]
        features, leaves = self._awaiting_backward.pop(image.key)
        for own, leaf in zip(tree_leaves(features), tree_leaves(leaves), strict=True):
            if own.requires_grad and leaf.grad is not None:
                own.register_hook(leaf.grad.add)
        return features

    def _run(self, image: Image) -> Features:
        inputs = {name: to_device(values, self._device) for name, values in image.tensors.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        output = self._encode(**inputs, return_dict=True)
        self._output_type = type(output)
        features = {name: each for name, each in output.items() if name not in OF_THE_TOWER}
        features[EMBEDDINGS] = output.pooler_output  # a model may set it after the output is built
        count = sum(each.numel() for each in tree_leaves(features[EMBEDDINGS])) // self._width
        if count != (expected := int((image.token_ids == image.placeholder).sum())):
            raise InputError(
                f"An image has {expected} placeholder tokens, and the model makes {count} of its pixels. Use "
                "the model's own processor."
            )
        return features


def _joined(parts: list[Any]) -> Any:
    """A tuple has an entry for each image, and a list one for each layer."""
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    if isinstance(parts[0], tuple):
        return tuple(chain.from_iterable(parts))
    return [_joined(list(layer)) for layer in zip(*parts, strict=True)]
