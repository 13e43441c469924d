"""Turns a composed config into one that trains on the backend, and keeps all that the recipe states.

Hydra merges `+remote_backend=arctic` after the recipe's own files, so a default in that group would win over
them. The group therefore only adds keys, and the defaults are filled in here.
"""

import os
from collections.abc import Collection, Sequence
from typing import Any

import ray
from hydra import compose
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from arctic_core import ConfigError
from arctic_core.adapter_kit import RUN_FOLDER_VARIABLE
from arctic_plugins.adapter.dotted_keys import flatten
from arctic_plugins.adapter.notices import notify
from arctic_plugins.verl import commands, keys, modes

NAME = "arctic"
ROLLOUT_NAME = "actor_rollout_ref.rollout.name"
# verl's own samplers. Any other name is a user's, which the backend's would silently replace.
SAMPLERS = ("vllm", "sglang", "trtllm", "hf", NAME)
RAY_INIT = "ray_kwargs.ray_init"
RAY_DEFAULTS = {
    "include_dashboard": False,
    # TransferQueue otherwise takes eight threads from the engine for each small copy.
    "runtime_env.env_vars.TQ_NUM_THREADS": "1",
    # The engine asks for huge pages too, but verl has made tensors by then.
    "runtime_env.env_vars.THP_MEM_ALLOC_ENABLE": "1",
}
# What the group adds, and verl lacks.
ADDED_KEYS = ("remote_backend", "trainer.remote_backend", "trainer.use_legacy_worker_impl")


class Selection(Callback):
    """Runs before verl's own checks, which would import the sampler that the recipe names.

    Hydra turns an error here into a warning, so refusals wait for the `arctic.checked` resolver.
    """

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        overrides = list(config.hydra.overrides.task)
        stated = set(map(keys.key_of, overrides))
        name = config.hydra.job.config_name
        if commands.SELECTOR in overrides and not commands.is_verls_config(name):
            _restore(config, name, overrides, stated)
        fit_helpers(config, stated)
        select(config)


def _as_written(config: DictConfig) -> dict[str, Any]:
    unresolved: Any = OmegaConf.to_container(config)
    return dict(flatten(unresolved))


def _is_stated(key: str, stated: Collection[str]) -> bool:
    return any(key == each or key.startswith(f"{each}.") for each in set(stated) - {"remote_backend"})


def _restore(config: DictConfig, name: str, overrides: Sequence[str], stated: Collection[str]) -> None:
    """The values in the recipe's own files that the group has replaced."""
    others = [each for each in overrides if not keys.key_of(each).startswith((*ADDED_KEYS, RAY_INIT))]
    for key, value in _as_written(compose(name, others)).items():
        is_replaced = key.startswith((*ADDED_KEYS, f"{RAY_INIT}.include_dashboard"))
        if (is_replaced or (key, value) == ("trainer.use_v1", False)) and not _is_stated(key, stated):
            OmegaConf.update(config, key, value, force_add=True)


def fit_helpers(config: DictConfig, stated: Collection[str] = ()) -> None:
    written = _as_written(config)
    sections = {key.rpartition(".")[0] for key in written}
    for key, value in keys.own_defaults("arctic_helpers").items():
        is_usual = written.get(key) == keys.verl_defaults().get(key) and key not in sections
        if is_usual and not _is_stated(key, stated):
            OmegaConf.update(config, key, value, force_add=True)


def select(config: DictConfig) -> None:
    """It may be called again."""
    _select_our_trainer(config)
    if OmegaConf.select(config, ROLLOUT_NAME, default=NAME) in SAMPLERS:
        OmegaConf.update(config, ROLLOUT_NAME, NAME)
    for name, value in RAY_DEFAULTS.items():
        if OmegaConf.select(config, f"{RAY_INIT}.{name}") is None:
            OmegaConf.update(config, f"{RAY_INIT}.{name}", value, force_add=True)
    # A running cluster's workers do not inherit it.
    if folder := os.environ.get(RUN_FOLDER_VARIABLE):
        OmegaConf.update(
            config, f"{RAY_INIT}.runtime_env.env_vars.{RUN_FOLDER_VARIABLE}", folder, force_add=True
        )
    _keep_workers_in_this_environment(config)
    _move_old_reward(config)


def _select_our_trainer(config: DictConfig) -> None:
    """A mode that the user names would otherwise start verl's own trainer, on its own engines."""
    if modes.names_verls_trainer(config):
        ours = modes.resolver_for(modes.trainer_mode(config))
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            raise ConfigError(f"verl has chosen its own trainer already. Set {modes.KEY} to '{ours}'.")
        OmegaConf.update(config, modes.KEY, ours)


def _keep_workers_in_this_environment(config: DictConfig) -> None:
    """Unless uv has started this process too, its environment is another one, and may lack the plugin."""
    is_under_uv = "UV_RUN_RECURSION_DEPTH" in os.environ
    if commands.is_uv(OmegaConf.select(config, commands.WORKERS_PYTHON)) and not is_under_uv:
        notify(f"{commands.WORKERS_PYTHON} has no effect: Ray's workers do not start through uv.")
        OmegaConf.update(config, commands.WORKERS_PYTHON, None)


def _move_old_reward(config: DictConfig) -> None:
    """arctic-platform's recipes have it where verl's PPO trainer no longer looks, and would lose it."""
    old, new = config.get("custom_reward_function"), config.reward.custom_reward_function
    if old and old.path and not new.path:
        notify("custom_reward_function is taken as reward.custom_reward_function, where verl now reads it.")
        for key, value in old.items():
            if value is not None:
                OmegaConf.update(new, key, value, force_add=True)
