"""Images on Cortex Training, as far as Snowflake's vision recipe goes: a trainer, and one image to a row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arctic_core.api.batch import Batch
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.images import GRID, Image, images_in
from arctic_core.api.samples import Sample
from arctic_core.errors import UnsupportedError
from arctic_core.wire.frames import BFloat16

# The one family whose vision tower the service builds.
MODEL_TYPE = "qwen3_5_moe"
PROBE_TOKENS_A_SIDE = 2


def refuse_settings(config: ArcticRLClientConfig) -> None:
    faults = {
        "its samplers take none, so sampling_gpus and log_prob_gpus must be 0": bool(
            config.sampling_gpus or config.log_prob_gpus
        ),
        "it trains an adapter on the language model alone, so set lora and freeze_vision_tower": not (
            config.lora and config.freeze_vision_tower
        ),
        "cortex.training_config.sp_size must be 1": (config.cortex.training_config.get("sp_size") or 1) != 1,
    }
    if config.images and (found := [fault for fault, holds in faults.items() if holds]):
        raise UnsupportedError(
            f"Cortex Training cannot take images in this job: {'; '.join(found)}. Or use the onprem backend."
        )


def refuse_model(config: ArcticRLClientConfig, architecture: Mapping[str, Any]) -> None:
    is_known = str(architecture.get("model_type")).startswith(MODEL_TYPE) and "vision_config" in architecture
    if config.images and not is_known:
        raise UnsupportedError(
            f"Cortex Training takes images only for models of the type {MODEL_TYPE}, and this machine cannot "
            f"tell that {config.model_name!r} is one. Use such a model, or the onprem backend."
        )


def _as_bfloat16(values: NDArray[np.float32]) -> BFloat16:
    bits = values.view(np.uint32)
    return BFloat16(
        ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    )  # to the nearest, or to even


def multi_modal_inputs(batch: Batch, num_rows: int) -> list[dict[str, Any] | None]:
    """An entry for each row. The service's tower runs in bfloat16, so more bits would change nothing."""
    entries = {
        image.key: {**image.tensors, "pixel_values": _as_bfloat16(image.tensors["pixel_values"])}
        for image in batch.images
    }
    own = [images_in(row, batch.images) for row in batch.rows(batch.token_ids)]
    return [entries[images[0].key] if images else None for images in own] + [None] * (num_rows - len(own))


def probe_samples(architecture: Mapping[str, Any], text: NDArray[np.int64]) -> list[Sample]:
    """The same text after a black image and after a white one."""
    tower = architecture["vision_config"]
    side = PROBE_TOKENS_A_SIDE * tower["spatial_merge_size"]
    shape = (side**2, tower.get("in_channels", 3) * tower["temporal_patch_size"] * tower["patch_size"] ** 2)
    tokens = [architecture["image_token_id"]] * PROBE_TOKENS_A_SIDE**2
    head = [architecture["vision_start_token_id"], *tokens, architecture["vision_end_token_id"]]
    images = [
        Image(tokens, {"pixel_values": np.full(shape, x), GRID: [[1, side, side]]}) for x in (-1.0, 1.0)
    ]
    mask = [0] * len(head) + [1] * len(text)
    return [Sample([*head, *text], mask, images=[image]) for image in images]
