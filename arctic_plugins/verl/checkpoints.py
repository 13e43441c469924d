"""How verl's trainer saves, resumes and prunes on the Arctic backend."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from arctic_core import ConfigError, Fact, Origin
from arctic_plugins.adapter import adaptive_kl
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.adapter.rescue import Rescue
from arctic_plugins.adapter.run_checkpoints import Layout, RunCheckpoints
from arctic_plugins.tasks import run_origin
from arctic_plugins.verl.actor import delete_saved
from arctic_plugins.verl.placement import base_trainer
from arctic_plugins.verl.settings import client_config
from arctic_plugins.verl.task import task_of

LAYOUT = Layout(
    latest_file="latest_checkpointed_iteration.txt",
    folder_key="trainer.default_local_dir",
    fresh="trainer.resume_mode=disable",
    from_path="trainer.resume_mode=resume_path trainer.resume_from_path=",
)

_Base: Any = base_trainer()


def _reward_fact(config: DictConfig) -> Fact:
    function, manager = config.reward.custom_reward_function, config.reward.reward_manager
    if not task_of(config.data).is_scored_elsewhere:
        fact = run_origin.task_reward_fact(config.task.get("reward"))
    else:
        fact = run_origin.code_fact(function.path, function.name if function.path else "verl's own scorer")
    options = [function.get("reward_kwargs"), config.reward.get("reward_kwargs")]
    return run_origin.combined(
        [fact], [manager.name, *(each and OmegaConf.to_yaml(each) for each in options)]
    )


def _origin(config: DictConfig, dataset: Any) -> Origin:
    data = config.data
    sources = OmegaConf.select(config, "task.train") or data.train_files
    # Without a seed, verl draws another subset at each launch.
    is_random = data.get("train_max_samples", -1) > 0 and data.shuffle and data.get("seed") is None
    return Origin.of(
        client_config(config),
        data=run_origin.data_fact(
            dataset, [sources] if isinstance(sources, str) else sources, is_random=is_random
        ),
        reward=_reward_fact(config),
    )


class CheckpointingTrainer(_Base):
    global_steps: int
    last_checkpoint: Path | None = None

    def _init_dataloader(self) -> None:
        """verl starts the backend right after this, so a refused resume costs nothing."""
        super()._init_dataloader()
        trainer = self.config.trainer
        modes: dict[str, bool | str] = {
            "auto": True,
            "disable": False,
            "resume_path": str(trainer.resume_from_path),
        }
        if trainer.resume_mode not in modes:
            raise ConfigError(f"trainer.resume_mode={trainer.resume_mode} must be one of {', '.join(modes)}.")
        self._run = run = RunCheckpoints(
            LAYOUT,
            trainer.default_local_dir,
            _origin(self.config, self.train_dataset),
            modes[trainer.resume_mode],
            saves=trainer.save_freq > 0 and not trainer.get("val_only"),
        )
        self._rescue = Rescue()
        trainer.default_local_dir, self.last_checkpoint = str(run.folder), run.start
        trainer.resume_mode = "resume_path" if run.start else "disable"
        trainer.resume_from_path = run.start and str(run.start)

    @property
    def _adapts_kl(self) -> bool:
        algorithm = self.config.algorithm
        return bool(algorithm.use_kl_in_reward and algorithm.kl_ctrl.type == "adaptive")

    @property
    def _kl_controller(self) -> Any:
        return self.kl_ctrl_in_reward if self._adapts_kl else None

    def _update_actor(self, *arguments: Any, **keywords: Any) -> Any:
        ends_step = getattr(self, "local_trigger_step", 0) == getattr(self, "parameter_sync_step", 1) - 1
        with self._rescue.updating(
            self.global_steps, self.train_dataloader if ends_step else None, self._kl_controller
        ):
            return super()._update_actor(*arguments, **keywords)

    def _save_after_error(self) -> None:
        def save_as(step: int) -> Path:
            self.global_steps = step
            self._save_checkpoint()
            return self._run.folder / f"global_step_{step}"

        if self.config.trainer.save_freq > 0:
            self._rescue.save(
                self._backend.client, self._run.folder, self.train_dataloader, self._kl_controller, save_as
            )

    def _save_checkpoint(self) -> None:
        trainer, policy = self.config.trainer, Policy(self._backend.client)
        num_to_keep = 1 if trainer.get("remove_previous_ckpt_in_save") else trainer.max_actor_ckpt_to_keep
        with self._run.saving(
            self.global_steps,
            None if self._rescue.is_saving else num_to_keep,
            lambda older: delete_saved(policy, older / "actor"),
        ) as folder:
            if self._adapts_kl:
                adaptive_kl.save(folder, self.kl_ctrl_in_reward.value)
            super()._save_checkpoint()
        self.last_checkpoint = folder
        self._rescue.mark_saved()

    def _load_checkpoint(self) -> None:
        with self._run.loading():
            super()._load_checkpoint()
        if self._adapts_kl and self._run.start:
            self.kl_ctrl_in_reward.value = adaptive_kl.load(self._run.start) or self.kl_ctrl_in_reward.value
        last_step = min(self.total_training_steps, self.steps_per_epoch * self.config.trainer.total_epochs)
        if not self.config.trainer.get("val_only"):
            self._run.report_if_finished(self.global_steps, last_step)
