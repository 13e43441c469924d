"""What Megatron's settings mean, in whichever framework's recipe they stand."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from typing import Any

from arctic_plugins.adapter import remote_backend

# A step that decays a weight by a smaller fraction leaves it as it is in fp32.
SMALLEST_DECAY = 2**-25
# Kernels, recomputation, communication and the pipeline's layout. They change nothing but rounding.
TUNING = (
    *("*_fusion", "*_fused_*", "*recompute_*", "*overlap*", "*cuda_graph*", "cpu_offloading*", "*pipeline*"),
    *("attention_backend", "attention_softmax_in_fp32", "batch_p2p_*", "cp_comm_type", "deterministic_mode"),
    *("distribute_saved_activations", "persist_layer_norm", "sequence_parallel", "transformer_impl"),
    *("use_cpu_initialization", "use_flash_attn", "variable_seq_lengths", "dsa_indexer_use_sparse_loss"),
    *("moe_*deepep*", "moe_*dispatcher*", "moe_*grouped_gemm", "moe_router_dtype", "moe_per_layer_logging"),
    # These only weigh or feed losses and updates that are refused.
    *("calculate_per_token_loss", "moe_aux_loss_coeff", "moe_router_enable_expert_bias"),
)
# The values that we can honour.
TRANSFORMER: dict[str, tuple[Any, ...]] = {
    "attention_dropout": (0,),
    "dsa_indexer_loss_coeff": (0,),
    "fp4": (),
    "fp8": (),
    "fp8_param": (False,),
    "hidden_dropout": (0,),
    "moe_router_bias_update_rate": (0,),
    "moe_z_loss_coeff": (0,),
    "mtp_num_layers": (0,),
}
_IN_BOTH_TYPES = {
    "linear_proj": ["o_proj"],
    "linear_fc2": ["down_proj"],
    "linear_q_proj": ["q_proj"],
    "linear_q_down_proj": ["q_a_proj"],
    "linear_q_up_proj": ["q_b_proj"],
    "linear_kv_down_proj": ["kv_a_proj_with_mqa"],
    "linear_kv_up_proj": ["kv_b_proj"],
}
# By the type of LoRA, transformers' names for each of Megatron's layers.
LAYERS = {
    "lora": {"linear_qkv": ["q_proj", "k_proj", "v_proj"], "linear_fc1": ["gate_proj", "up_proj"]}
    | _IN_BOTH_TYPES,
    "canonical_lora": {f"linear_{name}": [f"{name}_proj"] for name in "qkv"}
    | {f"linear_fc1_{name}": [f"{name}_proj"] for name in ("gate", "up")}
    | _IN_BOTH_TYPES,
}


def transformer_problems(given: Mapping[str, Any], prefix: str, also: Collection[str] = ()) -> list[str]:
    """`prefix` is the key of the transformer's settings, and `also` are those that the caller checks."""
    found = remote_backend.unsupported(TRANSFORMER, given.get, f"{prefix}.")
    known = (*TUNING, *TRANSFORMER, *also)
    if unknown := [name for name in given if not any(fnmatch(name, pattern) for pattern in known)]:
        found.append(f"{prefix} with {unknown} (remove them, or edit the model's config.json)")
    return found


def decays_vectors(lr: float, weight_decay: float) -> bool:
    """Megatron spares biases and norms. Cortex cannot, so that is asked for only where it changes them."""
    return lr * weight_decay < SMALLEST_DECAY
