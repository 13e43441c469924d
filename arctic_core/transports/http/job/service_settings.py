"""The service's own settings for a sub-job: those that a model needs, and those that the user passes through.

The defaults follow the job files of Snowflake's model catalog.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.errors import ConfigError

EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
GPUS_PER_NODE = 8
GPU_BYTES = {"H200": 141e9, "B200": 180e9, "B300": 288e9}
# The rest of a sampler's memory is for its KV cache.
WEIGHTS_SHARE = 0.7
MAX_FLASH_HEAD_SIZE = 256
ATTENTION_PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj"}

Rule = tuple[Callable[[Any], object], str]


def _ours(key: str) -> Rule:
    return lambda _: True, f"set {key} instead"


def _unless(harmless: Any, reason: str) -> Rule:
    return lambda value: value != harmless, reason


_SCALES = _unless(1, "it scales the gradient")
_FUSED = _unless(False, "RL losses need each token's log-prob, which fused cross-entropy does not give")
_ROUTER_REPLAY = _unless(False, "the client sends no routing ids")
_SHARED_RULES = {
    "max_seq_len": _ours("max_seq_len"),
    "peft_config": _ours("lora"),
    "multiplex_job_id": _unless(None, "another job could change the weights"),
    "router_replay.enabled": _ROUTER_REPLAY,
}
# Keys that would undo the maths of a run, each with a test of its value and the reason.
RULES: dict[str, dict[str, Rule]] = {
    "training_config": {
        **_SHARED_RULES,
        "n_gpus": _ours("training_gpus"),
        "optimizer": _ours("optimizer"),
        "gradient_clipping": _ours("optimizer.max_grad_norm"),
        "model_provider": (lambda name: name == "dflash2", "it trains a draft model"),
        "prime_rl.fused_cross_entropy": _FUSED,
        "model_options.lm_head.cross_entropy": _FUSED,
        "ds_config.optimizer": _ours("optimizer"),
        "ds_config.scheduler": _ours("optimizer.schedule"),
        "ds_config.gradient_clipping": _ours("optimizer.max_grad_norm"),
        "ds_config.gradient_accumulation_steps": _SCALES,
        "ds_config.gradient_predivide_factor": _SCALES,
        "ds_config.fp16.enabled": _unless(False, "it skips steps while it finds a loss scale"),
        "ds_config.zero_optimization.stage": (lambda stage: stage not in (0, 1, 2), "the service has 0 to 2"),
    },
    "inference_config": {
        **_SHARED_RULES,
        "n_gpus": _ours("sampling_gpus"),
        "vllm_config": _ours("cortex.vllm_config"),
        "deployment_class": _unless(None, "a deployment cannot be synced"),
    },
    "vllm_config": {
        "model": _ours("model_name"),
        "max_model_len": _ours("max_seq_len"),
        "logprobs_mode": _unless("processed_logprobs", "the log-probs would not be those of the sampling"),
        "logits_processors": _unless(None, "the trainer would not apply them"),
        "override_generation_config": _unless(None, "set the sampling parameters instead"),
        "clear_cache_on_weight_sync": _unless(True, "replies would be drawn with the old weights' cache"),
    },
}


def _entries(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        yield prefix + key, value
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")


def check_passed_keys(config: ArcticRLClientConfig) -> None:
    refused = [
        f"cortex.{name}.{key}={value!r} ({rules[key][1]})"
        for name, rules in RULES.items()
        for key, value in _entries(getattr(config.cortex, name))
        if key in rules and rules[key][0](value)
    ]
    if refused:
        raise ConfigError(f"These would change what the run computes: {'; '.join(refused)}.")


def merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A given None takes a default away."""
    result = dict(defaults)
    for key, value in given.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return {key: value for key, value in result.items() if value is not None}


def _experts_settings(config: ArcticRLClientConfig, num_experts: int, max_seq_len: int) -> dict[str, Any]:
    ep_size = config.cortex.training_config.get("ep_size") or math.gcd(
        config.training_gpus, num_experts, GPUS_PER_NODE
    )
    # The deprecated block is the one spelling that every version of the service reads, at any ep_size.
    own = {"fused_cross_entropy": False, **({"seq_len": max_seq_len} if ep_size != 1 else {})}
    recompute = {} if config.activation_checkpointing is False else {"ac_config": {"mode": "full", "freq": 1}}
    return {"model_provider": "prime_rl", "ep_size": ep_size, "prime_rl": own, **recompute}


def training_settings(
    config: ArcticRLClientConfig, architecture: Mapping[str, Any], max_seq_len: int
) -> dict[str, Any]:
    is_fp32, given = config.dtype == "float32", config.cortex.training_config
    defaults: dict[str, Any] = {
        "ds_config": {"zero_optimization": {"stage": 2}, "bf16": {"enabled": not is_fp32}}
    }
    head_size = max(architecture.get(key) or 0 for key in ("head_dim", "global_head_dim"))
    if is_fp32 or head_size > MAX_FLASH_HEAD_SIZE:  # the default kernel is FlashAttention 3
        defaults["attn_implementation"] = "sdpa"
    num_experts = max(architecture.get(key) or 0 for key in EXPERT_KEYS)
    if num_experts > 1 and given.get("model_provider") != "huggingface":
        defaults |= _experts_settings(config, num_experts, max_seq_len)
    if any(key.endswith(("attn_impl", "attention.backend")) for key, _ in _entries(given)):
        defaults.pop("attn_implementation", None)  # the service refuses two spellings that differ
    settings = merged(defaults, given)
    if settings.get("model_provider") == "arctic":  # the catalog's name, which the SDK also translates
        settings["model_provider"] = "prime_rl"
    for key in ("ep_size", "sp_size"):
        if not isinstance(size := settings.get(key, 1), int) or size < 1 or config.training_gpus % size:
            raise ConfigError(
                f"cortex.training_config.{key}={size!r} must divide {config.training_gpus} GPUs."
            )
    targets = set(config.lora.target_modules) if config.lora else set()
    if str(architecture.get("model_type")).startswith("qwen3_5_moe") and targets - ATTENTION_PROJECTIONS:
        raise ConfigError(
            f"On Cortex Training, LoRA on {config.model_name} reaches only attention, and would leave other "
            f"layers out. Set lora.target_modules to {sorted(ATTENTION_PROJECTIONS)}."
        )
    return settings


def vllm_settings(config: ArcticRLClientConfig, weight_bytes: int, num_gpus: int, key: str) -> dict[str, Any]:
    """`key` is the setting that gives `num_gpus`."""
    room = WEIGHTS_SHARE * GPU_BYTES[config.cortex.hardware or "H200"]
    needed = min(GPUS_PER_NODE, 2 ** math.ceil(math.log2(max(1, weight_bytes / room))))
    settings = merged({"tensor_parallel_size": needed} if needed > 1 else {}, config.cortex.vllm_config)
    if not isinstance(size := settings.get("tensor_parallel_size", 1), int) or size < 1 or num_gpus % size:
        raise ConfigError(
            f"Each sampler of {config.model_name} takes {size!r} GPUs, and {key}={num_gpus}. Make that a "
            "multiple, or set cortex.vllm_config.tensor_parallel_size."
        )
    return settings
