"""What the adapters have in common for images. `Processor` does the work, on the framework's side."""

import json
import pickle
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from arctic_core import ArcticRLClientConfig, Image, Processor
from arctic_core.adapter_kit import read_text_config, refuse_other_media
from arctic_plugins.adapter import remote_backend

IMAGE_PARTS = {"image", "image_url"}
TEXT_ONLY_HEADS = {
    "value": "a critic beside images (use an advantage estimator without one, such as grpo)",
    "reward": "a reward model beside images (use a reward function)",
}
# transformers' lazy imports fail when two threads start them at once.
_loading = threading.Lock()


def is_vision_model(model_name: str) -> bool:
    try:
        return bool(read_text_config(model_name).get("vision_config"))
    except (OSError, ValueError):  # the backend reports a model that is missing
        return False


def processor_of(
    model_name: str, options: Mapping[str, Any] | None = None, *, trust_remote_code: bool = False
) -> Processor:
    """One for each process, since it keeps the latest images."""
    with _loading:
        return _processor(model_name, json.dumps(options or {}, sort_keys=True), bool(trust_remote_code))


@cache
def _processor(model_name: str, options: str, trust_remote_code: bool) -> Processor:
    return Processor(model_name, json.loads(options), trust_remote_code=trust_remote_code)


def has_images(messages: Any) -> bool:
    """Refuses video and audio."""
    contents = [
        each.get("content")
        for each in (messages if isinstance(messages, list) else ())
        if isinstance(each, Mapping)
    ]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    kinds = {str(part.get("type")) for part in parts if isinstance(part, Mapping)}
    refuse_other_media(kinds)
    return bool(kinds & IMAGE_PARTS)


def as_tensor(images: Iterable[Image]) -> Any:
    """A row's images in a form that both frameworks' batches carry, whichever inputs the model has."""
    import torch

    return torch.frombuffer(bytearray(pickle.dumps(list(images))), dtype=torch.uint8)


def from_tensors(rows: Iterable[Any]) -> list[list[Image]]:
    """Undoes `as_tensor` for each row, with one copy of each image. A row may be None."""
    found: dict[int, Image] = {}
    loaded: Iterable[list[Image]] = ([] if row is None else pickle.loads(row.numpy().data) for row in rows)
    return [[found.setdefault(image.key, image) for image in images] for images in loaded]


def check_models(config: ArcticRLClientConfig, *, config_only: bool) -> None:
    """Every model gets the policy's tokens and pixels, so each must take images as the policy does."""
    if not config.images:
        return
    heads = {model.head for model in config.models.values()}
    remote_backend.refuse([problem for head, problem in TEXT_ONLY_HEADS.items() if head in heads])
    if config_only:
        return
    processors = {
        name: processor_of(name, trust_remote_code=config.trust_remote_code)
        for name in (config.model_name, *(config.for_model(each).model_name for each in config.models))
    }
    keys = {name: each.image(_test_picture()).key for name, each in processors.items()}
    remote_backend.refuse(
        [
            f"images for {name}, whose processor differs from the policy's (use a model of the same family)"
            for name, key in keys.items()
            if key != keys[config.model_name]
        ]
    )


def _test_picture() -> Any:
    from PIL.Image import linear_gradient

    return linear_gradient("L")
