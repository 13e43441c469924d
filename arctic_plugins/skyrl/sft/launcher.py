"""Tells `arctic-rl run -- COMMAND` about SkyRL's SFT programs. Only `check` imports SkyRL."""

import re
import sys

from arctic_core import ArcticRLClientConfig, EntryPoint, Launch
from arctic_plugins.adapter.programs import hosted_program, program_source
from arctic_plugins.skyrl.version import require_skyrl

HOST, MAIN_SFT = "arctic_plugins.skyrl.sft", "skyrl.train.main_sft"
# Not the trainer's module, whose functions a script that prepares data may import.
TRAINING_CODE = r"\bSFTTrainer\s*[(),]|\b(build_skyrl_config_for_sft|sft_entrypoint)\b|\.main_sft import"


def matches(launch: Launch) -> bool:
    if launch.is_module and launch.target.partition(".")[0] in ("skyrl", "arctic_plugins"):
        return launch.target in (HOST, MAIN_SFT)
    source = program_source(launch)
    return "skyrl" in source and bool(re.search(TRAINING_CODE, source))


def program(launch: Launch) -> Launch:
    require_skyrl()
    return hosted_program(launch, HOST, MAIN_SFT)


def command(launch: Launch) -> list[str]:
    return [sys.executable, "-m", HOST, *program(launch).command[1:]]


def check(launch: Launch, config_only: bool) -> ArcticRLClientConfig:
    own = program(launch)
    from arctic_plugins.skyrl.sft import program as hosted

    return hosted.check(own, config_only=config_only)


ENTRY_POINT = EntryPoint(matches, command, check, fresh=["resume_from=null"])
