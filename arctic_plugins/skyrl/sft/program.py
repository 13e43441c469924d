"""An SFT program, SkyRL's or a user's, whose `SFTTrainer` is ours."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from omegaconf import OmegaConf
from skyrl.train.config.sft_config import SFTConfig
from skyrl.train.sft_trainer import SFTTrainer

from arctic_core import ArcticRLClientConfig, ConfigError, Launch
from arctic_plugins.adapter import programs, supervised
from arctic_plugins.skyrl import host
from arctic_plugins.skyrl.overrides import parse_typed
from arctic_plugins.skyrl.sft.trainer import ArcticSFTTrainer
from arctic_plugins.skyrl.version import split_arguments

SOURCE_KEYS = (
    "train_datasets",
    "eval_datasets",
    "pretokenized_dataset_paths",
    "eval_pretokenized_dataset_paths",
)


@contextmanager
def _on_backend(launch: Launch) -> Iterator[Launch]:
    """Yields the launch without our keys, which SkyRL's parser would refuse."""
    theirs, ours = split_arguments(launch.arguments)
    blocks: Any = OmegaConf.to_container(OmegaConf.from_dotlist(ours), resolve=True)
    if "task" in blocks:
        raise ConfigError("The task block is for RL. Give SFT its examples in train_datasets.")
    parse = inspect.unwrap(vars(SFTConfig)["from_cli_overrides"])

    def from_cli_overrides(kind: Any, args: Any) -> Any:
        return parse(kind, args) if isinstance(args, dict) else parse_typed(kind, args, parse)

    with (
        ExitStack() as resources,
        patch.multiple(
            ArcticSFTTrainer,
            create=True,
            resources=resources,
            remote_backend=blocks.get("remote_backend", {}),
        ),
        patch.object(SFTConfig, "from_cli_overrides", classmethod(from_cli_overrides)),
        host.replaced(SFTTrainer, ArcticSFTTrainer),
    ):
        yield replace(launch, arguments=theirs)


def run(launch: Launch) -> None:
    with _on_backend(launch) as own:
        host.run(own)


def check(launch: Launch, *, config_only: bool) -> ArcticRLClientConfig:
    check_settings = ArcticSFTTrainer.check

    def stop(trainer: ArcticSFTTrainer) -> None:
        checked, sft = check_settings(trainer), trainer.sft_cfg
        if not (sft.language_model_only or sft.dummy_run_full_ctx):
            supervised.refuse_vision_model("model.path", sft.model.path)
        if not config_only:
            _check_folders(sft)
        raise programs.Checked(checked)

    with _on_backend(launch) as own, patch.object(ArcticSFTTrainer, "check", stop):
        return host.check(own, only_config=config_only)


def _check_folders(sft: Any) -> None:
    """Any other source is a data set on the hub."""
    for key in SOURCE_KEYS:
        for source in getattr(sft, key) or ():
            if source.startswith(("/", ".")) and not Path(source).exists():
                raise ConfigError(f"{key} has {source}, which does not exist.")
