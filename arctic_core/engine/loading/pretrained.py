"""Loads a stock transformers model and reads the facts that the engine needs from its config."""

import copy
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.model_files import DEFAULT_MAX_SEQ_LEN, LENGTH_KEYS, position_limit, rope_blocks
from arctic_core.api.pictures import require_vision_extra
from arctic_core.engine.loading.source import Source
from arctic_core.engine.loading.stored_weights import StoredWeights, quantization
from arctic_core.errors import ArcticError, ModelError
from arctic_core.folders import ADAPTER_CONFIG


@contextmanager
def as_model_error(config: ArcticRLClientConfig) -> Iterator[None]:
    try:
        yield
    except ArcticError:
        raise
    except Exception as error:
        raise ModelError(
            f"Cannot load model_name={config.model_name!r}. Give the Hugging Face id or folder of a causal "
            f"language model. transformers said: {error}"
        ) from error


def _refuse_adapter(name: str, *, ask_the_hub: bool) -> None:
    """Beside a whole model, transformers would apply it unasked and freeze the rest."""
    if os.path.isdir(name):
        found = os.path.exists(os.path.join(name, ADAPTER_CONFIG))
    else:
        try:
            huggingface_hub.hf_hub_download(name, ADAPTER_CONFIG, local_files_only=not ask_the_hub)
            found = True
        except (OSError, ValueError, EntryNotFoundError):
            found = False
    if found:
        raise ModelError(
            f"model_name={name!r} holds a peft adapter. Give it as lora.adapter_path, and the model that "
            f"it was trained on, which its {ADAPTER_CONFIG} names, as model_name."
        )


def load_architecture(config: ArcticRLClientConfig) -> Any:
    """The model's config. Refuses what can be refused before any weights are read."""
    with as_model_error(config):
        try:
            architecture = AutoConfig.from_pretrained(
                config.model_name, trust_remote_code=config.trust_remote_code
            )
        except (OSError, ValueError):
            _refuse_adapter(config.model_name, ask_the_hub=True)
            raise
        _refuse_adapter(config.model_name, ask_the_hub=False)
        quantization(Source.of(config.model_name))
    if config.images:
        require_vision_extra()
        if getattr(architecture, "image_token_id", None) is None:
            raise ModelError(
                f"model_name={config.model_name!r} takes no images. Use a vision-language model, or set "
                "images=False for this one."
            )
    return architecture


def find_source(config: ArcticRLClientConfig) -> Source:
    with as_model_error(config):
        return Source.of(config.model_name)


def _auto_class(architecture: Any, *, whole: bool) -> Any:
    """`AutoModelForCausalLM` takes only the text part of some multimodal models, and refuses others."""
    if "AutoModelForCausalLM" in (getattr(architecture, "auto_map", None) or ()):
        return AutoModelForCausalLM
    kind = type(architecture)
    if whole or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        is_multimodal = architecture.get_text_config() is not architecture
        if is_multimodal and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    return AutoModelForCausalLM


def meta_model(config: ArcticRLClientConfig, architecture: Any, *, whole: bool) -> Any:
    return _without_weights(_auto_class(architecture, whole=whole), config, architecture)


def _without_weights(auto_class: Any, config: ArcticRLClientConfig, architecture: Any) -> Any:
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(architecture), trust_remote_code=config.trust_remote_code)


def meta_text_model(architecture: Any) -> Any | None:
    """The text-only class of a multimodal model, if it has one, without weights."""
    text = copy.deepcopy(architecture.get_text_config())
    if type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(text)


def _loading_options(architecture: Any, dtype: torch.dtype) -> dict[str, Any]:
    # transformers' SDPA path silently leaves out the cap on attention scores.
    capped = getattr(architecture.get_text_config(), "attn_logit_softcapping", None)
    return {"dtype": dtype, "attn_implementation": "eager" if capped else None, "output_loading_info": True}


def refuse_missing(config: ArcticRLClientConfig, missing: Iterable[str]) -> None:
    if names := sorted(missing):
        raise ModelError(
            f"model_name={config.model_name!r} has no weights for {', '.join(names[:5])}, which would start "
            "out random. Use a complete causal language model."
        )


def load_module(
    config: ArcticRLClientConfig, dtype: torch.dtype, *, whole: bool = False, deferred: bool = False
) -> Any:
    """`whole` asks for a multimodal checkpoint's own class, once its text part is known to be complete."""
    architecture = load_architecture(config)
    with as_model_error(config):
        auto_class = _auto_class(architecture, whole=whole or config.images)
        module, missing = load_as(auto_class, config, architecture, dtype, deferred=deferred)
    if not whole:
        refuse_missing(config, missing)
    return module


def load_as(
    auto_class: Any, config: ArcticRLClientConfig, architecture: Any, dtype: torch.dtype, *, deferred: bool
) -> tuple[Any, list[str]]:
    """The model, and the weights that its files lack. `deferred` leaves the others unread."""
    source, options = find_source(config), _loading_options(architecture, dtype)
    if deferred or quantization(source):
        stored = StoredWeights(source)
        read = stored.deferred if deferred else stored.__getitem__
        tensors = {name: read(name).to(dtype) if stored.is_quantized(name) else read(name) for name in stored}
        module, report = _from_tensors(auto_class, config, architecture, tensors, options)
        if generation := source.first_of("generation_config.json"):
            module.generation_config = GenerationConfig.from_pretrained(generation.parent)
    else:
        # Given no config, some releases drop `dtype` when they take a multimodal model's text part.
        module, report = auto_class.from_pretrained(
            config.model_name, config=architecture, trust_remote_code=config.trust_remote_code, **options
        )
        StoredWeights(source)  # which refuses quantized weights that the config does not declare
    # Dropout stays off in training too: it would move the ratio from 1 before any update.
    return (module.float() if dtype == torch.float32 else module).eval(), list(report["missing_keys"])


def _from_tensors(
    auto_class: Any, config: ArcticRLClientConfig, architecture: Any, tensors: Any, options: dict[str, Any]
) -> Any:
    for each in (architecture, architecture.get_text_config()):
        vars(each).pop("quantization_config", None)
    empty = _without_weights(auto_class, config, architecture)
    own = architecture if type(empty.config) is type(architecture) else architecture.get_text_config()
    return type(empty).from_pretrained(None, config=own, state_dict=tensors, **options)


def load_tokenizer(config: ArcticRLClientConfig) -> Any | None:
    """None if the model comes without one. (transformers would make up an empty one.)"""
    if not find_source(config).first_of("tokenizer_config.json", "tokenizer.json"):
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


def _config_values(architecture: Any) -> dict[str, Any]:
    """By attribute, because a config class may keep these under names of its own."""
    return {key: getattr(architecture, key, None) for key in (*LENGTH_KEYS, "rope_parameters")}


def max_seq_len(config: ArcticRLClientConfig, architecture: Any) -> int:
    limit = position_limit(_config_values(architecture))
    if limit is None:
        return config.max_seq_len or DEFAULT_MAX_SEQ_LEN
    config.check_max_seq_len(limit)
    return config.max_seq_len or limit


def rope_switch_length(architecture: Any) -> int | None:
    """The length past which LongRoPE encodes every position of the whole batch differently."""
    blocks = rope_blocks(_config_values(architecture), "longrope")
    return int(blocks[0]["original_max_position_embeddings"]) if blocks else None
