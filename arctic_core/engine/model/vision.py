"""Turns keyed rows into a vision-language model's inputs. The model's own code puts the images in."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arctic_core.api.images import Image, image_spans
from arctic_core.api.samples import Ints
from arctic_core.engine.devices import to_device
from arctic_core.engine.loading.text_part import other_towers
from arctic_core.engine.model.image_encoder import ImageEncoder
from arctic_core.errors import InputError


class Vision:
    """`image_probe.py` sets the last attributes."""

    def __init__(self, module: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._module, self._host, self._device = module, module.base_model, device
        self.placeholder = int(module.config.image_token_id)
        is_trained = any(each.requires_grad for tower in other_towers(module) for each in tower.parameters())
        self.encoder = ImageEncoder(self._host, device, dtype, is_trained=is_trained)
        self._has_own_positions = hasattr(self._host, "get_rope_index")
        self._images: WeakValueDictionary[int, Image] = WeakValueDictionary()
        self._layouts: WeakKeyDictionary[Image, Ints] = WeakKeyDictionary()

        self.tensor_ranks: dict[str, int] = {}
        """The number of dimensions of each tensor that the model's processor gives for an image."""
        self.token_types: list[str] = []
        """The model's arguments that mark an image's tokens."""
        self.is_bidirectional = False
        """Whether the tokens of an image all see each other."""

    def hold(self, images: Iterable[Image]) -> list[Image]:
        """Rows may have these images' keys for as long as the caller keeps the result."""
        held = []
        for image in images:
            ranks = {name: values.ndim for name, values in image.tensors.items()}
            if ranks != self.tensor_ranks:
                raise InputError(
                    f"An image has tensors with the dimensions {ranks}, and the model takes "
                    f"{self.tensor_ranks}. Use the model's own processor."
                )
            held.append(self._images.setdefault(image.key, image))
        return held

    def positions(self, row: Ints) -> Ints:
        """[axes, tokens]. With M-RoPE an image has three axes, and takes fewer positions than tokens."""
        spans = list(image_spans(row, self._images)) if self._has_own_positions else []
        num_axes = len(self._layout(spans[0][1])) if spans else 1
        positions = np.tile(np.arange(len(row)), (num_axes, 1))
        for span, image in spans:
            layout = positions[:, span.start, None] + self._layout(image)
            positions[:, span] = layout[:, :-1]
            positions[:, span.stop :] += layout[:, -1:] - positions[:, span.stop : span.stop + 1]
        return positions

    def position_shift(self, prompt: Ints) -> int:
        """What to add to the index of a token after this prompt to get its position."""
        return int(self.positions(prompt)[0, -1]) - (len(prompt) - 1)

    def _layout(self, image: Image) -> Ints:
        """The positions of its tokens and of the next, if it starts at 0."""
        if image not in self._layouts:
            token_ids = torch.tensor([[0, *image.token_ids, 0]])
            given = dict.fromkeys(self.token_types, (token_ids == self.placeholder).long())
            names = inspect.signature(self._host.get_rope_index).parameters
            given |= {name: torch.tensor(image.tensors[name]) for name in image.tensors if name in names}
            try:
                positions = self._host.get_rope_index(token_ids, **given)[0]
            except (RuntimeError, StopIteration) as error:
                raise InputError(
                    f"An image's {len(image.token_ids)} tokens do not fit its pixels. Use the model's own "
                    "processor."
                ) from error
            self._layouts[image] = positions[:, 0, 1:].numpy() - 1
        return self._layouts[image]

    def stacked_positions(self, rows: Sequence[Ints]) -> list[Ints]:
        """Of each row, all with as many axes."""
        own = list(map(self.positions, rows))
        return [np.broadcast_to(each, (max(map(len, own)), each.shape[1])) for each in own]

    def token_ids(self, row: Ints) -> tuple[Ints, NDArray[np.bool_], list[Image]]:
        """A keyed row's tokens, those among them that an image's features replace, and its images."""
        token_ids, images = row.copy(), []
        for span, image in image_spans(row, self._images):
            token_ids[span] = image.token_ids
            images.append(image)
        return token_ids, (row < 0) & (token_ids == self.placeholder), images

    @contextmanager
    def inputs(self, rows: Ints, positions: Ints, *, with_token_types: bool) -> Iterator[dict[str, Tensor]]:
        """For [rows, tokens] with whole images, and [axes, rows, tokens]. The model must run inside."""
        token_ids, is_filled, images = self.token_ids(rows.ravel())
        # The model would look for an image behind a placeholder token that the policy drew.
        drawn = np.flatnonzero((token_ids == self.placeholder) & ~is_filled)
        token_ids[drawn] = getattr(self._module.config.get_text_config(), "pad_token_id", None) or 0
        arrays = {"input_ids": token_ids.reshape(rows.shape)}
        arrays["position_ids"] = positions if len(positions) > 1 else positions[0]
        if with_token_types:
            arrays |= dict.fromkeys(self.token_types, is_filled.reshape(rows.shape).astype(np.int64))
        inputs = {name: to_device(values, self._device) for name, values in arrays.items()}
        # That there are pixels is all that the model needs to know of them.
        inputs["pixel_values"] = torch.empty(0, device=self._device)
        output = self.encoder.output(images)

        def as_drawn(_: Any, arguments: tuple[Tensor]) -> Tensor:
            seen = arguments[0].flatten().clone()
            seen[to_device(drawn, self._device)] = seen[int(is_filled.argmax())].clone()
            return seen.view_as(arguments[0])

        with ExitStack() as undo:
            if drawn.size:
                undo.enter_context(self._module.get_input_embeddings().register_forward_pre_hook(as_drawn))
            self._host.get_image_features = lambda *_, **__: output
            undo.callback(delattr, self._host, "get_image_features")
            yield inputs
