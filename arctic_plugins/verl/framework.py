"""Tells `arctic-rl run` how to launch verl. Nothing here imports verl."""

import importlib.util
import json
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from arctic_core import ConfigError, Framework, hookimpl
from arctic_plugins.recipe_keys import flatten


@hookimpl
def arctic_rl_frameworks() -> list[Framework]:
    return [Framework("verl", Path(str(files("arctic_recipes") / "verl")), command)]


def command(settings: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    """Settings become overrides rather than a config file, because Hydra checks only overrides' keys."""
    textual = _textual_keys()
    replaced = {override.partition("=")[0].lstrip("+~") for override in overrides}
    own = [
        # A number or switch that was saved in quotes is still one: to verl, "false" would be true.
        f"{key}={value if not textual.get(key, True) and _is_plain_scalar(value) else _literal(value)}"
        for key, value in flatten(settings)
        if key.lstrip("+") not in replaced
    ]
    return [sys.executable, "-m", "verl.trainer.main_ppo", "--config-name", "arctic_ppo", *own, *overrides]


def _textual_keys() -> dict[str, bool]:
    """For each of verl's keys, whether its default is text."""
    verl = importlib.util.find_spec("verl")
    if verl is None or verl.origin is None:
        raise ConfigError("verl is not installed. Install arctic-plugins[verl].")
    import yaml

    defaults = Path(verl.origin).parent / "trainer" / "config" / "_generated_ppo_trainer.yaml"
    return {key: isinstance(value, str) for key, value in flatten(yaml.safe_load(defaults.read_bytes()))}


def _is_plain_scalar(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"(?i)true|false|-?\d+(\.\d*)?(e-?\d+)?", value))


def _literal(value: Any) -> str:
    """The value in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_literal, value)) + "]"
    if value is None or isinstance(value, bool | int | float):
        return json.dumps(value).replace("Infinity", "inf")
    text = str(value)
    if re.fullmatch(r"[A-Za-z/][\w/:.-]*", text, re.ASCII) and text.lower() not in (
        "null",
        "true",
        "false",
        "inf",
        "nan",
    ):
        return text
    # Inside quotes, backslashes are special only before a quote.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + (match[2] and '\\"'), text) + '"'
