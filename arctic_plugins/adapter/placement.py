"""Turns the GPUs that a recipe asks for into the backend's workers."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from arctic_core import ArcticRLClientConfig
from arctic_core.adapter_kit import describe_plan, gpus_at_hand, report_activity
from arctic_plugins.adapter.notices import notify


@dataclass(frozen=True)
class Placement:
    """What a recipe states. Counts are totals over all nodes."""

    training_gpus: int = 1
    sampling_gpus: int = 1
    sampling_tp_size: int = 1
    reference_gpus: int = 1
    """Used only if the run has a reference model."""
    colocate: bool | None = None
    ep_size: tuple[str, int] = ("", 1)
    """The trainer's expert parallelism, as the recipe's key and its value."""
    sp_size: tuple[str, int] = ("", 1)
    """Its sequence or context parallelism, likewise."""
    other_sizes: Mapping[str, int] = field(default_factory=dict)
    """By the recipe's key, the parallel sizes that no backend has."""


def place(recipe: Placement, config: ArcticRLClientConfig, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that give `config` the recipe's workers, but for those `chosen` in `remote_backend`."""
    limit = _gpu_limit(config, chosen)
    most = sys.maxsize if limit is None else max(1, limit)
    training, sampling = (
        getattr(config, key) and (getattr(config, key) if key in chosen else min(getattr(recipe, key), most))
        for key in ("training_gpus", "sampling_gpus")
    )
    if (asked := max(recipe.training_gpus, recipe.sampling_gpus)) > most and "training_gpus" not in chosen:
        notify(f"The recipe asks for {asked} GPUs, and this run can have {limit or 'none'}.")
    # A user who gives the policy fewer GPUs than the recipe does means that for the other models too.
    cap = min(max(1, training), most) if "training_gpus" in chosen else most
    reference = config.log_prob_gpus
    if reference and "log_prob_gpus" not in chosen:
        reference = min(recipe.reference_gpus, cap)
    models = {
        name: model.replace(
            gpus=training if model.trained and "training_gpus" in chosen else min(model.gpus, cap)
        )
        for name, model in config.models.items()
    }
    width = config.sampling_tp_size
    if "sampling_tp_size" in chosen:
        sampling = sampling and max(1, sampling // width) * width
    elif sampling and "tensor_parallel_size" not in config.cortex.vllm_config:
        width = _sampler_width(
            math.gcd(recipe.sampling_tp_size, sampling), config, is_local=limit is not None
        )

    settings = {
        "training_gpus": training,
        "sampling_gpus": sampling,
        "sampling_tp_size": width,
        "log_prob_gpus": reference,
        "models": models,
        "cortex": config.cortex.replace(training_config=_with_parallel_sizes(recipe, config, training)),
    }
    apart = training + sampling + reference + sum(model.gpus for model in models.values())
    has_devices = config.backend != "cortex" and limit != 0
    if "colocate" not in chosen and has_devices and (recipe.colocate or apart <= most):
        settings["colocate"] = recipe.colocate
    return settings


def _gpu_limit(config: ArcticRLClientConfig, chosen: Mapping[str, Any]) -> int | None:
    """The most GPUs that one model can have, or None where that is a service's affair."""
    if config.backend != "onprem" or config.url:
        return None
    if config.device == "cpu":
        return 0
    return min(1, gpus_at_hand()) if chosen.get("comm_protocol") == "inprocess" else gpus_at_hand()


def _sampler_width(width: int, config: ArcticRLClientConfig, *, is_local: bool) -> int:
    if width == 1 or (config.sampler in ("auto", "vllm") and (not is_local or find_spec("vllm"))):
        return width
    notify(f"Each sampler gets one GPU and not the recipe's {width}, because only vLLM can divide a model.")
    return 1


def _with_parallel_sizes(recipe: Placement, config: ArcticRLClientConfig, num_gpus: int) -> dict[str, Any]:
    passed, unused = dict(config.cortex.training_config), dict(recipe.other_sizes)
    for name, (key, size) in {"ep_size": recipe.ep_size, "sp_size": recipe.sp_size}.items():
        if config.backend == "cortex" and size > 1 and num_gpus % size == 0:
            passed.setdefault(name, size)
        else:
            unused[key] = size
    if named := [f"{key}={size}" for key, size in unused.items() if size > 1]:
        notify(f"These parallel sizes are unused, which does not change the maths: {', '.join(named)}.")
    return passed


def announce(config: ArcticRLClientConfig) -> None:
    """In the log, and on the screen of `arctic-rl run`."""
    print(plan := f"Plan: {describe_plan(config)}", file=sys.stderr, flush=True)
    report_activity(plan, is_startup=True)
