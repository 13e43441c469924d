"""How verl's trainer saves, resumes and prunes on the Arctic backend."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from arctic_core import ArcticRLClientConfig, ConfigError, Fact, Origin
from arctic_plugins.adapter.adaptive_kl import AdaptiveKL
from arctic_plugins.adapter.critic import CRITIC, critic_of
from arctic_plugins.adapter.policy import Policy, TrainedModel
from arctic_plugins.adapter.run_checkpoints import Layout, Part, RunCheckpoints
from arctic_plugins.tasks import run_origin
from arctic_plugins.verl import frozen_models
from arctic_plugins.verl.learner import delete_saved
from arctic_plugins.verl.placement import PlacingTrainer
from arctic_plugins.verl.task import task_of

LAYOUT = Layout(
    latest_file="latest_checkpointed_iteration.txt",
    folder_key="trainer.default_local_dir",
    fresh="trainer.resume_mode=disable",
    from_path="trainer.resume_mode=resume_path trainer.resume_from_path=",
)


def _reward_fact(config: DictConfig) -> Fact:
    function, manager = config.reward.custom_reward_function, config.reward.reward_manager
    if frozen_models.is_on(config, frozen_models.HAS_REWARD_MODEL):  # by its name, since a folder may move
        fact = run_origin.code_fact(
            None, f"the reward model {Path(config.reward.reward_model.model_path).name}"
        )
    elif not task_of(config.data).is_scored_elsewhere:
        fact = run_origin.task_reward_fact(config.get("task", {}).get("reward"))
    else:
        fact = run_origin.code_fact(function.path, function.name if function.path else "verl's own scorer")
    options = [function.get("reward_kwargs"), config.reward.get("reward_kwargs")]
    texts = [manager.name, *(each and OmegaConf.to_yaml(each) for each in options)]
    return run_origin.combined([fact], texts)


def _origin(config: DictConfig, dataset: Any, client_config: ArcticRLClientConfig) -> Origin:
    data = config.data
    sources = OmegaConf.select(config, "task.train") or data.train_files
    names = [sources] if isinstance(sources, str) else sources
    # Without a seed, verl draws another subset at each launch.
    is_random = data.get("train_max_samples", -1) > 0 and data.shuffle and data.get("seed") is None
    fact = run_origin.data_fact(dataset, names, is_random=is_random)
    return Origin.of(client_config, data=fact, reward=_reward_fact(config))


class CheckpointingTrainer(PlacingTrainer):
    global_steps: int
    kl_ctrl_in_reward: Any = None

    def before_workers_start(self) -> None:
        """The run is opened before the backend starts, so that a refused resume costs nothing."""
        trainer = self.config.trainer
        modes: dict[str, Any] = {"auto": True, "disable": False, "resume_path": str(trainer.resume_from_path)}
        if trainer.resume_mode not in modes:
            raise ConfigError(f"trainer.resume_mode={trainer.resume_mode} must be one of {', '.join(modes)}.")
        self.run_checkpoints = run = RunCheckpoints(
            LAYOUT,
            trainer.default_local_dir,
            _origin(self.config, self.train_dataset, self.client_config),
            modes[trainer.resume_mode],
            saves=trainer.save_freq > 0 and not trainer.get("val_only"),
            has_critic=self.use_critic,
        )
        self._kl = AdaptiveKL(self.config.algorithm, run.start)
        trainer.default_local_dir = str(run.folder)
        trainer.resume_mode = "resume_path" if run.start else "disable"
        trainer.resume_from_path = run.start and str(run.start)
        super().before_workers_start()

    def update_model(self, update: Callable[[], Any], *, ends_batch: bool) -> Any:
        ends_step = getattr(self, "local_trigger_step", 0) == getattr(self, "parameter_sync_step", 1) - 1
        loader = self.train_dataloader if ends_batch and ends_step else None
        with self.run_checkpoints.rescue.updating(self.global_steps, loader, self.kl_ctrl_in_reward):
            return update()

    def save_after_error(self) -> None:
        def save_as(step: int) -> Path | None:
            self.global_steps = step
            self.save_now()
            return self.run_checkpoints.last_checkpoint

        if self.config.trainer.save_freq > 0:
            self.run_checkpoints.rescue.save(self.backend.client, save_as)

    def save_checkpoint(self, save: Callable[[], None]) -> None:
        trainer, client = self.config.trainer, self.backend.client

        def part(role: str, model: TrainedModel) -> Part:
            limit = 1 if trainer.get("remove_previous_ckpt_in_save") else trainer[f"max_{role}_ckpt_to_keep"]
            return Part(limit, lambda older: delete_saved(model, older / role))

        critics = [part(CRITIC, critic_of(client))] if self.use_critic else []
        actor = part("actor", Policy(client))
        with self.run_checkpoints.saving(
            self.global_steps, actor.num_to_keep, actor.delete, *critics
        ) as folder:
            self._kl.save(folder, self.kl_ctrl_in_reward)
            save()

    def load_checkpoint(self, load: Callable[[], None]) -> None:
        with self.run_checkpoints.loading():
            load()
        self._kl.restore(self.kl_ctrl_in_reward)
        last_step = min(self.total_training_steps, self.steps_per_epoch * self.config.trainer.total_epochs)
        if not self.config.trainer.get("val_only"):
            self.run_checkpoints.report_if_finished(self.global_steps, last_step)
