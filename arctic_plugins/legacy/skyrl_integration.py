"""Makes SkyRL's merged `integrations/arctic_rl` run, and train on what its config says.

Its own trainer crashes on released SkyRL, cannot resume or export, and drops the loss, the reduction, KL,
mini-batches and LoRA. It shows us none of that config, so this reads it from the frames that call our
factory, and gives that one experiment our trainer. Its entry point and generator stay. A caller that only
resembles it is refused, because it would train on something other than its config.
"""

import inspect
import sys
import traceback
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from types import FrameType
from typing import Any

from arctic_core import ArcticRLClient, ArcticRLClientConfig, ConfigError, LossError
from arctic_plugins.adapter import remote_backend, vllm_settings
from arctic_plugins.legacy.config import LegacyConfig
from arctic_plugins.skyrl.version import require_skyrl

WAY_OUT = "trainer.override_entrypoint=arctic_plugins.skyrl honours it"
TRAINER = "ArcticPPOTrainer"
# What that class defines. Our trainer does the work of these, and of no others.
TRAINER_METHODS = {
    "__init__",
    "build_models",
    "compute_advantages_and_returns",
    "fwd_logprobs_values_reward",
    "train_critic_and_policy",
}
# What its single-turn generator drops.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "generator.apply_overlong_filtering": (False,),
    "generator.chat_template.name_or_path": (),
    "generator.chat_template_kwargs": ({},),
    "generator.max_turns": (1,),
    "generator.step_wise_trajectories": (False,),
    "generator.zero_reward_on_non_stop": (False,),
    "trainer.algorithm.cispo.cispo_anchor": ("old",),
    "trainer.fully_async.enabled": (False,),
}


def unrecognised(difference: str) -> ConfigError:
    return ConfigError(
        f"The caller looks like SkyRL's integrations.arctic_rl, but {difference}, so its config would not be "
        "honoured. Use the unedited integration, or trainer.override_entrypoint=arctic_plugins.skyrl, which "
        "also takes a trainer and a generator of your own."
    )


