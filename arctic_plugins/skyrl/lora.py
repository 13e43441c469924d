"""Which layers SkyRL's `train_attn` and `train_mlp` switches select."""

from typing import Any

import torch
from skyrl.backends.skyrl_train.utils.lora_targets import resolve_lora_target_modules
from transformers import AutoConfig, AutoModelForCausalLM

from arctic_core import ConfigError


def meta_model(model_name: str) -> Any:
    """The model's layers, without weights."""
    try:
        config = AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot list the layers of {model_name!r}: {error!s:.300}") from error


def has_experts(shapes: Any) -> bool:
    return any(".experts." in name for name, _ in shapes.named_parameters())


def target_modules(model_name: str, targets: Any, *, train_attn: bool, train_mlp: bool) -> Any:
    if train_attn and train_mlp:
        return targets
    shapes = meta_model(model_name)
    try:
        return resolve_lora_target_modules(shapes, targets, train_attn, train_mlp)
    except ValueError as error:
        raise ConfigError(str(error)) from error
