"""Reads `trainer.critic`: what becomes one of the client's models, and what must be refused."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from transformers import AutoConfig

from arctic_core import ConfigError
from arctic_plugins.adapter import critic, remote_backend

PRECISION = "fsdp_config.mixed_precision.param_dtype"
# Keys that would change the result, each with the values that we can honour.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    PRECISION: remote_backend.PRECISIONS,
    "model.fake_int4_qat.enabled": (False,),
    "model_config_kwargs": ({},),
}
# Other targets would have to name the head, which has another name on the backend.
LORA_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model.lora.dropout": (0,),
    "model.lora.target_modules": ("all-linear",),
    "model.lora.train_attn": (True,),
    "model.lora.train_mlp": (True,),
}
# The backend would not find a stored head by any other name.
HEAD_SUPPORTED = {"value_head_prefix": ("value_head", "score", "classifier")}


def is_used(cfg: Any) -> bool:
    return bool(cfg.trainer.critic.model.path)


def _read(own: Any, key: str) -> Any:
    return None if key == PRECISION and own.fsdp_config.mixed_precision is None else attrgetter(key)(own)


def problems(cfg: Any) -> list[str]:
    if not is_used(cfg):
        return []
    own = cfg.trainer.critic
    table = SUPPORTED | (LORA_SUPPORTED if own.model.lora.rank else {})
    return [
        *critic.backend_problems(cfg.remote_backend, "trainer.algorithm.advantage_estimator"),
        *remote_backend.unsupported(table, lambda key: _read(own, key), "trainer.critic."),
        *remote_backend.unsupported(HEAD_SUPPORTED, vars(cfg.trainer.algorithm).get, "trainer.algorithm."),
    ]


def models(cfg: Any, optimizer: Mapping[str, Any], gpus: int, *, config_only: bool = False) -> dict[str, Any]:
    """The client's `models`, with SkyRL's value head. With `config_only`, no model's files are read."""
    if not is_used(cfg):
        return {}
    own = cfg.trainer.critic
    path, lora = own.model.path, own.model.lora
    starts_small = path == cfg.trainer.policy.model.path and not config_only
    adapter = {"rank": lora.rank, "alpha": lora.alpha, "exclude_modules": lora.exclude_modules}
    is_fp32 = _read(own, PRECISION) in remote_backend.FP32
    return critic.as_model(
        model_name=path,
        gpus=gpus,
        dtype="float32" if is_fp32 else None,
        head_bias=False,
        head_init_std=1 / (_hidden_size(path) + 1) if starts_small else None,
        optimizer=optimizer,
        lora=adapter if lora.rank else None,
    )


def _hidden_size(path: str) -> int:
    try:
        return int(AutoConfig.from_pretrained(path).get_text_config().hidden_size)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the config of trainer.critic.model.path={path}: {error}") from error
