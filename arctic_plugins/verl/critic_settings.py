"""Reads verl's `critic` block: what becomes one of the client's models, and what must be refused."""

import os
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import need_critic

from arctic_plugins.adapter import critic, remote_backend
from arctic_plugins.verl import gpus
from arctic_plugins.verl.engines import Engine

ESTIMATOR = "algorithm.adv_estimator"
PLACEHOLDER_PATH = "~/models/deepseek-llm-7b-chat"
# Beside those of its engine, the keys that would change the result, with the values that we can honour.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    # verl's V1 trainer would give each row the advantages of the row that was drawn in its place.
    "algorithm.use_pf_ppo": (False,),
    "critic.checkpoint.async_save": (False,),
    "critic.model.lora.rank": (0,),
    "critic.model.lora_adapter_path": (),
    "critic.model.lora_rank": (0,),
}


def engine(config: DictConfig) -> Engine:
    return Engine.of_role(config, "critic", "critic.model")


def problems(config: DictConfig) -> list[str]:
    if not need_critic(config):
        is_gae = config.algorithm.adv_estimator == "gae"
        return [f"{ESTIMATOR}=gae with critic.enable=false (turn that on, with critic.model.path)"] * is_gae
    found = critic.backend_problems(config.remote_backend, ESTIMATOR)
    if config.critic.model.path == PLACEHOLDER_PATH and not os.path.isdir(
        os.path.expanduser(PLACEHOLDER_PATH)
    ):
        found.append("a critic without critic.model.path (name a model, such as the actor's)")
    return found + remote_backend.unsupported(SUPPORTED, partial(OmegaConf.select, config))


def models(config: DictConfig) -> dict[str, Any]:
    """Its part of the client's `models`."""
    if not need_critic(config):
        return {}
    return critic.as_model(
        model_name=config.critic.model.path,
        gpus=gpus.num_trainer_gpus(config),
        head_bias=config.critic.strategy != "megatron",
        optimizer=engine(config).optimizer(),
    )
