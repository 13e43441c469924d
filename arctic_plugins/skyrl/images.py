"""SkyRL's vision-language generator on the backend: what it would ask of vLLM's servers is done here."""

import asyncio
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import torch
from skyrl.train.generators.skyrl_vlm_generator import SkyRLVLMGymGenerator

from arctic_core import ConfigError, Image, InputError, Processor
from arctic_plugins.adapter import data_files
from arctic_plugins.adapter.images import as_tensor, from_tensors, has_images, processor_of

SWITCH = "generator.vision_language_generator"
OPTIONS = "mm_processor_kwargs"
# Our entry of a rendered chat's `features`.
FEATURE = "arctic_images"
# Each trajectory runs in a task of its own, and its last rendering has all its images.
_last_rendered: ContextVar[tuple[Image, ...]] = ContextVar("last_rendered", default=())


def problems(cfg: Any) -> list[str]:
    if not cfg.generator.vision_language_generator:
        return []
    generator = cfg.generator
    conflicts = {
        "generator.batched (turn that off)": generator.batched,
        "generator.step_wise_trajectories (turn that off)": generator.step_wise_trajectories,
        "use_conversation_multi_turn=false (turn that on)": not generator.use_conversation_multi_turn,
        "language_model_only (turn that off)": generator.inference_engine.language_model_only,
        "trainer.teacher, to which SkyRL sends text only (use trainer.ref.model.path)": getattr(
            cfg.trainer, "teacher", None
        ),
    }
    return [f"images beside {name}" for name, is_set in conflicts.items() if is_set]


def check_data(cfg: Any) -> None:
    """The files that can be read here. What they do not show is refused when it arrives."""
    files = [
        *(cfg.data.train_data or ()),
        *((cfg.data.val_data or ()) if cfg.trainer.eval_interval > 0 else ()),
    ]
    for file in filter(data_files.can_be_read, files):
        if data_files.has_images(file, "prompt") and not cfg.generator.vision_language_generator:
            raise ConfigError(f"{file} has images, which the model would not see. Set {SWITCH}=true.")


def processor(cfg: Any) -> Processor:
    trust_remote_code = bool(cfg.remote_backend.get("trust_remote_code"))
    options = cfg.generator.inference_engine.engine_init_kwargs.get(OPTIONS)
    return processor_of(cfg.trainer.policy.model.path, options, trust_remote_code=trust_remote_code)


def refuse_unseen(conversations: Iterable[Any]) -> None:
    """SkyRL's text generator would put one token in an image's place, and carry on."""
    if any(map(has_images, conversations)):
        raise InputError(f"A message has an image, which the model would not see. Set {SWITCH}=true.")


class Renderer:
    """The part of SkyRL's inference client that renders chats."""

    def __init__(self, cfg: Any) -> None:
        self._processor = processor(cfg)
        self._options = cfg.generator.chat_template_kwargs

    async def render_chat_completion(self, request_payload: dict[str, Any]) -> dict[str, Any]:
        messages = request_payload["json"]["messages"]
        prompt = await asyncio.to_thread(self._processor.chat, messages, **self._options)
        _last_rendered.set(prompt.images)
        return {"token_ids": prompt.token_ids.tolist(), "features": {FEATURE: prompt.images}}


def of_features(features: Any) -> tuple[Image, ...]:
    if features and FEATURE not in features:
        raise InputError("mm_features must be the features that render_chat_completion has returned.")
    return tuple(features[FEATURE]) if features else ()


class ArcticVLMGenerator(SkyRLVLMGymGenerator):
    async def agent_loop(self, *arguments: Any, **keywords: Any) -> Any:
        """A row without images gets both fields too, or SkyRL could not batch it with the others."""
        output = await super().agent_loop(*arguments, **keywords)
        output.pixel_values, output.image_grid_thw = as_tensor(_last_rendered.get()), torch.empty(0, 3)
        return output


def of_batch(batch: Any) -> list[list[Image]]:
    rows = [] if batch.get("pixel_values") is None else batch["pixel_values"].tensors
    if any(row.dtype != torch.uint8 for row in rows):
        raise InputError(
            "The batch has pixel_values from a generator of your own. Derive it from SkyRLVLMGymGenerator, "
            "and leave them to that."
        )
    return from_tensors(rows)
