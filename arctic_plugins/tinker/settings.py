"""The client's config for a Tinker server."""

from collections.abc import Mapping
from typing import Any

from arctic_core import ArcticRLClientConfig, ConfigError

# The SDK's own defaults. Cortex fixes these when a job is created, before any `AdamParams` have arrived.
TINKER_ADAM = {"betas": (0.9, 0.95), "eps": 1e-12, "weight_decay": 0.0, "max_grad_norm": None}


def client_config(model: str, given: Mapping[str, Any]) -> ArcticRLClientConfig:
    if taken := sorted({"model_name", "lora", "seed", "checkpoint_path", "keep_checkpoints"} & set(given)):
        raise ConfigError(f"{', '.join(taken)} cannot be set here: each Tinker client chooses its own.")
    if unused := sorted({"models", "head"} & set(given)):
        raise ConfigError(f"{', '.join(unused)} cannot be set here: Tinker trains one language model.")
    if isinstance(optimizer := given.get("optimizer", {}), dict):  # the config refuses anything else
        optimizer = TINKER_ADAM | optimizer
    return ArcticRLClientConfig(**{**given, "model_name": model, "optimizer": optimizer})
