"""Reads the old training settings: `ds_config`, `training_config` and `ds_worker_config`."""

from collections.abc import Mapping
from typing import Any

from arctic_plugins.adapter import remote_backend
from arctic_plugins.adapter.dotted_keys import flatten

SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# Keys that would change the result, each with the values that we can honour.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "ds_config.fp16.enabled": (False,),
    "ds_config.optimizer.params.adam_w_mode": (True,),
    "ds_config.optimizer.params.amsgrad": (False,),
    "ds_config.optimizer.params.bias_correction": (True,),
    "ds_config.optimizer.type": ("AdamW", "Adam", "adamw", "adam"),
    "ds_config.scheduler.params.warmup_min_lr": (0,),
    "ds_config.scheduler.params.warmup_min_ratio": (0,),
    "ds_config.scheduler.type": tuple(SCHEDULES),
    "ds_config.torch_autocast.dtype": ("bfloat16",),
    "training_config.dtype": ("bfloat16", "float32"),
    "training_config.lr_scheduler.type": ("constant", "cosine"),
    "training_config.optimizer.adam_w_mode": (True,),
    "training_config.optimizer.lr_scheduler_type": ("constant",),
    "training_config.optimizer.warmup_ratio": (0,),
    "training_config.optimizer.warmup_steps_proportion": (0,),
}
REFUSED_BLOCKS = ("compression_training", "model_config", "peft", "peft_config", "weight_quantization")


class _Keys:
    """Dotted keys, which remember whether they were read."""

    def __init__(self, blocks: Mapping[str, Any]) -> None:
        self._values = {key: value for key, value in flatten(blocks) if value not in (None, {})}
        self.unread = dict.fromkeys(self._values)

    def first(self, *keys: str, default: Any = None) -> Any:
        for key in keys:
            self.unread.pop(key, None)
        return next((self._values[key] for key in keys if key in self._values), default)

    def adam(self, name: str, default: Any) -> Any:
        return self.first(
            f"training_config.optimizer.{name}", f"ds_config.optimizer.params.{name}", default=default
        )


def training_settings(blocks: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The client's settings, and the keys that have no effect. `training_config` wins, as it did."""
    keys = _Keys(blocks)
    problems = remote_backend.unsupported(SUPPORTED, keys.first)
    problems += [f"{key} (remove it)" for key in keys.unread if key.split(".")[1] in REFUSED_BLOCKS]
    remote_backend.refuse(problems)
    clip = keys.first(
        "training_config.optimizer.gradient_clipping",
        "training_config.gradient_clipping",
        "training_config.optimizer.max_grad_norm",
        "ds_config.gradient_clipping",
    )
    optimizer = {
        "lr": keys.adam("lr", 1e-5),
        "betas": keys.adam("betas", (keys.adam("beta1", 0.9), keys.adam("beta2", 0.999))),
        "eps": keys.adam("eps", 1e-8),
        "weight_decay": keys.adam("weight_decay", 0.0),
        "max_grad_norm": clip or None,
    }
    recompute = keys.first(
        "ds_worker_config.enable_gradient_checkpointing", "training_config.gradient_checkpointing"
    )
    settings = {
        "optimizer": optimizer | _schedule(keys, optimizer["lr"]),
        "dtype": "float32" if keys.first("training_config.dtype") == "float32" else "auto",
        "max_seq_len": keys.first("training_config.max_length"),
        "max_tokens_per_micro_batch": keys.first("training_config.mb_spec.max_tokens_per_mb"),
        "activation_checkpointing": False if recompute is False else "auto",
    }
    return {key: value for key, value in settings.items() if value is not None}, list(keys.unread)


def _schedule(keys: _Keys, lr: float) -> dict[str, Any]:
    ours, theirs = "training_config.lr_scheduler.", "ds_config.scheduler.params."
    if horizon := keys.first("training_config.training_horizon"):
        kind = keys.first(ours + "type", default="constant")
        ratio = keys.first(ours + "warmup_ratio", default=0)
        warmup = keys.first(ours + "warmup_steps", default=ratio * horizon)
        if warmup or kind != "constant":
            floor = keys.first(ours + "min_lr_ratio", default=0.0)
            return {
                "schedule": kind,
                "total_steps": horizon,
                "warmup_steps": round(warmup),
                "min_lr_ratio": floor,
            }
    if (kind := keys.first("ds_config.scheduler.type")) is None:
        return {}
    # The defaults are DeepSpeed's.
    warmup = keys.first(theirs + "warmup_num_steps", default=1000)
    if warmup and keys.first(theirs + "warmup_type", default="log") != "linear":
        remote_backend.refuse([f"a logarithmic warm-up (set {theirs}warmup_type to linear)"])
    is_cosine = SCHEDULES[kind] == "cosine"
    return {
        "lr": lr if is_cosine else keys.first(theirs + "warmup_max_lr", default=lr),
        "schedule": SCHEDULES[kind],
        "warmup_steps": warmup,
        "total_steps": keys.first(theirs + "total_num_steps"),
        "min_lr_ratio": keys.first(theirs + "cos_min_ratio", default=1e-4 if is_cosine else 0.0),
    }
