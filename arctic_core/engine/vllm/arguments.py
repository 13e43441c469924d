"""What vLLM can do for us, and the config as its engine arguments."""

from typing import Any

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Feature
from arctic_core.api.outputs import MAX_TOP_K
from arctic_core.api.vllm_options import tuning

# vLLM reports one kind of log-prob for the whole engine, so `UNFILTERED_LOGPROBS` is not among these.
FEATURES = frozenset(
    {
        Feature.SAMPLING_TEMPERATURE,
        Feature.FILTERED_LOGPROBS,
        Feature.LORA,
        Feature.IN_FLIGHT_SYNC,
        Feature.PENALTIES,
        Feature.TOP_LOGPROBS,
        Feature.IMAGES,
    }
)
# vLLM would take nearly all. A sync needs room beside it, and so does a trainer that is asleep.
GPU_SHARE_ALONE, GPU_SHARE_COLOCATED = 0.85, 0.7
BLOCK_TOKENS = 32
# Images come processed, so its cache of the processor's work would only take memory.
WITH_IMAGES = {"mm_processor_cache_gb": 0, "limit_mm_per_prompt": {"video": 0, "audio": 0}}


def engine_arguments(config: ArcticRLClientConfig, dtype: str, max_seq_len: int) -> dict[str, Any]:
    """The arguments of vLLM's `EngineArgs`, apart from the model's folder, its device and its adapter."""
    defaults: dict[str, Any] = {
        "gpu_memory_utilization": GPU_SHARE_COLOCATED if config.colocate else GPU_SHARE_ALONE,
        "disable_log_stats": True,
    }
    chosen = tuning(config.sampler_options)
    if config.max_cache_tokens:
        size = chosen.setdefault("block_size", BLOCK_TOKENS)
        # vLLM keeps one block empty.
        defaults["num_gpu_blocks_override"] = -(-config.max_cache_tokens // size) + 1
    return {
        **defaults,
        **chosen,
        "dtype": dtype,
        "max_model_len": max_seq_len,
        "max_num_seqs": config.max_concurrent_sequences,
        "seed": config.seed % 2**32,
        "trust_remote_code": config.trust_remote_code,
        "tensor_parallel_size": config.sampling_tp_size,
        "distributed_executor_backend": "external_launcher",
        "logprobs_mode": "processed_logprobs",
        "max_logprobs": MAX_TOP_K,
        "generation_config": "vllm",
        "skip_tokenizer_init": not config.images,
        "language_model_only": not config.images,
        **(WITH_IMAGES if config.images else {}),
        "use_tqdm_on_load": False,
    }
