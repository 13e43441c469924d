"""What a model's files say of its length and size, read without transformers."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

# For models whose config states no limit.
DEFAULT_MAX_SEQ_LEN = 8192
LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


def _read(model_name: str, name: str) -> Any:
    file = Path(model_name, name)
    if not Path(model_name).is_dir():
        from huggingface_hub import hf_hub_download

        file = Path(hf_hub_download(model_name, name))
    return json.loads(file.read_bytes())


def weight_bytes(model_name: str) -> int:
    """The size of the stored weights. 0 for a model in one file, which is small, or if it cannot be read."""
    with suppress(Exception):  # the hub has many ways to say no
        return int(_read(model_name, "model.safetensors.index.json")["metadata"]["total_size"])
    return 0


def read_text_config(model_name: str) -> dict[str, Any]:
    """The config of a folder or Hugging Face id. In a multimodal model, the text part's keys win."""
    values: dict[str, Any] = _read(model_name, "config.json")
    return values | (values.get("text_config") or {})


def rope_blocks(text_config: Mapping[str, Any], kind: str) -> list[dict[str, Any]]:
    """The rotary settings of one kind. A config has one block, or one for each type of layer."""
    given = text_config.get("rope_scaling") or text_config.get("rope_parameters") or {}
    blocks = [block for block in (given, *given.values()) if isinstance(block, dict)]
    return [block for block in blocks if block.get("rope_type", block.get("type")) == kind]


def position_limit(text_config: Mapping[str, Any]) -> int | None:
    """The most tokens that the model takes in one row, or None if it states no limit."""
    stated = next(filter(None, map(text_config.get, LENGTH_KEYS)), 0)
    if stated <= 0:
        return None
    # Model cards tell users to add a YaRN block and to leave the stated length as it is.
    stretched = [
        (yarn.get("factor") or 1) * (yarn.get("original_max_position_embeddings") or stated)
        for yarn in rope_blocks(text_config, "yarn")
    ]
    return int(max([stated, *stretched]))


def model_position_limit(model_name: str) -> int | None:
    """The most tokens that a model takes in one row. None if it states no limit, or if this machine cannot
    read its config, which leaves it to the backend to find the model or report it missing."""
    try:
        return position_limit(read_text_config(model_name))
    except (OSError, ValueError):
        return None
