"""Loads a stock transformers model and reads the facts that the engine needs from its config."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file

from arctic_core.config import ArcticRLClientConfig
from arctic_core.errors import ModelError

# For models whose config states no limit.
DEFAULT_MAX_SEQ_LEN = 8192


@contextmanager
def _naming_the_model(config: ArcticRLClientConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ModelError(
            f"Cannot load model_name={config.model_name!r}. Give the Hugging Face id or folder of a causal "
            f"language model. transformers said: {error}"
        ) from error


def load_architecture(config: ArcticRLClientConfig) -> Any:
    with _naming_the_model(config):
        return AutoConfig.from_pretrained(config.model_name, trust_remote_code=config.trust_remote_code)


def load_module(config: ArcticRLClientConfig, dtype: torch.dtype) -> Any:
    name = config.model_name
    # transformers' SDPA path silently leaves out the cap on attention scores.
    capped = getattr(load_architecture(config).get_text_config(), "attn_logit_softcapping", None)
    with _naming_the_model(config):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=dtype,
            trust_remote_code=config.trust_remote_code,
            attn_implementation="eager" if capped else None,
            output_loading_info=True,
        )
    module, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"model_name={name!r} has no weights for {', '.join(missing[:5])}, which would start out "
            "random. Use a complete causal language model."
        )
    # Dropout stays off in training too: it would move the ratio from 1 before any update.
    return module.eval()


def load_tokenizer(config: ArcticRLClientConfig) -> Any | None:
    """None if the model comes without one. (transformers would make up an empty one.)"""
    files = ("tokenizer_config.json", "tokenizer.json")
    if not any(
        cached_file(config.model_name, file, _raise_exceptions_for_missing_entries=False) for file in files
    ):
        return None
    try:
        return AutoTokenizer.from_pretrained(config.model_name, trust_remote_code=config.trust_remote_code)
    except Exception as error:
        raise ModelError(f"Cannot load the tokenizer of model_name={config.model_name!r}: {error}") from error


def eos_token_ids(module: Any, tokenizer: Any | None) -> frozenset[int]:
    """Chat models often list their end-of-turn token in only one of three places."""
    ids: set[int] = set()
    for source in (getattr(module, "generation_config", None), module.config.get_text_config(), tokenizer):
        found = getattr(source, "eos_token_id", None)
        ids.update([found] if isinstance(found, int) else found or ())
    return frozenset(ids)


def max_seq_len(config: ArcticRLClientConfig, architecture: Any) -> int:
    limit = getattr(architecture, "max_position_embeddings", None) or getattr(architecture, "max_seq_len", 0)
    if not limit or limit < 0:
        return config.max_seq_len or DEFAULT_MAX_SEQ_LEN
    config.check_max_seq_len(limit)
    return int(config.max_seq_len or limit)


def rope_switch_length(architecture: Any) -> int | None:
    """The length past which LongRoPE encodes every position of the whole batch differently."""
    parameters = getattr(architecture, "rope_parameters", None) or {}
    for rope in (parameters, *parameters.values()):
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
    return None
