"""Reads the `megatron_config` blocks, so that a Megatron recipe trains on the backend without Megatron."""

from collections.abc import Mapping
from typing import Any

from arctic_core import ConfigError
from arctic_plugins.adapter import remote_backend
from arctic_plugins.adapter.megatron import decays_vectors, transformer_problems
from arctic_plugins.skyrl.lora import has_experts, meta_model

# The fields of a block that would change the result, each with the values that we can honour.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "fp8_exclude_modules": ([],),
    "freeze_dsa_indexer": (False,),
    "freeze_moe_router": (False,),
    "model_config_kwargs": ({},),
    "moe_enable_routing_replay": (False,),
    "te_precision_config_file": (),
}
# A block has these as fields, and `transformer_config_kwargs` overrides them.
ROUTER_KEYS = (
    "moe_aux_loss_coeff",
    "moe_router_enable_expert_bias",
    "moe_router_load_balancing_type",
    "moe_router_score_function",
)
BIAS_RATE = "moe_router_bias_update_rate"
OPTIMIZER_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "bf16": (True,),
    "decoupled_weight_decay": (True,),
    "exp_avg_dtype": remote_backend.FP32,
    "exp_avg_sq_dtype": remote_backend.FP32,
    "fp16": (False,),
    "main_grads_dtype": remote_backend.FP32,
    "main_params_dtype": remote_backend.FP32,
    "optimizer": ("adam",),
}
OPTIMIZER_READ = ("adam_beta1", "adam_beta2", "adam_eps", "clip_grad")
OPTIMIZER_PERFORMANCE = (
    "optimizer_cpu_offload",
    "optimizer_offload_fraction",
    "overlap_cpu_optimizer_d2h_h2d",
    "pin_cpu_grads",
    "pin_cpu_params",
    "use_distributed_optimizer",
    "use_precision_aware_optimizer",
    "use_torch_optimizer_for_cpu_offload",
)
# The only schedule that SkyRL builds for Megatron. It gives the same rates as transformers' of that name.
SCHEDULE_SUPPORTED = {"scheduler": ("constant_with_warmup",)}


def is_used(cfg: Any) -> bool:
    return bool(cfg.trainer.strategy == "megatron")


def problems(cfg: Any, model: str) -> list[str]:
    """What we cannot honour of the block of `model`, which is "policy" or "ref"."""
    own, prefix = getattr(cfg.trainer, model), f"trainer.{model}."
    block, of_block = own.megatron_config, f"{prefix}megatron_config."
    found = remote_backend.unsupported(SUPPORTED, vars(block).get, of_block)
    given = block.transformer_config_kwargs
    found += transformer_problems(given, f"{of_block}transformer_config_kwargs", ROUTER_KEYS)
    balancing, weight = (
        _router(block, key) for key in ("moe_router_load_balancing_type", "moe_aux_loss_coeff")
    )
    # Sinkhorn changes the routing itself. The other kinds only add a loss, which a frozen model lacks.
    if balancing == "sinkhorn" or (model == "policy" and balancing != "none" and weight):
        found.append(f"{of_block}moe_router_load_balancing_type={balancing} (use none)")
    if model == "policy":
        found += _bias_problems(block) if _router(block, "moe_router_enable_expert_bias") else []
        found += _optimizer_problems(block.optimizer_config_kwargs, f"{of_block}optimizer_config_kwargs.")
        found += remote_backend.unsupported(
            SCHEDULE_SUPPORTED, vars(own.optimizer_config).get, f"{prefix}optimizer_config."
        )
    return found


def _optimizer_problems(given: Mapping[str, Any], prefix: str) -> list[str]:
    unknown = [
        f"{prefix}{key}={value} (leave it out, and use optimizer_config)"
        for key, value in given.items()
        if key not in (*OPTIMIZER_SUPPORTED, *OPTIMIZER_READ, *OPTIMIZER_PERFORMANCE) and value is not None
    ]
    return remote_backend.unsupported(OPTIMIZER_SUPPORTED, given.get, prefix) + unknown


def _router(block: Any, key: str) -> Any:
    return block.transformer_config_kwargs.get(key, getattr(block, key))


def check_routers(cfg: Any, model: str) -> None:
    """A recipe may restate how its model routes, but not change it. This reads the model's config."""
    own = getattr(cfg.trainer, model)
    score, has_bias = (
        _router(own.megatron_config, f"moe_router_{key}") for key in ("score_function", "enable_expert_bias")
    )
    try:
        shapes = meta_model(own.model.path)
    except ConfigError:  # the backend may still find the model, or will report it missing
        return
    if not has_experts(shapes):
        return
    is_biased = any(name.endswith(("correction_bias", "expert_bias")) for name in shapes.state_dict())
    # The families with such a bias score with a sigmoid, unless their config says otherwise.
    scoring = getattr(shapes.config, "scoring_func", "sigmoid" if is_biased else "softmax")
    remote_backend.refuse(
        remote_backend.unsupported(
            {"score_function": (scoring,), "enable_expert_bias": (is_biased,)},
            {"score_function": score, "enable_expert_bias": has_bias}.get,
            f"trainer.{model}.megatron_config.moe_router_",
        )
    )
    if is_biased and model == "policy":
        remote_backend.refuse(_bias_problems(own.megatron_config))


def _bias_problems(block: Any) -> list[str]:
    if block.transformer_config_kwargs.get(BIAS_RATE) == 0:
        return []
    return [
        "Megatron's updates of the routers' expert biases (to train with them fixed, as FSDP does, set "
        f"trainer.policy.megatron_config.transformer_config_kwargs.{BIAS_RATE}=0)"
    ]


def optimizer(policy: Any) -> dict[str, Any]:
    """What Megatron changes of `optimizer_config`, as keys of the client's `optimizer`."""
    adam, given = policy.optimizer_config, policy.megatron_config.optimizer_config_kwargs
    return {
        "betas": [given.get(f"adam_beta{index}", usual) for index, usual in enumerate(adam.adam_betas, 1)],
        "eps": given.get("adam_eps", 1e-8),
        "max_grad_norm": given.get("clip_grad", adam.max_grad_norm),
        "decay_vectors": decays_vectors(adam.lr, adam.weight_decay),
    }


def offloads_optimizer(policy: Any) -> bool:
    block = policy.megatron_config
    given = block.optimizer_config_kwargs
    to_host = given["optimizer_cpu_offload"] and given["optimizer_offload_fraction"]
    return bool(to_host or block.optimizer_offload_to_disk.dir)
