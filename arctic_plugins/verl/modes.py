"""verl's trainer modes: which one a config asks for, and how verl is led to our trainer for it."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from arctic_core import ConfigError
from arctic_plugins.adapter import remote_backend

SYNC = "sync"
ASYNC_MODES = ("colocate_async", "separate_async")
KEY = "trainer.v1.trainer_mode"
# The sections that the configs of verl.experimental's fully asynchronous and one-step-off trainers add.
EXPERIMENTAL_SECTIONS = ("async_training", "rollout")
EXPERIMENTAL_REMEDY = f"run verl.trainer.main_ppo with {KEY}=separate_async, whose keys are in trainer.v1"


def registered_name(mode: str) -> str:
    """verl lets nobody register a second trainer under its own names."""
    return f"arctic_{mode}"


def resolver_for(mode: str) -> str:
    return f"${{arctic.trainer_mode:{mode}}}"


def _as_written(config: DictConfig) -> str:
    unresolved: Any = OmegaConf.to_container(config.trainer.v1)  # resolving ours would import the trainer
    return str(unresolved["trainer_mode"])


def trainer_mode(config: DictConfig) -> str:
    """By verl's name for it, however far the launch has come."""
    written = _as_written(config)
    for mode in (SYNC, *ASYNC_MODES):
        if written in (mode, resolver_for(mode), registered_name(mode)):
            return mode
    if written != "remote_backend":
        remote_backend.refuse([f"{KEY}={written} (use {', '.join((SYNC, *ASYNC_MODES))})"])
    return SYNC


def check_is_v1(config: DictConfig) -> None:
    unresolved: Any = OmegaConf.to_container(config.trainer)  # ours is the resolver that checks the settings
    if not unresolved["use_v1"]:
        raise ConfigError("The Arctic backend needs verl's V1 trainer. Leave trainer.use_v1 out.")


def names_verls_trainer(config: DictConfig) -> bool:
    return _as_written(config) in (SYNC, *ASYNC_MODES)


def updates_per_sync(config: DictConfig) -> int:
    return int(config.trainer.v1.get(trainer_mode(config), {}).get("parameter_sync_step", 1))
