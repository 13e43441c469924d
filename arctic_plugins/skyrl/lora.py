"""Which layers SkyRL's `train_attn` and `train_mlp` switches select."""

from typing import Any

import torch
from skyrl.backends.skyrl_train.utils.lora_targets import resolve_lora_target_modules
from transformers import AutoConfig, AutoModelForCausalLM

from arctic_core import ConfigError


def target_modules(model_name: str, targets: Any, *, train_attn: bool, train_mlp: bool) -> Any:
    if train_attn and train_mlp:
        return targets
    with torch.device("meta"):
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name))
    try:
        return resolve_lora_target_modules(meta_model, targets, train_attn, train_mlp)
    except ValueError as error:
        raise ConfigError(str(error)) from error
