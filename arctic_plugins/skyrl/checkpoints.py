"""How SkyRL's trainer saves, resumes and prunes on the Arctic backend."""

import inspect
import pkgutil
from contextlib import closing
from pathlib import Path
from typing import Any

from skyrl.train.utils.trainer_utils import ResumeMode
from skyrl_gym.envs.registration import registry

from arctic_core import ArcticRLClientConfig, Fact, Origin
from arctic_plugins.adapter.adaptive_kl import AdaptiveKL
from arctic_plugins.adapter.critic import CRITIC, critic_of
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.adapter.run_checkpoints import Layout, RunCheckpoints
from arctic_plugins.skyrl.dispatch import UNDER_AN_EXPORT
from arctic_plugins.skyrl.problems import ENV_CLASS
from arctic_plugins.skyrl.upstream import TrainerHooks
from arctic_plugins.tasks import run_origin

LAYOUT = Layout(
    latest_file="latest_ckpt_global_step.txt",
    folder_key="trainer.ckpt_path",
    fresh="trainer.resume_mode=none",
    from_path="trainer.resume_mode=from_path trainer.resume_path=",
)
EXPORTED = ("global_step_*", "dumped_evals", "dumped_data")


def _environment_fact(cfg: Any, name: str) -> Fact:
    if name == ENV_CLASS:
        return run_origin.task_reward_fact(cfg.task.get("reward"))
    entry_point = getattr(registry.get(name), "entry_point", None)
    if isinstance(entry_point, str):
        entry_point = None if entry_point.startswith("skyrl_gym.") else pkgutil.resolve_name(entry_point)
    return run_origin.code_fact(getattr(inspect.getmodule(entry_point), "__file__", None), name)


def _origin(cfg: Any, dataset: Any, config: ArcticRLClientConfig) -> Origin:
    table: Any = getattr(dataset, "dataframe", None)
    named = table.unique("env_class") if "env_class" in getattr(table, "column_names", ()) else [None]
    environments = sorted({name or cfg.environment.env_class for name in named})
    own_file = getattr(cfg, "task", {}).get("train")
    return Origin.of(
        config,
        data=run_origin.data_fact(dataset, [own_file] if own_file else cfg.data.train_data),
        reward=run_origin.combined(_environment_fact(cfg, name) for name in environments),
    )


def open_run(cfg: Any, dataset: Any, config: ArcticRLClientConfig) -> RunCheckpoints:
    """Also points `cfg` at the checkpoint and the folders that were chosen."""
    trainer, mode = cfg.trainer, ResumeMode(cfg.trainer.resume_mode)
    resume = str(trainer.resume_path) if mode is ResumeMode.FROM_PATH else mode is ResumeMode.LATEST
    run = RunCheckpoints(
        LAYOUT,
        trainer.ckpt_path,
        _origin(cfg, dataset, config),
        resume,
        saves=True,
        has_critic=CRITIC in config.models,
    )
    trainer.ckpt_path = str(run.folder)
    trainer.export_path = str(run.export_folder(trainer.export_path, EXPORTED))
    trainer.resume_path = run.start and str(run.start)
    if run.start:
        trainer.resume_mode = ResumeMode.FROM_PATH.value
    elif (run.folder / LAYOUT.latest_file).exists():  # which a save that was cut short has left
        trainer.resume_mode = ResumeMode.NONE.value
    return run


class CheckpointingTrainer(TrainerHooks):
    cfg: Any
    run_checkpoints: RunCheckpoints
    """An experiment sets it before it starts the backend, so that a refused resume costs nothing."""
    global_step: int
    _policy: Policy
    _resumed_step: int | None = None

    async def train(self) -> None:
        if not hasattr(self, "run_checkpoints"):
            self.run_checkpoints = open_run(self.cfg, self.train_dataset, self._policy.client.config)
        self.resume_mode = ResumeMode(self.cfg.trainer.resume_mode)
        self._kl = AdaptiveKL(self.cfg.trainer.algorithm, self.run_checkpoints.start)
        with closing(self.run_checkpoints):
            try:
                await super().train()
            except Exception:
                self._save_after_error()
                raise

    def train_critic_and_policy(self, *arguments: Any, **keywords: Any) -> Any:
        # The asynchronous trainer has by then drawn prompts for later steps.
        loader = None if self.cfg.trainer.fully_async.enabled else self.train_dataloader
        with self.run_checkpoints.rescue.updating(self.global_step, loader, self.reward_kl_controller):
            return super().train_critic_and_policy(*arguments, **keywords)

    def _save_after_error(self) -> None:
        def save_as(step: int) -> Path:
            self.global_step = step
            return Path(self.save_checkpoints())

        if self.cfg.trainer.ckpt_interval > 0:
            self.run_checkpoints.rescue.save(self._policy.client, save_as)

    def apply_reward_kl_penalty(self, data: Any) -> Any:
        self._kl.restore(self.reward_kl_controller)  # which SkyRL creates only after it has loaded
        return super().apply_reward_kl_penalty(data)

    def save_checkpoints(self) -> Any:
        if self.global_step == self._resumed_step:  # SkyRL ends with a save, even if it took no step
            return str(self.run_checkpoints.start)
        num_to_keep = self.cfg.trainer.max_ckpts_to_keep
        with self.run_checkpoints.saving(self.global_step, num_to_keep, self._delete_models) as folder:
            self._kl.save(folder, self.reward_kl_controller)
            return super().save_checkpoints()

    def _delete_models(self, step_folder: Path) -> None:
        critics = {CRITIC: critic_of(self._policy.client)} if self.has_critic else {}
        for name, model in {"policy": self._policy, **critics}.items():
            for folder in (step_folder / name / UNDER_AN_EXPORT, step_folder / name):
                model.delete(folder)

    def load_checkpoints(self) -> Any:
        with self.run_checkpoints.loading():
            loaded = super().load_checkpoints()
        if self.run_checkpoints.start:
            self._resumed_step = loaded[0]
        if self.run_checkpoints.report_if_finished(loaded[0], self.total_training_steps):
            self.cfg.trainer.epochs = 0  # SkyRL checks its limit of steps only after a step
        return loaded
