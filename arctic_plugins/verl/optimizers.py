"""What the `optim` section of each of verl's training engines means for the backend's AdamW.

Each function takes such a section, or the dataclass that verl makes of it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from verl.utils.config import omega_conf_to_dataclass

from arctic_plugins.adapter import remote_backend
from arctic_plugins.adapter.megatron import decays_vectors
from arctic_plugins.verl import schedules

TORCH_OVERRIDES = ("eps", "fused", "foreach")
MEGATRON_OVERRIDES = (
    *("adam_beta1", "adam_beta2", "adam_eps"),
    *("optimizer_cpu_offload", "optimizer_offload_fraction", "use_torch_optimizer_for_cpu_offload"),
    *("overlap_cpu_optimizer_d2h_h2d", "pin_cpu_grads", "pin_cpu_params", "overlap_param_gather"),
    *("use_precision_aware_optimizer", "store_param_remainders", "log_num_zeros_in_grad"),
)


@dataclass(frozen=True)
class _Kind:
    schedule: Callable[[Any, int], schedules.Schedule]
    supported: Mapping[str, tuple[Any, ...]]
    """Keys that would change the result, each with the values that we can honour."""
    overrides: tuple[str, ...] = ()
    """The keys of `override_optimizer_config` that we honour, or that only tune the speed."""
    no_effect: Mapping[str, Any] = field(default_factory=dict)
    """With their defaults: keys that the engine ignores too, or that round what we keep in fp32."""


FSDP = _Kind(schedules.fsdp, {"optimizer": ("AdamW",), "optimizer_impl": ("torch.optim",)}, TORCH_OVERRIDES)
MEGATRON = _Kind(
    schedules.megatron,
    {
        "optimizer": ("adam",),
        "lr_decay_style": schedules.MEGATRON_STYLES,
        "lr_wsd_decay_style": tuple(schedules.DECAYS),
        "use_checkpoint_opt_param_scheduler": (False,),
    },
    MEGATRON_OVERRIDES,
    {"betas": [0.9, 0.999], "main_grads_dtype": "fp32", "exp_avg_dtype": "fp32", "exp_avg_sq_dtype": "fp32"},
)
VEOMNI = _Kind(
    schedules.veomni,
    {"optimizer": ("adamw",), "lr_scheduler_type": schedules.VEOMNI_STYLES},
    no_effect={"lr_warmup_steps": -1},
)
# verl does not tell TorchTitan the number of steps, so the length of its decay is that library's default.
TORCHTITAN = _Kind(schedules.torchtitan, {"name": ("AdamW",), "min_lr_factor": (1,)})
AUTOMODEL = _Kind(
    schedules.automodel,
    {
        "optimizer": ("AdamW", "FusedAdam"),
        "optimizer_impl": (
            "torch.optim",
            "transformer_engine.pytorch.optimizers",
            "transformer_engine.pytorch.optimizers.fused_adam",
        ),
    },
    TORCH_OVERRIDES,
    dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype", "master_weight_dtype")),
)
KINDS = {
    "FSDPOptimizerConfig": FSDP,
    "McoreOptimizerConfig": MEGATRON,
    "VeOmniOptimizerConfig": VEOMNI,
    "TorchtitanOptimizerConfig": TORCHTITAN,
    "AutomodelOptimizerConfig": AUTOMODEL,
}


def _read(section: Any) -> tuple[Any, _Kind, dict[str, Any]]:
    optim = omega_conf_to_dataclass(section)
    if (name := type(optim).__name__) not in KINDS:
        remote_backend.refuse([f"an optimizer section of type {name} (use one of verl's own engines)"])
    return optim, KINDS[name], dict(optim.get("override_optimizer_config") or {})


def problems(section: Any, key: str) -> list[str]:
    """`key` is where the section is in the config."""
    optim, kind, overrides = _read(section)
    found = remote_backend.unsupported(kind.supported, optim.get, f"{key}.")
    if kind is MEGATRON and overrides.get("decoupled_weight_decay"):  # its default, and AdamW
        del overrides["decoupled_weight_decay"]
    if unknown := sorted(set(overrides) - set(kind.overrides)):
        found.append(f"{key}.override_optimizer_config with {unknown} (remove them)")
    if kind is MEGATRON and optim.lr_decay_style == "WSD" and not optim.lr_wsd_decay_steps:
        found.append(f"{key}.lr_decay_style=WSD without lr_wsd_decay_steps (set that)")
    return found


def ignored(section: Any, key: str) -> list[str]:
    optim, kind, _ = _read(section)
    return [f"{key}.{name}" for name, usual in kind.no_effect.items() if optim[name] != usual]


def settings(section: Any) -> dict[str, Any]:
    """The client's `optimizer`. The rate of each step comes from `schedule`."""
    optim, kind, overrides = _read(section)
    own = {
        "lr": optim.lr,
        "betas": tuple(optim.betas),
        "eps": overrides.get("eps", optim.get("eps", 1e-8)),
        "weight_decay": optim.weight_decay,
        "max_grad_norm": None if optim.clip_grad == float("inf") else optim.clip_grad,
    }
    if kind is MEGATRON:  # verl does not pass `betas` on to it
        own["betas"] = overrides.get("adam_beta1", 0.9), overrides.get("adam_beta2", 0.999)
        own["eps"] = overrides.get("adam_eps", 1e-8)
        own["max_grad_norm"] = own["max_grad_norm"] or None
        own["decay_vectors"] = decays_vectors(optim.lr, optim.weight_decay)
    return own


def schedule(section: Any, total_steps: int | None = None) -> schedules.Schedule:
    """By default, over the steps that verl's trainer has written into the section."""
    optim, kind, _ = _read(section)
    return kind.schedule(optim, optim.total_training_steps if total_steps is None else total_steps)
