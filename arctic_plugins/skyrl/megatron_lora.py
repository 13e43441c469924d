"""The adapter that SkyRL would build on Megatron, in peft's terms."""

from operator import attrgetter
from typing import Any

from skyrl.backends.skyrl_train.utils.lora_targets import megatron_all_linear_target_modules
from torch import nn

from arctic_plugins.adapter import megatron, remote_backend
from arctic_plugins.skyrl.host import config_only
from arctic_plugins.skyrl.lora import has_experts, meta_model

PREFIX = "trainer.policy."
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "megatron_config.lora_config.experts_shared_outer_loras": (False,),
    "megatron_config.lora_config.lora_type": tuple(megatron.LAYERS),
    "megatron_config.lora_config.normalize_moe_lora": (False,),
    "model.lora.exclude_modules": ([],),
    "model.lora.init_method": ("kaiming", "xavier"),
}
# The layers of linear attention and of Mamba, which SkyRL's all-linear includes.
RECURRENT_LAYERS = {
    "in_proj": ["in_proj", *(f"in_proj_{part}" for part in ("qkv", "z", "b", "a", "qkvz", "ba"))],
    "out_proj": ["out_proj"],
}
EXPERT_WEIGHTS = {"gate_proj": "experts.gate_up_proj", "down_proj": "experts.down_proj"}


def _layers(policy: Any) -> dict[str, list[str]]:
    return megatron.LAYERS[policy.megatron_config.lora_config.lora_type] | RECURRENT_LAYERS


def _is_all_linear(lora: Any) -> bool:
    return str(lora.target_modules).lower() == "all-linear"


def _targets(policy: Any) -> list[str]:
    """In Megatron's names."""
    lora, kind = policy.model.lora, policy.megatron_config.lora_config.lora_type
    if _is_all_linear(lora):
        return list(megatron_all_linear_target_modules(kind, lora.train_attn, lora.train_mlp, True))
    return [lora.target_modules] if isinstance(lora.target_modules, str) else list(lora.target_modules)


def problems(policy: Any) -> list[str]:
    lora = policy.model.lora
    if not lora.rank:
        return []
    if found := remote_backend.unsupported(SUPPORTED, lambda key: attrgetter(key)(policy), PREFIX):
        return found
    targets, layers = _targets(policy), _layers(policy)
    if not set(targets) <= set(layers):
        found.append(f"{PREFIX}model.lora.target_modules={targets} (choose from {', '.join(layers)})")
    if (
        lora.share_expert_adapters
        and any(name.startswith("linear_fc") for name in targets)
        and _has_experts(policy)
    ):
        found.append(
            f"one adapter for all of a GPU's experts (set {PREFIX}model.lora.share_expert_adapters=false for "
            "one each, or train_mlp=false for none)"
        )
    return found


def _has_experts(policy: Any) -> bool:
    if policy.megatron_config.expert_model_parallel_size > 1:
        return True
    return not config_only.get() and has_experts(meta_model(policy.model.path))


def settings(policy: Any) -> dict[str, Any]:
    """What differs from FSDP, as keys of the client's `lora`."""
    if policy.model.lora.init_adapter_path:  # whose own matrices and layers stand
        return {"target_modules": "all-linear"}
    names = [name for target in _targets(policy) for name in _layers(policy)[target]]
    return {
        "target_modules": names if config_only.get() else _in_model(names, policy),
        "fused": policy.megatron_config.lora_config.lora_type == "lora",
    }


def _in_model(names: list[str], policy: Any) -> list[str]:
    """As Megatron does, this passes over the targets that the model lacks."""
    shapes = meta_model(policy.model.path)
    linear = {
        path.rpartition(".")[2] for path, layer in shapes.named_modules() if isinstance(layer, nn.Linear)
    }
    if "kv_b_proj" in linear and "linear_q_proj" not in _targets(policy):
        linear.discard("q_proj")  # in latent attention it is no part of linear_qkv
    found = [name for name in names if name in linear]
    if has_experts(shapes):
        found += [weight for name, weight in EXPERT_WEIGHTS.items() if name in names]
    if not found or linear & {"qkv_proj", "gate_up_proj"}:
        remote_backend.refuse([f"Megatron's LoRA on the layers {sorted(linear)} (use trainer.strategy=fsdp)"])
    return found
