"""Runs an SFT program of verl's, unedited, as one process: to train, or only as far as its settings."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow.dataset
import torch.distributed as dist
from omegaconf import DictConfig

from arctic_core import ArcticRLClientConfig, ConfigError, Launch
from arctic_plugins.adapter import programs, supervised
from arctic_plugins.verl.sft import TRAINERS, upstream
from arctic_plugins.verl.sft.trainer import ArcticRaySFTTrainer, ArcticSFTTrainer, OnBackend

ROWS_TO_READ = 8
# With these, Hydra makes no folder and leaves the logging as it is.
WITHOUT_TRACES = (
    *("hydra.run.dir=.", "hydra.output_subdir=null"),
    *("hydra/job_logging=none", "hydra/hydra_logging=none"),
)


@contextmanager
def _on_backend() -> Iterator[None]:
    def leave_group() -> None:
        if dist.is_initialized():
            dist.destroy_process_group()

    def start_group(*_: Any, **__: Any) -> tuple[int, int, int]:
        """verl's loop asks torch for its rank and waits at barriers, so it needs a group of one."""
        with patch.dict(os.environ, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)):
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        resources.callback(leave_group)
        return 0, 0, 1

    with (
        ExitStack() as resources,
        patch.object(OnBackend, "resources", resources, create=True),
        upstream.replacing(ArcticSFTTrainer, ArcticRaySFTTrainer, start_group),
    ):
        yield


def run(launch: Launch) -> None:
    with _on_backend():
        programs.execute(launch, TRAINERS)


def check(launch: Launch, *, config_only: bool) -> ArcticRLClientConfig:
    def stop(trainer: OnBackend, config: DictConfig, *_: Any, **__: Any) -> None:
        checked = trainer.check(config, config_only=config_only)
        if config_only:
            supervised.refuse_vision_model("model.path", config.model.path)
        elif not config.data.custom_cls.path:
            _check_files(config.data)
        raise programs.Checked(checked)

    with patch.object(OnBackend, "__init__", stop), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        return programs.until_checked(replace(launch, arguments=[*launch.arguments, *WITHOUT_TRACES]), run)


def _check_files(data: DictConfig) -> None:
    for key in ("train_files", "val_files"):
        for name in [data[key]] if isinstance(data[key], str) else data[key] or ():
            if "://" in name:
                continue
            if not (file := Path(name).expanduser()).exists():
                raise ConfigError(f"data.{key} has {name}, which does not exist.")
            rows = pyarrow.dataset.dataset(file).head(ROWS_TO_READ).to_pydict()
            if data.messages_key not in rows:
                raise ConfigError(f"{name} has no column {data.messages_key!r}. Set data.messages_key.")
            for column in (data.get("image_key", "images"), data.get("video_key", "videos")):
                supervised.refuse_images(any(rows.get(column, ())))
