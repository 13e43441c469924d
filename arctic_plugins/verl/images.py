"""The pictures of verl's agent loops as the backend's images. Like the rollout server, it imports no verl."""

from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from arctic_core import Image, InputError, Processor
from arctic_core.adapter_kit import refuse_other_media
from arctic_plugins.adapter.images import as_tensor, from_tensors, has_images, processor_of

# Our entry of a row's `multi_modal_inputs`.
FIELD = "arctic_images"
SWITCH = "remote_backend.images"


def plain(options: Any) -> dict[str, Any]:
    """`mm_processor_kwargs`, which may hold parts of verl's config."""
    values: Any = OmegaConf.to_container(OmegaConf.create(dict(options or {})), resolve=True)
    return dict(values)


def processor(config: DictConfig, options: Any = None) -> Processor:
    """From where verl takes its own. `options` replace `data.mm_processor_kwargs`."""
    model, options = config.actor_rollout_ref.model, options or config.data.get("mm_processor_kwargs")
    path = model.tokenizer_path or model.path
    return processor_of(path, plain(options), trust_remote_code=model.trust_remote_code)


def processed(config: DictConfig, pictures: Any, options: Any = None) -> list[Image]:
    own = pictures if isinstance(pictures, list | tuple) else [pictures]
    return list(map(processor(config, options).image, own))


def refuse_unseen(prompt: Any, outputs: Sequence[Any]) -> None:
    """verl carries on without an image if it has no processor, or if the part's type is `image_url`."""
    if outputs and has_images(list(prompt)) and not any(output.multi_modal_data for output in outputs):
        raise InputError(
            "A prompt has an image that its agent loop has left out. Use a vision-language model, parts of "
            f"the type 'image', and +{SWITCH}=true."
        )


def row_inputs(config: DictConfig, output: Any) -> dict[str, Any]:
    """The `multi_modal_inputs` for an `AgentLoopOutput`."""
    media = {name: each for name, each in (output.multi_modal_data or {}).items() if each}
    refuse_other_media(media)
    if unknown := sorted(media.keys() - {"images"}):
        raise InputError(f"An agent loop's multi_modal_data has {unknown}. Give its pictures as 'images'.")
    return {FIELD: as_tensor(processed(config, media["images"], output.mm_processor_kwargs))} if media else {}


def of_rows(inputs: Sequence[Mapping[str, Any] | None]) -> list[list[Image]]:
    """From a batch's `multi_modal_inputs`."""
    if any(name.startswith(("pixel_values", "input_features")) for row in inputs for name in row or ()):
        raise InputError(
            "The batch has images, video or audio from an agent loop manager of your own. For images, derive "
            "it from arctic_plugins.verl.agent_loops.ArcticLoopManager."
        )
    return from_tensors((row or {}).get(FIELD) for row in inputs)
