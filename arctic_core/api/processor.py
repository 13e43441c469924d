"""The model's own processor, which turns pictures and chats into tokens and images on the caller's side."""

import hashlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from arctic_core.api.images import GRID, Image
from arctic_core.api.pictures import read_picture, require_vision_extra
from arctic_core.api.samples import Prompt, as_token_ids
from arctic_core.api.sized_cache import SizedCache
from arctic_core.errors import InputError, ModelError, UnsupportedError

# Each reply of a group, and each turn, brings the same pictures again.
CACHE_BYTES = 1 << 28
# What a processor gives for each token. The engine derives these from the row.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
NOT_OF_AN_IMAGE = ("input_ids", "attention_mask", "images_seqlens", *TOKEN_TYPES)
IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes")

Message = Mapping[str, Any]


def refuse_other_media(names: Iterable[str]) -> None:
    """`names` are the types of a message's parts, or the names of a model's inputs."""
    for name in names:
        for medium, words in (("Video", ("video",)), ("Audio", ("audio", "input_features"))):
            if any(word in name for word in words):
                raise UnsupportedError(f"{medium} is not supported, and the input has {name!r}. Use images.")


class Processor:
    """`options` go to each call of transformers' processor, as in `{"max_pixels": 200704}`."""

    def __init__(
        self, model_name: str, options: Mapping[str, Any] | None = None, *, trust_remote_code: bool = False
    ) -> None:
        require_vision_extra()
        from transformers import AutoConfig, AutoProcessor

        self.options = dict(options or {})
        try:
            self.own: Any = AutoProcessor.from_pretrained(model_name, trust_remote_code=trust_remote_code)
            config = AutoConfig.from_pretrained(model_name, trust_remote_code=trust_remote_code)
        except Exception as error:
            raise ModelError(f"Cannot load the processor of model_name={model_name!r}: {error}") from error
        if not hasattr(self.own, "image_processor") or getattr(config, "image_token_id", None) is None:
            raise ModelError(f"model_name={model_name!r} takes no images. Use a vision-language model.")
        if not self.own.chat_template:
            raise ModelError(
                f"model_name={model_name!r} has no chat template, which says where an image goes. Add a "
                "chat_template.jinja to its folder."
            )
        self.placeholder = int(config.image_token_id)
        self._images: SizedCache[bytes, Image] = SizedCache(CACHE_BYTES)
        self._lock = threading.RLock()  # a fast tokenizer is not safe to call from two threads

    def image(self, source: Any) -> Image:
        """From whatever `read_picture` takes."""
        picture = read_picture(source)
        digest = hashlib.sha256(repr((picture.size, self.options)).encode() + picture.tobytes()).digest()
        with self._lock:
            if (image := self._images.get(digest)) is None:
                inputs = self.model_inputs([{"role": "user", "content": [{"type": "image"}]}], [picture])
                token_ids = inputs["input_ids"][0].numpy()
                if not (places := np.flatnonzero(token_ids == self.placeholder)).size:
                    raise ModelError("The model's chat template leaves images out. Use one that has them.")
                image = Image(token_ids[places[0] : places[-1] + 1], _of_images(inputs))
                self._images.put(digest, image, image.nbytes)
        return image

    def chat(self, messages: Sequence[Message], **template_options: Any) -> Prompt:
        """The prompt for the next reply, unless `add_generation_prompt=False`."""
        pictures: list[Any] = []
        plain = [{**message, "content": _parts(message.get("content"), pictures)} for message in messages]
        inputs = self.model_inputs(plain, pictures, **{"add_generation_prompt": True} | template_options)
        return Prompt(inputs["input_ids"][0], [self.image(picture) for picture in pictures])

    def model_inputs(self, messages: Sequence[Message], pictures: list[Any], **template_options: Any) -> Any:
        """What transformers would give the model for one chat."""
        with self._lock:
            text = self.own.apply_chat_template(messages, tokenize=False, **template_options)
            has_start = text.startswith(self.own.tokenizer.bos_token or ())
            options = {"add_special_tokens": not has_start, "return_tensors": "pt"} | self.options
            try:
                return self.own(text=[text], images=[pictures] if pictures else None, **options)
            except (ValueError, IndexError, StopIteration) as error:
                raise InputError(f"The model's processor refuses this input: {error!r:.300}") from error

    def split(self, token_ids: ArrayLike, inputs: Mapping[str, Any]) -> list[Image]:
        """The images of one row that is already processed, from its `pixel_values` and so on."""
        tensors = _of_images(inputs)
        if not len(tensors.get("pixel_values", ())):
            return []
        parts = _by_image(tensors)
        edges = np.diff(as_token_ids("token_ids", token_ids) == self.placeholder, prepend=0, append=0)
        lengths = np.flatnonzero(edges < 0) - np.flatnonzero(edges > 0)
        if len(lengths) < len(parts):
            raise InputError(f"The row has {len(parts)} images, and tokens for {len(lengths)}.")
        # The shorter runs are placeholder tokens that the policy drew.
        lengths = lengths[np.sort(np.argsort(-lengths, kind="stable")[: len(parts)])]
        return [Image([self.placeholder] * count, part) for count, part in zip(lengths, parts, strict=True)]


def _of_images(inputs: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: each for name, each in inputs.items() if each is not None and name not in NOT_OF_AN_IMAGE}
    refuse_other_media(given)
    return given


def _by_image(tensors: dict[str, Any]) -> list[dict[str, Any]]:
    """Processors list patches with a grid for each image, or tiles in a batch of one, or whole images."""
    pixels = tensors["pixel_values"]
    if GRID in tensors:
        grids = np.array(tensors[GRID].tolist()).reshape(-1, 3)
        if (ends := grids.prod(1).cumsum())[-1] != len(pixels):
            raise InputError(f"The row's {GRID} does not fit its {len(pixels)} patches.")
        pairs = zip(grids, ends, strict=True)
        return [{"pixel_values": pixels[end - grid.prod() : end], GRID: grid[None]} for grid, end in pairs]
    if pixels.ndim == 5:
        return [{name: tensors[name][:, [at]] for name in tensors} for at in range(pixels.shape[1])]
    return [{name: tensors[name][at : at + 1] for name in tensors} for at in range(len(pixels))]


def _parts(content: Any, pictures: list[Any]) -> list[Any]:
    """A message's content as every chat template takes it. Its pictures are added to `pictures`."""
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content or ""}]
    parts = []
    for part in content:
        refuse_other_media([kind := str(part.get("type"))])
        if kind in ("image", "image_url"):
            source = next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)
            pictures.append(
                read_picture(source.get("url", source) if isinstance(source, Mapping) else source)
            )
            parts.append({"type": "image"})
        elif kind == "text":  # a table gives each part every key, and templates look for "image" among them
            parts.append({"type": "text", "text": part["text"]})
        else:
            raise InputError(f"A message has a part of type {kind!r}. Use 'text' or 'image'.")
    return parts
