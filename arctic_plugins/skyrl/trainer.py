"""SkyRL's two trainers, with our dispatch in place of their workers. Their loops run unchanged."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer
from skyrl.train.trainer import RayPPOTrainer
from skyrl.train.utils.callbacks import TrainingCallback
from skyrl.train.utils.trainer_utils import (
    cleanup_old_checkpoints,
    extract_step_from_path,
    list_checkpoint_dirs,
)

from arctic_core import ArcticRLClient, CheckpointError
from arctic_plugins import adaptive_kl
from arctic_plugins.policy import Policy
from arctic_plugins.skyrl import settings
from arctic_plugins.skyrl.dispatch import ArcticDispatch
from arctic_plugins.skyrl.reporter import Reporter

EPOCH_SEED_STRIDE = 1_000_003


class _EpochOrder(TrainingCallback):
    """SkyRL's resume shuffles later epochs differently, and skips one if it falls on an epoch's end."""

    def on_epoch_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        loader = trainer.train_dataloader
        loader.generator.manual_seed(trainer.cfg.trainer.seed + EPOCH_SEED_STRIDE * callback_input.epoch)
        if loader.next_iter_state and loader.next_iter_state.get("_num_yielded") == len(loader):
            loader.next_iter_state = None


class ArcticTrainer(RayPPOTrainer):
    cfg: Any
    dispatch: Any
    ref_model: Any
    train_dataloader: Any

    def __init__(self, *, policy: Policy, reference: ArcticRLClient, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._policy, self._reference = policy, reference
        self._saved_kl_coef: float | None = None
        self.add_callback(Reporter())
        if not self.cfg.trainer.fully_async.enabled:  # which keeps its own record of the prompts used
            self.add_callback(_EpochOrder())

    @property
    def num_optimizer_steps(self) -> int:
        trainer = self.cfg.trainer
        steps_per_batch = (
            trainer.train_batch_size // trainer.policy_mini_batch_size * trainer.update_epochs_per_batch
        )
        return int(self.total_training_steps * steps_per_batch)

    def build_models(self, *_: Any) -> None:
        rate = settings.learning_rate(self.cfg, self.num_optimizer_steps)
        self.dispatch = ArcticDispatch(self.cfg, self._policy, self._reference, rate)
        self.ref_model = self._reference if settings.uses_reference(self.cfg) else None

    def fwd_logprobs_values_reward(self, training_input: Any) -> Any:
        # SkyRL passes on no response mask, without which the ends of the prompts would be scored too.
        self._scoring = training_input
        return super().fwd_logprobs_values_reward(training_input)

    def _execute_forward_pass(self, model: str, *_: Any, **__: Any) -> Any:
        return self.dispatch.log_probs(model, self._scoring)

    def apply_reward_kl_penalty(self, data: Any) -> Any:
        if self._saved_kl_coef is not None and self.reward_kl_controller is not None:
            self.reward_kl_controller.value, self._saved_kl_coef = self._saved_kl_coef, None
        return super().apply_reward_kl_penalty(data)

    @property
    def _adapts_kl(self) -> bool:
        algorithm = self.cfg.trainer.algorithm
        return bool(algorithm.use_kl_in_reward and algorithm.kl_ctrl.type == "adaptive")

    def save_checkpoints(self) -> Any:
        if self._adapts_kl and self.reward_kl_controller is not None:
            folder = Path(self.cfg.trainer.ckpt_path, f"global_step_{self.global_step}")
            adaptive_kl.save(folder, self._saved_kl_coef or self.reward_kl_controller.value)
        return super().save_checkpoints()

    def load_checkpoints(self) -> Any:
        loaded = super().load_checkpoints()
        if self._adapts_kl and loaded[1] is not None:  # the controller does not exist yet
            self._saved_kl_coef = adaptive_kl.load(Path(loaded[1]))
        return loaded

    def _cleanup_old_checkpoints(self) -> None:
        """Through the client first, because a folder may only point to a checkpoint on a service."""
        root, num_to_keep = Path(self.cfg.trainer.ckpt_path).absolute(), self.cfg.trainer.max_ckpts_to_keep
        if num_to_keep > 0:
            for name in sorted(list_checkpoint_dirs(str(root)), key=extract_step_from_path)[:-num_to_keep]:
                with suppress(CheckpointError):
                    self._policy.client.delete_checkpoint(root / name / "policy").result()
            cleanup_old_checkpoints(str(root), num_to_keep)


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
