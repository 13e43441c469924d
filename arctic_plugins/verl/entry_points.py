"""verl's training programs, as `arctic-rl run -- COMMAND` finds them. Only a check imports verl."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NoReturn

from arctic_core import ArcticRLClientConfig, ConfigError, EntryPoint, Launch
from arctic_plugins.verl import commands, keys

MAIN = "verl.trainer.main_ppo"
FRESH = ["trainer.resume_mode=disable"]
# These train or sample on verl's own engines.
OTHER_PROGRAMS = (
    "verl.experimental.",
    "verl.trainer.main_ppo_",
    "verl.trainer.main_generation",
    "verl_mlite",
)


def _module(launch: Launch) -> str:
    """Also of a script that is given by its path in verl's folder."""
    parts = PurePath(launch.target.removesuffix(".py")).parts
    starts = [index for index, part in enumerate(parts) if part == "verl"]
    return ".".join(parts[starts[-1] :]) if starts and not launch.is_module else launch.target


def _command(launch: Launch) -> list[str]:
    command = commands.for_ppo(commands.Command.parse(launch.arguments))
    return replace(launch, arguments=command.arguments).command


def check_ppo(arguments: Sequence[str], config_only: bool) -> ArcticRLClientConfig:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of every training engine that is not installed
        from arctic_plugins.verl.check import check

        return check(commands.for_ppo(commands.Command.parse(arguments)), config_only=config_only)


def _is_another_trainer(launch: Launch) -> bool:
    """A program of the user's own shows itself by verl's keys. One that selects us is left to run."""
    command = commands.Command.parse(launch.arguments)
    has_keys = any(keys.key_of(each).startswith("actor_rollout_ref.") for each in command.overrides)
    return _module(launch).startswith(OTHER_PROGRAMS) or (has_keys and not command.names_us)


def _refuse(launch: Launch, *_: Any) -> NoReturn:
    from arctic_plugins.verl import modes  # which needs OmegaConf

    if (module := _module(launch)).startswith("verl.experimental."):
        remedy = f"Instead, {modes.EXPERIMENTAL_REMEDY}."
    elif module.startswith(OTHER_PROGRAMS):
        remedy = f"Train with {MAIN} or verl.trainer.sft_trainer."
    else:
        remedy = f"Run {MAIN}. If the program only wraps its V1 trainer, add {commands.SELECTOR} instead."
    raise ConfigError(
        f"The Arctic backend cannot take {module}, which would run verl's own engines. {remedy}"
    )


PPO = EntryPoint(
    lambda launch: _module(launch) == MAIN,
    _command,
    lambda launch, config_only: check_ppo(launch.arguments, config_only),
    FRESH,
)
REFUSED = EntryPoint(_is_another_trainer, _refuse, _refuse)
