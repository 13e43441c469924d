"""Tells `arctic-rl run -- COMMAND` about verl's SFT programs. Only `check` imports verl."""

import re
import sys
import warnings
from dataclasses import replace

from arctic_core import ArcticRLClientConfig, EntryPoint, Launch
from arctic_plugins.adapter.programs import hosted_program, program_source
from arctic_plugins.verl.commands import SELECTOR, Command
from arctic_plugins.verl.sft import TRAINERS

HOST = "arctic_plugins.verl.sft"


def matches(launch: Launch) -> bool:
    if launch.is_module and launch.target.partition(".")[0] in ("verl", "arctic_plugins"):
        return launch.target in (HOST, *TRAINERS)
    if re.search(r"\bverl/trainer/sft_trainer(_ray)?\.py$", launch.target):
        return True
    imports = r"^\s*(from|import) verl\.trainer(\.| import .*\b)sft_trainer(_ray)?\b"
    return bool(re.search(imports, program_source(launch), re.MULTILINE))


def program(launch: Launch) -> Launch:
    """With arguments that Hydra takes: its options first, and our keys as additions to the config."""
    launch = hosted_program(launch, HOST, TRAINERS[0])
    given = Command.parse(launch.arguments)
    overrides = [
        re.sub(r"^\+*(?=remote_backend\.)", "++", each)
        for each in given.overrides
        if each.lstrip("+") != SELECTOR.lstrip("+")  # which would add the RL trainer's defaults
    ]
    if launch.num_processes:
        overrides += ["trainer.nnodes=1", f"trainer.n_gpus_per_node={launch.num_processes}"]
    return replace(launch, arguments=replace(given, overrides=overrides).arguments, num_processes=None)


def command(launch: Launch) -> list[str]:
    return [sys.executable, "-m", HOST, *program(launch).command[1:]]


def check(launch: Launch, config_only: bool) -> ArcticRLClientConfig:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of every training engine that is not installed, and of its settings
        from arctic_plugins.verl.sft import host

        return host.check(program(launch), config_only=config_only)


ENTRY_POINT = EntryPoint(matches, command, check, fresh=["trainer.resume_mode=disable"])
