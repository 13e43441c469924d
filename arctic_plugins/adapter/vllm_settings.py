"""Reads settings that were written for vLLM, as both frameworks and old programs give them."""

from collections.abc import Collection, Mapping
from typing import Any

from arctic_core import ArcticRLClientConfig, ConfigError, InputError, SamplingParams
from arctic_plugins.adapter import remote_backend

ENGINE_KEYS = {"max_model_len": "max_seq_len", "max_num_seqs": "max_concurrent_sequences"}
# Engine arguments that change what is sampled, with the values that we can honour.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "disable_sliding_window": (False,),
    "dtype": ("auto", "bfloat16", "float32"),
    "enable_lora": (False,),
    "hf_config_path": (),
    "hf_overrides": ({},),
    "kv_cache_dtype": ("auto",),
    "logits_processors": ([],),
    "logprobs_mode": ("processed_logprobs",),
    "model": (),
    "override_generation_config": ({},),
    "quantization": (),
    "revision": (),
    "rope_parameters": (),
    "rope_scaling": (),
    "rope_theta": (),
    "tokenizer": (),
}


def sampling_params(given: Mapping[str, Any], tokens_left: int) -> SamplingParams:
    """As in vLLM, a reply that would not fit in `tokens_left` tokens is cut short."""
    values = {key: value for key, value in given.items() if value is not None}
    if values.pop("logprobs", 0) > 1:
        raise InputError(f"logprobs={given['logprobs']}, but only the sampled token's is known. Use 0 or 1.")
    limit = max(1, min(values.get("max_tokens", tokens_left), tokens_left))
    values |= {"max_tokens": limit, "min_tokens": min(values.get("min_tokens", 0), limit)}
    return SamplingParams(**{"logprobs_mode": "processed", **values})


def _is_option(key: str, value: Any) -> bool:
    try:
        ArcticRLClientConfig(model_name="any", sampler_options={key: value})
    except ConfigError:
        return False
    return value is not None


def sampler_options(
    block: Mapping[str, Any], given: Mapping[str, Any], defaults: Mapping[str, Any], extra: Mapping[str, Any]
) -> dict[str, Any]:
    """What a recipe has changed of its framework's `defaults`, and its `extra` arguments for vLLM.

    The defaults stay behind: they are for the framework's own placement, and would override a server's.
    """
    if block.get("backend") not in (None, "onprem", "local") or block.get("sampler") not in (
        None,
        "auto",
        "vllm",
    ):
        return {}
    changed = {key: given[key] for key, usual in defaults.items() if given.get(key, usual) != usual}
    return {key: value for key, value in {**changed, **extra}.items() if _is_option(key, value)}


def engine_settings(
    name: str, given: Mapping[str, Any], passed_on: Collection[str] = ()
) -> tuple[dict[str, Any], list[str]]:
    """The client's settings, and the keys that have no effect."""
    remote_backend.refuse(remote_backend.unsupported(SUPPORTED, given.get, f"{name}."))
    settings = {ours: given[theirs] for theirs, ours in ENGINE_KEYS.items() if given.get(theirs)}
    if given.get("dtype") == "float32":
        settings["dtype"] = "float32"
    return settings, [f"{name}.{key}" for key in given if key not in (*ENGINE_KEYS, *settings, *passed_on)]
