"""Reads verl's `critic` block: what becomes one of the client's models, and what must be refused."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_critic

from arctic_plugins.adapter import critic, remote_backend

ESTIMATOR = "algorithm.adv_estimator"
PLACEHOLDER_PATH = "~/models/deepseek-llm-7b-chat"
PRECISION = "critic.fsdp.mixed_precision.param_dtype"
# Keys that would change the result, each with the values that we can honour. A missing key is fine.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    # verl's V1 trainer would give each row the advantages of the row that was drawn in its place.
    "algorithm.use_pf_ppo": (False,),
    "critic.checkpoint.async_save": (False,),
    "critic.fsdp.forward_only": (False,),
    PRECISION: remote_backend.PRECISIONS,
    "critic.fsdp.qat.enable": (False,),
    "critic.model.hf_config_path": (),
    "critic.model.lora.rank": (0,),
    "critic.model.lora_adapter_path": (),
    "critic.model.lora_rank": (0,),
    "critic.model.mtp.enable": (False,),
}


def problems(config: DictConfig) -> list[str]:
    if not need_critic(config):
        is_gae = config.algorithm.adv_estimator == "gae"
        return [f"{ESTIMATOR}=gae with critic.enable=false (turn that on, with critic.model.path)"] * is_gae
    found = critic.backend_problems(config.remote_backend, ESTIMATOR)
    if config.critic.model.path == PLACEHOLDER_PATH and not os.path.isdir(
        os.path.expanduser(PLACEHOLDER_PATH)
    ):
        found.append("a critic without critic.model.path (name a model, such as the actor's)")
    if changed := sorted(set(config.critic.model.override_config) - {"attn_implementation"}):
        found.append(f"critic.model.override_config with {changed} (edit the model's config.json)")
    return found + remote_backend.unsupported(SUPPORTED, partial(OmegaConf.select, config))


def models(config: DictConfig, optimizer: Mapping[str, Any], gpus: int) -> dict[str, Any]:
    """The client's `models`."""
    is_fp32 = OmegaConf.select(config, PRECISION) in remote_backend.FP32
    return critic.as_model(
        model_name=config.critic.model.path,
        gpus=gpus,
        dtype="float32" if is_fp32 else None,
        head_bias=config.critic.strategy != "megatron",
        optimizer=optimizer,
    )
