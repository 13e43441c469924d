"""Which of vLLM's engine arguments a user may set.

They are listed because vLLM keeps gaining arguments that change what is sampled or that run code, and a
client of `arctic-rl serve` can send any of them.
"""

from collections.abc import Mapping
from typing import Any

from arctic_core.errors import ConfigError, suggest

# What a server's sampler is told of the config, and the samplers for which the options are vLLM's.
SAMPLER_KEYS = {"requires", "sampler_options", "sampling_tp_size"}
MAY_BE_VLLM = ("auto", "vllm")
# These change only speed and memory.
VLLM_TUNING = frozenset(
    {
        "async_scheduling",
        "attention_backend",
        "block_size",
        "compilation_config",
        "cpu_offload_gb",
        "cudagraph_capture_sizes",
        "disable_cascade_attn",
        "disable_custom_all_reduce",
        "disable_hybrid_kv_cache_manager",
        "disable_log_stats",
        "enable_chunked_prefill",
        "enable_expert_parallel",
        "enable_flashinfer_autotune",
        "enable_prefix_caching",
        "enforce_eager",
        "fully_sharded_loras",
        "gdn_prefill_backend",
        "gpu_memory_utilization",
        "kv_cache_memory_bytes",
        "long_prefill_token_threshold",
        "max_cudagraph_capture_size",
        "max_num_batched_tokens",
        "moe_backend",
        "num_gpu_blocks_override",
        "optimization_level",
        "performance_mode",
    }
)
# Its other keys name code to run and folders to write.
COMPILATION_KEYS = {"cudagraph_capture_sizes", "cudagraph_mode", "max_cudagraph_capture_size", "mode"}
# With any other value, a reply's log-probs would not be those of the policy.
ONLY_VALUES: dict[str, Any] = {
    "disable_sliding_window": False,
    "generation_config": "vllm",
    "hf_config_path": None,
    "hf_overrides": {},
    "kv_cache_dtype": "auto",
    "load_format": "auto",
    "logits_processors": [],
    "logprobs_mode": "processed_logprobs",
    "masked_token_ids": None,
    "override_generation_config": {},
    "quantization": None,
    "revision": None,
    "speculative_config": None,
    "watermark_config": None,
}
CONFIG_KEYS = {
    "data_parallel_size": "sampling_gpus",
    "dtype": "dtype",
    "enable_lora": "lora",
    "max_lora_rank": "lora",
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_concurrent_sequences",
    "model": "model_name",
    "seed": "seed",
    "tensor_parallel_size": "sampling_tp_size",
    "trust_remote_code": "trust_remote_code",
}


def _is_tuning(key: str, value: Any) -> bool:
    if key == "compilation_config":
        return isinstance(value, Mapping) and value.keys() <= COMPILATION_KEYS
    return key in VLLM_TUNING


def tuning(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of vLLM's arguments that can be passed on to it."""
    return {key: value for key, value in arguments.items() if value is not None and _is_tuning(key, value)}


def check_vllm_options(options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if key in CONFIG_KEYS:
            raise ConfigError(f"sampler_options.{key} is decided by the config. Set {CONFIG_KEYS[key]}.")
        if key in ONLY_VALUES:
            if value not in (None, ONLY_VALUES[key]):
                raise ConfigError(
                    f"sampler_options.{key}={value!r} would give log-probs that are not the policy's. "
                    "Leave it out."
                )
        elif key not in VLLM_TUNING:
            raise ConfigError(
                f"sampler_options.{key} is not among the arguments of vLLM that change only speed and "
                f"memory. {suggest(key, VLLM_TUNING)}"
            )
        elif value is not None and not _is_tuning(key, value):
            raise ConfigError(
                f"sampler_options.{key}={value!r} must be a mapping with no keys but "
                f"{', '.join(sorted(COMPILATION_KEYS))}."
            )
