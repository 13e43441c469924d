"""All that would stop a run of `main_ppo` as it starts, found without starting it."""

import copy
import dataclasses
import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.import_utils import import_external_libs
from verl.utils.tracking import Tracking
from verl.workers.config import HFModelConfig

from arctic_core import ArcticError, ArcticRLClientConfig, ConfigError
from arctic_plugins.verl import commands, gpus, keys, modalities, modes, settings
from arctic_plugins.verl.selection import Selection
from arctic_plugins.verl.task import check_task

RESUME_MODES = ("auto", "disable", "resume_path")


def check(command: commands.Command, *, config_only: bool) -> ArcticRLClientConfig:
    with command.composed("ppo_trainer") as config:
        Selection().on_run_start(config)
    with open_dict(config):
        del config["hydra"]
    with as_verls_refusal():
        client_config = settings.client_config(config, config_only=config_only)
        modalities.check(config, set(map(keys.key_of, command.overrides)), config_only=config_only)
        _check_as_verl_does(copy.deepcopy(config), config_only=config_only)
    if not config_only:
        check_task(config)
        _check_files(config)
    return client_config


@contextmanager
def as_verls_refusal() -> Iterator[None]:
    """verl's checks raise errors of every type."""
    try:
        with redirect_stdout(io.StringIO()):
            yield
    except ArcticError:
        raise
    except Exception as error:
        raise ConfigError(f"verl refuses this config: {error}") from error


def _check_as_verl_does(config: DictConfig, *, config_only: bool) -> None:
    # Resolving these would check again, and import the trainer.
    config.trainer.use_v1 = config.ray_kwargs.ray_init.configure_logging = True
    config.trainer.v1.trainer_mode = modes.trainer_mode(config)
    OmegaConf.resolve(config)
    roles, trainer = config.actor_rollout_ref, config.trainer
    known = {each.name for each in dataclasses.fields(HFModelConfig)}
    if unknown := sorted({*roles.model, *(config.critic.model if need_critic(config) else ())} - known):
        raise ValueError(f"a model section has no key {unknown[0]!r}.")
    if config_only:  # its dataclass reads the model's files
        config.critic.model = None
    validate_config(config, need_reference_policy(config), need_critic(config))
    gpus.leave_one_forwarder(config)
    omega_conf_to_dataclass(roles.rollout)
    import_external_libs(roles.model.external_lib)
    core_algos.get_adv_estimator_fn(config.algorithm.adv_estimator)
    core_algos.get_policy_loss_fn(roles.actor.policy_loss.loss_mode)
    if config.algorithm.use_kl_in_reward:
        core_algos.get_kl_controller(config.algorithm.kl_ctrl)
    if unknown := sorted(set(_as_list(trainer.logger)) - {"tracking", *Tracking.supported_backend}):
        raise ValueError(f"trainer.logger has {unknown}. Choose from {Tracking.supported_backend}.")
    if trainer.resume_mode not in RESUME_MODES:
        raise ValueError(f"trainer.resume_mode={trainer.resume_mode} is none of {', '.join(RESUME_MODES)}.")
    if trainer.resume_mode == "resume_path" and "global_step_" not in str(trainer.resume_from_path):
        raise ValueError("trainer.resume_from_path must name a global_step_ folder.")


def _as_list(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _check_files(config: DictConfig) -> None:
    """A data set of the user's own can take anything for a file's name."""
    own_data = config.data.custom_cls.path
    data_keys = () if own_data else ("data.train_files", "data.val_files")
    for key in (*data_keys, "data.custom_cls.path", "reward.custom_reward_function.path"):
        for path in _as_list(OmegaConf.select(config, key)):
            if "://" not in path and not Path(path).expanduser().exists():
                raise ConfigError(f"{key} names {path}, which does not exist.")
