"""Tells `arctic-rl run` how to launch SkyRL. Only the checks import SkyRL."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from arctic_core import (
    ArcticRLClientConfig,
    ConfigError,
    EntryPoint,
    Framework,
    Launch,
    create_arctic_rl_client,
    hookimpl,
)
from arctic_plugins.adapter.dotted_keys import check_task_is_used, recipe_values, with_task_text
from arctic_plugins.adapter.programs import Checked, hosted_program, program_source
from arctic_plugins.skyrl.sft.launcher import ENTRY_POINT as SFT
from arctic_plugins.skyrl.version import (
    ENTRY_POINT_KEY,
    MAIN_BASE,
    require_skyrl,
    split_arguments,
)

HOST = "arctic_plugins.skyrl"
FRESH = ["trainer.resume_mode=none"]
TRAINING_MODULES = (MAIN_BASE, "skyrl.train.entrypoints.main_opd")
# No other framework has these.
TRAINING_KEYS = ("data.train_data=", "environment.env_class=", "trainer.algorithm.")


@hookimpl
def arctic_rl_frameworks() -> list[Framework]:
    return [
        Framework(
            "skyrl",
            Path(str(files("arctic_recipes") / "skyrl")),
            command,
            starts_ray=False,
            client_config=client_config,
            fresh=FRESH,
            entry_points=[
                SFT,
                EntryPoint(is_merged_integration, integration_command, check_integration, FRESH),
                EntryPoint(is_training_program, hosted_command, check_program, FRESH),
            ],
        )
    ]


def command(settings: Mapping[str, Any], overrides: Sequence[str]) -> list[str]:
    require_skyrl()
    chosen = {ENTRY_POINT_KEY: HOST}
    for key, value in recipe_values(settings).items():
        chosen[key.lstrip("+")] = value if key == ENTRY_POINT_KEY else _literal(value)
    overrides = with_task_text(settings, overrides, _literal)
    # SkyRL needs no "+" before a key of the block, and refuses one.
    chosen |= {key.lstrip("+"): text for key, _, text in (each.partition("=") for each in overrides)}
    arguments = list(map("=".join, chosen.items()))
    check_task_is_used(arguments, "data.train_data", "data.val_data", "environment.env_class")
    return [sys.executable, "-m", MAIN_BASE, *arguments]


def client_config(settings: Mapping[str, Any], overrides: Sequence[str]) -> ArcticRLClientConfig:
    return check_program(Launch(MAIN_BASE, True, command(settings, overrides)[3:]), False)


def is_training_program(launch: Launch) -> bool:
    if launch.is_module and launch.target.partition(".")[0] in ("skyrl", "arctic_plugins"):
        return launch.target in (*TRAINING_MODULES, HOST)
    if any(argument.startswith(TRAINING_KEYS) for argument in launch.arguments):
        return True
    return bool(re.search(r"skyrl\.train\.entrypoints\.main_(base|opd)\b", program_source(launch)))


def hosted_command(launch: Launch) -> list[str]:
    require_skyrl()
    return [sys.executable, "-m", HOST, *users_program(launch).command[1:]]


def users_program(launch: Launch) -> Launch:
    """Also of a launch that is `python -m arctic_plugins.skyrl` already."""
    return hosted_program(launch, HOST, MAIN_BASE)


def check_program(launch: Launch, config_only: bool) -> ArcticRLClientConfig:
    require_skyrl()
    from arctic_plugins.skyrl import program

    return program.check(users_program(launch), only_config=config_only)


def is_merged_integration(launch: Launch) -> bool:
    """SkyRL's `integrations/arctic_rl`, which already creates a client of ours, through `arctic_platform`."""
    selects = rf"trainer\.arctic_rl[.=]|{ENTRY_POINT_KEY}=.*arctic_rl\.entrypoint$"
    return launch.target.endswith("arctic_rl.entrypoint") or any(
        re.match(selects, each) for each in launch.arguments
    )


def integration_command(launch: Launch) -> list[str]:
    require_skyrl()
    if ours := split_arguments(launch.arguments)[1]:
        raise ConfigError(
            f"SkyRL's integrations.arctic_rl does not take {ours[0].partition('=')[0]}. "
            "Choose its backend with the variable ARCTIC_RL_BACKEND, or leave out "
            f"{ENTRY_POINT_KEY} and the trainer.arctic_rl keys."
        )
    return launch.command


def check_integration(launch: Launch, config_only: bool) -> ArcticRLClientConfig:
    integration_command(launch)
    from arctic_plugins.skyrl import host

    def stop(config: ArcticRLClientConfig, *_: Any) -> None:
        raise Checked(config)

    with host.replaced(create_arctic_rl_client, stop, ("arctic_core", "arctic_plugins")):
        return host.check(launch, only_config=config_only)


def _literal(value: Any) -> str:
    """The value as YAML, which is JSON but for infinity and some characters that it takes only escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float):
        return text.replace("Infinity", ".inf").replace("NaN", ".nan")
    return re.sub(r"[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text)
