"""Makes SkyRL's merged `integrations/arctic_rl` run, and train on what its config says.

Its own trainer crashes on released SkyRL, cannot resume or export, and drops the loss, the reduction, KL,
mini-batches and LoRA. It shows us none of that config, so this reads it from the frame that calls our
factory, and gives that one experiment our trainer. Its entry point and generator stay.
"""

from concurrent.futures import Executor, Future
from dataclasses import dataclass
from types import FrameType
from typing import Any

from arctic_core import ArcticRLClient, ArcticRLClientConfig, ConfigError, LossError
from arctic_plugins import block, vllm
from arctic_plugins.legacy.config import LegacyConfig
from arctic_plugins.skyrl.version import require_skyrl

WAY_OUT = "trainer.override_entrypoint=arctic_plugins.skyrl honours it"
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


class _WatchedPool(Executor):
    """Keeps the outcome of each reward, because the generator turns a failure into 0."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self.futures: list[Future[Any]] = []

    def submit(self, function: Any, /, *arguments: Any, **keywords: Any) -> Future[Any]:
        self.futures.append(self._pool.submit(function, *arguments, **keywords))
        return self.futures[-1]


def _stop_on_failed_rewards(generator: Any) -> None:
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
        lost = block.unsupported(SUPPORTED, lambda key: settings.read(cfg, key))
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
            **vllm.engine_settings("vllm_config", cfg.trainer.arctic_rl.vllm_config or {})[0]
        )

    def repair(self, client: ArcticRLClient) -> None:
        if self.experiment is None:
            return
        from arctic_plugins.policy import Policy
        from arctic_plugins.skyrl.trainer import ArcticTrainer

        def get_trainer(**keywords: Any) -> Any:
            keywords["generator"].skyrl_gym_cfg = self.cfg.environment.skyrl_gym
            _stop_on_failed_rewards(keywords["generator"])
            trainer = ArcticTrainer(policy=Policy(client), reference=client, **keywords)
            own, adam = self.cfg.trainer.arctic_rl, self.cfg.trainer.policy.optimizer_config
            adam.num_warmup_steps = (
                round(own.lr_warmup_ratio * trainer.num_optimizer_steps) or adam.num_warmup_steps
            )
            adam.scheduler = "cosine" if own.lr_scheduler_type == "cosine" else adam.scheduler
            return trainer

        self.experiment.get_trainer = get_trainer


def find(caller: FrameType) -> Integration | None:
    """The integration, if it is what called the factory."""
    if "ArcticPPOTrainer" not in caller.f_globals or "cfg" not in caller.f_locals:
        return None
    require_skyrl()
    return Integration(caller.f_locals["cfg"], caller.f_locals.get("self"))
