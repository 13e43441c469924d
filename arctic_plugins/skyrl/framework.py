"""Tells `arctic-rl run` how to launch SkyRL. Nothing here imports SkyRL."""

import json
import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from arctic_core import Framework, hookimpl
from arctic_plugins.recipe_keys import flatten
from arctic_plugins.skyrl.version import require_skyrl

ENTRY_POINT_KEY = "trainer.override_entrypoint"


@hookimpl
def arctic_rl_frameworks() -> list[Framework]:
    return [Framework("skyrl", Path(str(files("arctic_recipes") / "skyrl")), command, starts_ray=False)]


def command(settings: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    require_skyrl()
    chosen = {ENTRY_POINT_KEY: "arctic_plugins.skyrl"}
    for key, value in flatten(settings):
        text = json.dumps(value, ensure_ascii=False, default=str).replace(
            "Infinity", ".inf", isinstance(value, float)
        )
        chosen[key.lstrip("+")] = value if key == ENTRY_POINT_KEY else text
    # SkyRL needs no "+" before a key of the block, and refuses one.
    chosen |= {key.lstrip("+"): text for key, _, text in (each.partition("=") for each in overrides)}
    return [sys.executable, "-m", "skyrl.train.entrypoints.main_base", *map("=".join, chosen.items())]
