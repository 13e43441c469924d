"""The `remote_backend` block, which both frameworks take, and the refusal of what cannot be honoured."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from arctic_core import ArcticRLClientConfig, ConfigError
from arctic_core.adapter_kit import existing_ray_address
from arctic_plugins.adapter.notices import notify
from arctic_plugins.adapter.placement import Placement, place

FRAMEWORK_KEYS = ("model_name", "optimizer", "lora", "max_seq_len", "checkpoint_path", "keep_checkpoints")
ADAPTER_KEYS = ("merge_lora",)
# arctic-platform's HTTP client started a server of its own. The in-process engine takes its place.
OLD_PROTOCOLS = {"http": "inprocess"}
# As both frameworks spell the precisions that the backend has.
FP32 = ("fp32", "float32", "32", 32)
PRECISIONS = ("bf16", "bfloat16", *FP32)


def unsupported(
    table: Mapping[str, tuple[Any, ...]], read: Callable[[str], Any], prefix: str = ""
) -> list[str]:
    """`table` gives the values that we can honour for each key. An unset key is fine."""
    return [
        f"{prefix}{key}={value} (use {' or '.join(dict.fromkeys(map(str, supported))) or 'null'})"
        for key, supported in table.items()
        if (value := read(key)) is not None and value not in supported
    ]


def refuse(problems: list[str]) -> None:
    if problems:
        raise ConfigError("The Arctic backend cannot honour: " + "; ".join(problems) + ".")


def name_ignored(keys: list[str]) -> None:
    if keys:
        notify(f"These have no effect: {', '.join(keys)}.")


def client_config(
    block: Mapping[str, Any], derived: Mapping[str, Any], placement: Placement
) -> ArcticRLClientConfig:
    """`derived` is what the framework's own settings imply, with the recipe's GPUs for each of `models`."""
    chosen = {key: value for key, value in block.items() if value is not None and key not in ADAPTER_KEYS}
    for key in (*FRAMEWORK_KEYS, "models", "head"):
        if key in chosen:
            raise ConfigError(f"remote_backend.{key} would contradict the framework's settings. Set those.")
    if not chosen.get("url") and _is_on_a_cluster():
        chosen.setdefault("comm_protocol", "ray")
    chosen["sampler_options"] = {**derived.get("sampler_options", {}), **chosen.get("sampler_options", {})}
    given = {**derived, **chosen}
    if given.get("backend") == "cortex" and "offload_optimizer" not in chosen:
        given.pop("offload_optimizer", None)  # it only saves memory, and the service has no such setting
    # The recipe may still change the count, so for now it only has to be a multiple.
    if given.get("sampling_gpus", 1) and "sampling_tp_size" in chosen:
        given["sampling_gpus"] = chosen.get("sampling_gpus", chosen["sampling_tp_size"])
    config = ArcticRLClientConfig(**given)
    if derived["log_prob_gpus"] and not config.log_prob_gpus:
        raise ConfigError("KL needs the reference model, but remote_backend.log_prob_gpus=0. Set it to 1.")
    return ArcticRLClientConfig(**given | place(placement, config, chosen))


def _is_on_a_cluster() -> bool:
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        # On one machine without GPUs, the framework's own process saves starting one per role.
        return len(ray.nodes()) > 1 or bool(ray.cluster_resources().get("GPU"))
    return existing_ray_address() is not None
