"""Tells `arctic-rl run` how to launch verl. Only `client_config` imports verl."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from arctic_core import ArcticRLClientConfig, ConfigError, Framework, hookimpl
from arctic_plugins.adapter.dotted_keys import check_task_is_used, recipe_values, with_task_text
from arctic_plugins.verl import commands, entry_points, keys
from arctic_plugins.verl.sft.launcher import ENTRY_POINT as SFT

SOURCE_KEYS = ("data.train_files", "data.val_files")


@hookimpl
def arctic_rl_frameworks() -> list[Framework]:
    return [
        Framework(
            "verl",
            Path(str(files("arctic_recipes") / "verl")),
            command,
            client_config=client_config,
            explain=keys.explain,
            fresh=entry_points.FRESH,
            entry_points=[SFT, entry_points.PPO, entry_points.REFUSED],
        )
    ]


def command(settings: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    """Settings become overrides rather than a config file, because Hydra checks only overrides' keys."""
    defaults = keys.verl_defaults()
    replaced = set(map(keys.key_of, overrides))
    own = [
        f"{key}={_typed(key, value, defaults[key]) if key in defaults else _literal(value)}"
        for key, value in recipe_values(settings).items()
        if key.lstrip("+") not in replaced
    ]
    arguments = [*own, *map(_with_quoted_source, with_task_text(settings, overrides, _literal))]
    check_task_is_used(arguments, *SOURCE_KEYS, "data.custom_cls.path")
    return [sys.executable, "-m", entry_points.MAIN, "--config-name", commands.OUR_CONFIG, *arguments]


def client_config(settings: Mapping[str, Any], overrides: Sequence[str]) -> ArcticRLClientConfig:
    return entry_points.check_ppo(command(settings, overrides)[3:], config_only=False)


@cache
def _textual_keys() -> dict[str, bool]:
    """For each of verl's keys, whether it takes text. Where there is no default, only the name shows that."""
    return {
        key: bool(re.search(r"(name|path|dir|files?)$", key))
        if default is None
        else isinstance(default, str) and not re.fullmatch(r"\$\{.*|[\d.e-]+", default)
        for key, default in keys.verl_defaults().items()
    }


def _typed(key: str, value: Any, default: Any) -> str:
    """verl takes values as they come, so that a quoted "false" would be true. Its defaults show the types."""
    if isinstance(value, bool) and isinstance(default, str) and _textual_keys()[key]:
        raise ConfigError(f"{key} takes text, and YAML reads its value as {value}. Put it in quotes.")
    if not isinstance(value, str) or _textual_keys()[key] or "${" in value:
        return _literal(value)
    if found := re.fullmatch(r"(?i)true|false|(-?)0*(\d+(\.\d*)?(e[-+]?\d+)?)", value.strip()):
        return found[1] + found[2] if found[2] else found[0]
    if isinstance(default, bool) and value.lower() in ("yes", "on", "no", "off"):
        return _literal(value.lower() in ("yes", "on"))
    # The rollout correction's thresholds are text such as 0.5_2.0.
    is_misspelt = re.fullmatch(r"[-+]?\d[\d\s,._':]*(e-?\d+|[%kM])?", value) and not key.endswith("threshold")
    if isinstance(default, bool) or is_misspelt:
        kind = "true or false" if isinstance(default, bool) else "a number such as 1000, 0.5 or 1e-5"
        raise ConfigError(f"{key} takes {kind}, and the recipe has {value!r}.")
    return _literal(value)


def _with_quoted_source(override: str) -> str:
    """One file's name needs no quotes, as in SkyRL."""
    key, _, text = override.partition("=")
    is_plain = key in SOURCE_KEYS and re.match(r"""[^["']""", text) and text != "null"
    return f"{key}={_literal(text)}" if is_plain else override


def _literal(value: Any) -> str:
    """The value in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_literal, value)) + "]"
    if value is None or isinstance(value, bool | int | float):
        return json.dumps(value).replace("Infinity", "inf")
    text = str(value)
    is_keyword = text.lower() in ("null", "true", "false", "inf", "nan")
    if re.fullmatch(r"[A-Za-z/][\w/:.-]*", text, re.ASCII) and not is_keyword:
        return text
    # Inside quotes, backslashes are special only before a quote.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + (match[2] and '\\"'), text) + '"'
