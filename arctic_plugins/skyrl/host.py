"""Runs a user's SkyRL program, unedited, in this process: to train, or only as far as its settings.

Such a program parses its config, starts Ray and hands the config to a Ray task, which builds the trainer.
Here the task runs in place, where the caller has put classes of ours in the place of SkyRL's.
"""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import ray
from skyrl.train.config.config import BaseConfig
from skyrl.train.utils import utils

from arctic_core import ArcticRLClientConfig, ConfigError, Launch
from arctic_plugins.adapter import remote_backend
from arctic_plugins.adapter.programs import execute, until_checked
from arctic_plugins.skyrl import upstream
from arctic_plugins.skyrl.version import MAIN_BASE

config_only = ContextVar("config_only", default=False)
"""True while a check may read no model, data or credentials."""


@dataclass(frozen=True)
class _Finished:
    """Stands for the reference that Ray returns for a task."""

    result: Any


@contextmanager
def replaced(original: Any, ours: Any, packages: tuple[str, ...] = ("skyrl",)) -> Iterator[None]:
    """Under each name that these packages have for it, and so for whoever imports it from now on."""

    def swap(old: Any, new: Any) -> None:
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in packages:
                names = vars(module)
                names.update({key: new for key, value in names.items() if value is old})

    swap(original, ours)
    try:
        yield
    finally:
        swap(ours, original)


def _has_config(arguments: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
    return any(isinstance(value, BaseConfig) for value in (*arguments, *keywords.values()))


@contextmanager
def _without_ray() -> Iterator[None]:
    """Only what the program's own code gives to Ray, from inside its entry task, still goes there."""
    get, depth = ray.get, 0

    def run_task(function: Any, arguments: Any, keywords: Any, runtime_env: Mapping[str, Any]) -> Any:
        nonlocal depth
        if depth or not _has_config(arguments, keywords):
            return None
        remote_backend.refuse(
            [
                f"the runtime_env's {key} of {function.__name__} (set it up before the run)"
                for key in runtime_env
                if key != "env_vars"
            ]
        )
        os.environ.update(runtime_env.get("env_vars", {}))
        depth += 1
        try:
            return _Finished(function(*arguments, **keywords))
        finally:
            depth -= 1

    def call_actor(arguments: Any, keywords: Any) -> None:
        if not depth and _has_config(arguments, keywords):
            remote_backend.refuse(["a Ray actor as the program's entry (use a @ray.remote function)"])

    def get_finished(references: Any, **options: Any) -> Any:
        if isinstance(references, _Finished):
            return references.result
        if isinstance(references, list) and any(isinstance(each, _Finished) for each in references):
            return [get_finished(each, **options) for each in references]
        return get(references, **options)

    def initialize_ray(cfg: Any) -> None:
        os.environ.update(utils.prepare_runtime_environment(cfg))  # to which a program may have added

    with ExitStack() as changes:
        changes.enter_context(upstream.ray_calls_seen_by(run_task, call_actor))
        changes.enter_context(patch.object(ray, "get", get_finished))
        changes.enter_context(replaced(utils.initialize_ray, initialize_ray))
        # SkyRL's own variables are for its vLLM and NCCL, and it would start Ray to choose them.
        changes.enter_context(patch.object(utils, "prepare_runtime_environment", lambda cfg: {}))
        yield


def run(launch: Launch) -> None:
    """With `launch.arguments` as they are."""
    with _without_ray():
        execute(launch, [MAIN_BASE])


def check(launch: Launch, *, only_config: bool) -> ArcticRLClientConfig:
    """Runs the program until something that the caller has put in its way raises `Checked`."""

    def run_for_check(launch: Launch) -> None:
        if only_config:  # SkyRL's check of the settings asks for it
            os.environ.setdefault("WANDB_API_KEY", "unused")
        try:
            run(launch)
        except AssertionError as error:
            raise ConfigError(f"{launch.target} refuses this config: {reason(error)}") from error

    token = config_only.set(only_config)
    try:
        with patch.object(ray, "init", lambda *_, **__: None):
            return until_checked(launch, run_for_check)
    finally:
        config_only.reset(token)


def reason(error: Exception) -> str:
    """Some of SkyRL's assertions have no message, and then their code says what they ask."""
    return str(error) or str(traceback.extract_tb(error.__traceback__)[-1].line)
