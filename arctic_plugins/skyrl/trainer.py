"""SkyRL's trainers and a user's, with our dispatch in place of their workers. Their loops run unchanged."""

from collections.abc import Callable
from typing import Any

import torch
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.callbacks import TrainingCallback

from arctic_core import ArcticRLClient, ConfigError
from arctic_plugins.adapter.critic import CRITIC
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.skyrl import settings, upstream
from arctic_plugins.skyrl.checkpoints import CheckpointingTrainer
from arctic_plugins.skyrl.dispatch import ArcticDispatch
from arctic_plugins.skyrl.reporter import Reporter

EPOCH_SEED_STRIDE = 1_000_003
# Our other overrides call the next class's, so a user's override of those takes effect.
REPLACED = ("build_models", *upstream.TRAINER_METHODS)


class _EpochOrder(TrainingCallback):
    """SkyRL's resume shuffles later epochs differently, and skips one if it falls on an epoch's end."""

    def on_epoch_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        loader = trainer.train_dataloader
        loader.generator.manual_seed(trainer.cfg.trainer.seed + EPOCH_SEED_STRIDE * callback_input.epoch)
        upstream.forget_finished_epoch(loader)


class ArcticTrainer(CheckpointingTrainer):
    dispatch: Any
    ref_model: Any
    train_dataloader: Any
    _scoring: Any = None

    def connect(self, policy: Policy, reference: ArcticRLClient) -> None:
        self._policy, self._reference = policy, reference
        self.add_callback(Reporter())
        if not self.cfg.trainer.fully_async.enabled:  # which keeps its own record of the prompts used
            self.add_callback(_EpochOrder())

    @property
    def num_optimizer_steps(self) -> int:
        return self._num_steps(self.cfg.trainer.policy_mini_batch_size)

    def _num_steps(self, mini_batch_size: int) -> int:
        trainer = self.cfg.trainer
        num_mini_batches = trainer.train_batch_size // mini_batch_size
        return int(self.total_training_steps * num_mini_batches * trainer.update_epochs_per_batch)

    def build_models(self, *_: Any) -> None:
        lr_schedule = settings.learning_rate(self.cfg, self.num_optimizer_steps)
        self.dispatch = ArcticDispatch(self.cfg, self._policy, self._reference, lr_schedule)
        if self.has_critic:
            num_steps = self._num_steps(self.cfg.trainer.critic_mini_batch_size)
            self.dispatch.add_critic(settings.learning_rate(self.cfg, num_steps, CRITIC))
        self.ref_model = self._reference if settings.uses_reference(self.cfg) else None

    def fwd_logprobs_values_reward(self, training_input: Any, *arguments: Any, **keywords: Any) -> Any:
        # SkyRL passes on no response mask, without which the ends of the prompts would be scored too.
        self._scoring = training_input
        return super().fwd_logprobs_values_reward(training_input, *arguments, **keywords)

    def compute_logprobs(self, model: str, data_fwd_pass: Any) -> Any:
        batch = dict(data_fwd_pass)
        if self._scoring and all(batch[key] is self._scoring[key] for key in ("sequences", "attention_mask")):
            mask = self._scoring["response_mask"]
        else:  # a subclass scores rows of its own
            has_logprob = torch.cumsum(batch["attention_mask"], 1) > 1
            mask = has_logprob[:, -data_fwd_pass.metadata["response_length"] :]
        batch["response_mask"] = mask
        return self.dispatch.values(batch) if model == CRITIC else self.dispatch.log_probs(model, batch)


class ArcticAsyncTrainer(ArcticTrainer, FullyAsyncRayPPOTrainer):
    """SkyRL numbers its last saves one step too high, and a resume from those fails."""

    global_step: int
    _last_step = 0

    def train_critic_and_policy(self, data: Any) -> Any:
        self._last_step = self.global_step
        return super().train_critic_and_policy(data)

    def _at_last_step(self, save: Callable[[], Any]) -> Any:
        upcoming = self.global_step
        self.global_step = self._last_step or upcoming - 1
        try:
            return save()
        finally:
            self.global_step = upcoming

    def save_checkpoints(self) -> Any:
        return self._at_last_step(super().save_checkpoints)

    def save_models(self) -> None:
        self._at_last_step(super().save_models)


def mix_in_ours(trainer: Any) -> Any:
    """The same trainer, now also one of ours."""
    name, is_async = type(trainer).__name__, isinstance(trainer, FullyAsyncRayPPOTrainer)
    if not isinstance(trainer, RayPPOTrainer):
        raise ConfigError(f"get_trainer returned a {name}. Return a subclass of SkyRL's RayPPOTrainer.")
    if trainer.cfg.trainer.fully_async.enabled and not is_async:
        raise ConfigError(
            f"trainer.fully_async.enabled=true, but get_trainer returned a {name}. "
            "Derive it from FullyAsyncRayPPOTrainer, or turn that off."
        )
    upstream.mix_in(ArcticAsyncTrainer if is_async else ArcticTrainer, trainer, REPLACED)
    return trainer


def on_backend(trainer: Any, policy: Policy, reference: ArcticRLClient) -> Any:
    mix_in_ours(trainer).connect(policy, reference)
    return trainer
