"""Tells `arctic-rl run` how to launch SkyRL. Only `client_config` imports SkyRL."""

import importlib
import json
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from arctic_core import ArcticRLClientConfig, Framework, hookimpl
from arctic_plugins.adapter.dotted_keys import check_task_is_used, recipe_values, with_task_text
from arctic_plugins.skyrl.version import ENTRY_POINT_KEY, require_skyrl


@hookimpl
def arctic_rl_frameworks() -> list[Framework]:
    return [
        Framework(
            "skyrl",
            Path(str(files("arctic_recipes") / "skyrl")),
            command,
            starts_ray=False,
            client_config=client_config,
            fresh=["trainer.resume_mode=none"],
        )
    ]


def command(settings: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    require_skyrl()
    chosen = {ENTRY_POINT_KEY: "arctic_plugins.skyrl"}
    for key, value in recipe_values(settings).items():
        chosen[key.lstrip("+")] = value if key == ENTRY_POINT_KEY else _literal(value)
    overrides = with_task_text(settings, overrides, _literal)
    # SkyRL needs no "+" before a key of the block, and refuses one.
    chosen |= {key.lstrip("+"): text for key, _, text in (each.partition("=") for each in overrides)}
    arguments = list(map("=".join, chosen.items()))
    check_task_is_used(arguments, "data.train_data", "data.val_data", "environment.env_class")
    return [sys.executable, "-m", "skyrl.train.entrypoints.main_base", *arguments]


def client_config(settings: Mapping[str, Any], overrides: Sequence[str]) -> ArcticRLClientConfig:
    arguments = command(settings, overrides)[3:]
    entry_point = arguments[0].partition("=")[2]
    importlib.import_module(entry_point)  # which may register the recipe's loss
    from arctic_plugins.skyrl import settings as skyrl_settings
    from arctic_plugins.skyrl.overrides import parse_overrides
    from arctic_plugins.skyrl.problems import check_task

    cfg = parse_overrides(arguments)
    skyrl_settings.prepare(cfg)
    skyrl_settings.fit_placement(cfg)
    check_task(cfg)
    return skyrl_settings.client_config(cfg, cfg.remote_backend)


def _literal(value: Any) -> str:
    """The value as YAML, which is JSON but for infinity and some characters that it takes only escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float):
        return text.replace("Infinity", ".inf").replace("NaN", ".nan")
    return re.sub(r"[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