class _WatchedPool(Executor):
    """Keeps the outcome of each reward, because the generator turns a failure into 0."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self.futures: list[Future[Any]] = []

    def submit(self, function: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        self.futures.append(self._pool.submit(function, *arguments, **keywords))
        return self.futures[-1]


def _stop_on_failed_rewards(generator: Any) -> None:
    if not hasattr(generator, "_scoring_pool"):
        raise unrecognised(f"its generator {type(generator).__name__} has no _scoring_pool")
    pool = generator._scoring_pool = _WatchedPool(generator._scoring_pool)
    generate = generator.generate

    async def checked(input_batch: Any) -> Any:
        pool.futures.clear()
        output = await generate(input_batch)
        if errors := [error for future in pool.futures if (error := future.exception())]:
            raise LossError(f"{len(errors)} rewards failed, the first with {errors[0]!r}.") from errors[0]
        return output

    generator.generate = checked


@dataclass(frozen=True)
class Integration:
    cfg: Any
    experiment: Any
    """None in the driver, which only creates the jobs."""

    def client_config(self, old: LegacyConfig) -> ArcticRLClientConfig:
        from skyrl.backends.skyrl_train.utils.off_policy_correction_utils import off_policy_correction_enabled
        from skyrl.train.utils import utils

        from arctic_plugins.skyrl import settings

        cfg, algorithm = self.cfg, self.cfg.trainer.algorithm
        lost = remote_backend.unsupported(SUPPORTED, lambda key: settings.read(cfg, key))
        if algorithm.policy_loss_type == "rollout_is" or off_policy_correction_enabled(
            algorithm.off_policy_correction
        ):
            lost.append("a loss or off_policy_correction that needs the sampler's log-probs")
        if settings.has_separate_reference(cfg):
            lost.append("trainer.ref.model.path")
        if lost:
            raise ConfigError(f"SkyRL's integrations.arctic_rl drops {'; '.join(lost)}. {WAY_OUT}.")
        if tuple(cfg.trainer.arctic_rl.optimizer_betas) != (0.9, 0.999):
            cfg.trainer.policy.optimizer_config.adam_betas = list(cfg.trainer.arctic_rl.optimizer_betas)
        settings.prepare(cfg)
        old.translate()  # refuses, or names, its DeepSpeed and vLLM settings
        # This would start a second Ray and wait for two GPUs, to tune a link that is not used.
        utils.peer_access_supported = lambda *_, **__: True
        placement = old.placement() | {"log_prob_gpus": old.log_prob_gpus or None}
        config = settings.client_config(cfg, placement)
        return config.replace(
            **vllm_settings.engine_settings("vllm_config", cfg.trainer.arctic_rl.vllm_config or {})[0]
        )

    def repair(self, client: ArcticRLClient) -> None:
        if self.experiment is None:
            return
        from skyrl.train.trainer import RayPPOTrainer

        from arctic_plugins.adapter.policy import Policy
        from arctic_plugins.skyrl.trainer import on_backend

        def get_trainer(**keywords: Any) -> Any:
            keywords["generator"].skyrl_gym_cfg = self.cfg.environment.skyrl_gym
            _stop_on_failed_rewards(keywords["generator"])
            trainer = on_backend(RayPPOTrainer(**keywords), Policy(client), client)
            own, adam = self.cfg.trainer.arctic_rl, self.cfg.trainer.policy.optimizer_config
            adam.num_warmup_steps = (
                round(own.lr_warmup_ratio * trainer.num_optimizer_steps) or adam.num_warmup_steps
            )
            adam.scheduler = "cosine" if own.lr_scheduler_type == "cosine" else adam.scheduler
            return trainer

        self.experiment.get_trainer = get_trainer


def _locals_of_type(frames: list[FrameType], module: str, name: str) -> list[Any]:
    """Nothing is imported: without the class, there are no instances."""
    if (kind := getattr(sys.modules.get(module), name, None)) is None:
        return []
    values = (value for frame in frames for value in list(frame.f_locals.values()))
    return list({id(value): value for value in values if issubclass(type(value), kind)}.values())


def _check_trainer(experiment: Any) -> None:
    """All that we replace must be the integration's own."""
    get_trainer = inspect.unwrap(type(experiment).get_trainer)
    trainer = get_trainer.__globals__.get(TRAINER)
    if get_trainer.__qualname__ != "ArcticRLExp.get_trainer" or TRAINER not in get_trainer.__code__.co_names:
        raise unrecognised(f"it gets its trainer from {get_trainer.__qualname__}")
    own = (each for each in trainer.__mro__ if not each.__module__.startswith(("skyrl.", "builtins")))
    methods = {name for each in own for name, value in vars(each).items() if inspect.isroutine(value)}
    if added := sorted(methods - TRAINER_METHODS):
        raise unrecognised(f"its {TRAINER} also has {', '.join(added)}")


def find(caller: FrameType) -> Integration | None:
    """The integration, if it is what called the factory. Objects are known by type, not by their names."""
    frames = [frame for frame, _ in traceback.walk_stack(caller)]
    configs = _locals_of_type(frames, "skyrl.train.config", "SkyRLTrainConfig")
    configs = [cfg for cfg in configs if getattr(cfg.trainer, "arctic_rl", None) is not None]
    if not configs and not any(TRAINER in frame.f_globals for frame in frames):
        return None
    experiments = _locals_of_type(frames, "skyrl.train.entrypoints.main_base", "BasePPOExp")
    if len(configs) != 1 or len(experiments) > 1:
        raise unrecognised(
            f"it has {len(configs)} configs with trainer.arctic_rl and {len(experiments)} experiments"
        )
    require_skyrl()
    for experiment in experiments:
        _check_trainer(experiment)
    return Integration(configs[0], next(iter(experiments), None))
