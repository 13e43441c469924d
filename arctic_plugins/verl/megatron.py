"""The keys of verl's Megatron engine that change the maths, and its LoRA in peft's terms."""

from collections.abc import Mapping
from typing import Any

from arctic_plugins.adapter import remote_backend
from arctic_plugins.adapter.megatron import LAYERS, transformer_problems

BALANCING = "moe_router_load_balancing_type"

LORA: dict[str, tuple[Any, ...]] = {
    "type": ("lora", "canonical_lora"),
    "dropout": (0,),
    "lora_A_init_method": ("xavier", "kaiming"),
    "lora_B_init_method": ("zero",),
    "adapter_path": (),
    "exclude_modules": ([],),
    "normalize_moe_lora": (False,),
}


def engine_problems(engine: Mapping[str, Any], key: str) -> list[str]:
    given, prefix = engine["override_transformer_config"], f"{key}.override_transformer_config"
    found = transformer_problems(given, prefix, [BALANCING])
    # verl turns balancing off for Megatron-Bridge, and leaves it to the model under the older mbridge.
    is_unsure = engine["vanilla_mbridge"] and given.get("moe_aux_loss_coeff")
    balancing = given.get(BALANCING, "the model's" if is_unsure else "none")
    is_weightless = given.get("moe_aux_loss_coeff") == 0 and "aux_loss" in str(balancing)
    if balancing != "none" and not is_weightless:
        found.append(f"the experts' load balancing, as {prefix}.{BALANCING} is {balancing} (use none)")
    if engine["override_mcore_model_config"]:
        found.append(f"{key}.override_mcore_model_config (remove it)")
    if engine["use_dist_checkpointing"] and engine["dist_checkpointing_path"]:
        found.append(f"{key}.dist_checkpointing_path (use null, and the same weights as the model's path)")
    return found


def bias_problems(engine: Mapping[str, Any], key: str, architecture: Mapping[str, Any]) -> list[str]:
    """Megatron takes this from the model, so no key of the recipe shows it."""
    rate = "moe_router_bias_update_rate"
    if architecture.get("topk_method") != "noaux_tc" or engine["override_transformer_config"].get(rate) == 0:
        return []
    return [
        "Megatron's updates of this model's expert biases (to train with them fixed, as verl's FSDP engine "
        f"does, set +{key}.override_transformer_config.{rate}=0)"
    ]


def lora_problems(lora: Mapping[str, Any], key: str, *, has_experts: bool) -> list[str]:
    found = remote_backend.unsupported(LORA, lora.get, f"{key}.")
    targets, layers = lora["target_modules"] or [], LAYERS.get(lora["type"])
    if layers and not (targets and set(targets) <= set(layers)):
        found.append(f"{key}.target_modules={targets} (choose from {', '.join(layers)})")
    if (
        has_experts
        and any("linear_fc" in name for name in targets)
        and lora.get("share_expert_adapters", True)
    ):
        found.append(
            f"one adapter for all of a GPU's experts (set +{key}.share_expert_adapters=false for one each, "
            f"or leave the linear_fc layers out of {key}.target_modules)"
        )
    return found


def lora_settings(lora: Mapping[str, Any]) -> dict[str, Any]:
    groups = [LAYERS[lora["type"]][name] for name in lora["target_modules"]]
    return {
        "rank": lora["rank"],
        "alpha": lora["alpha"],
        "target_modules": [name for group in groups for name in group],
        "init": lora["lora_A_init_method"],
        "fused": any(len(group) > 1 for group in groups),
    }
