"""How verl's SFT trainers save, resume and prune on the Arctic backend."""

from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from arctic_core import ArcticRLClientConfig, Origin
from arctic_plugins.adapter.run_checkpoints import RunCheckpoints
from arctic_plugins.adapter.supervised_reporter import SupervisedReporter
from arctic_plugins.tasks.run_origin import examples_fact
from arctic_plugins.verl.checkpoints import LAYOUT
from arctic_plugins.verl.learner import Learner, delete_saved


def open_run(config: DictConfig, dataset: Any, client_config: ArcticRLClientConfig) -> RunCheckpoints:
    """Also points `config` at the checkpoint and the folder that were chosen."""
    trainer, data = config.trainer, config.data
    files = [data.train_files] if isinstance(data.train_files, str) else data.train_files
    # Without a seed, verl draws another subset at each launch.
    is_random = data.get("train_max_samples", -1) > 0 and data.get("shuffle") and data.get("seed") is None
    messages = None if is_random else getattr(dataset, "messages", None)
    fact = examples_fact(len(dataset), files, messages.__getitem__ if isinstance(messages, list) else None)
    # Unlike verl's RL trainer, this one takes `resume_from_path` under `auto` too.
    resume = trainer.resume_mode != "disable" and (trainer.resume_from_path or True)
    origin = Origin.of(client_config, data=fact)
    run = RunCheckpoints(LAYOUT, trainer.default_local_dir, origin, resume, saves=True)
    trainer.default_local_dir = str(run.folder)
    trainer.resume_mode = "resume_path" if run.start else "disable"
    trainer.resume_from_path = run.start and str(run.start)
    return run


class OwnedCheckpoints:
    """Goes around verl's `CheckpointHandler`, which still writes the loader's state and its marker."""

    def __init__(
        self, handler: Any, run: RunCheckpoints, learner: Learner, reporter: SupervisedReporter
    ) -> None:
        self._handler, self._run, self._learner, self._reporter = handler, run, learner, reporter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handler, name)

    def save_checkpoint(self, step: int) -> Path:
        delete = partial(delete_saved, self._learner.model)
        with (
            self._reporter.timing("saving"),
            self._run.saving(step, self._handler.max_ckpt_to_keep, delete) as folder,
        ):
            self._handler.save_checkpoint(step=step)
        return folder

    def load_checkpoint(self) -> int:
        with self._run.loading():
            self._handler.load_checkpoint()
        # verl takes the step from the first `global_step_` in the path, which may be a parent's.
        step = int(self._run.start.name.rpartition("_")[2]) if self._run.start else 0
        loader = self._handler.train_dataloader
        if step % len(loader) == 0:  # restored at the end of an epoch, it would yield nothing for the next
            loader.next_iter_state = None
        return step
