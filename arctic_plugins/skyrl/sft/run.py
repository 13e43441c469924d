"""What an SFT run holds once its backend has started: the policy, its schedule and its checkpoints."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from arctic_core import ArcticRLClientConfig, Fact, Origin, Sample
from arctic_plugins.adapter import supervised
from arctic_plugins.adapter.run_checkpoints import Layout, RunCheckpoints
from arctic_plugins.adapter.supervised_reporter import SupervisedReporter
from arctic_plugins.skyrl.dispatch import UNDER_AN_EXPORT
from arctic_plugins.skyrl.sft import settings
from arctic_plugins.skyrl.sft.position import Position
from arctic_plugins.tasks.run_origin import examples_fact

LAYOUT = Layout(
    latest_file="latest_ckpt_global_step.txt",
    folder_key="ckpt_path",
    fresh="resume_from=null",
    from_path="resume_from=",
)


def _data_fact(sft: Any, dataset: Any) -> Fact:
    def example(index: int) -> list[list[int]]:
        row = dataset[index]
        return [list(map(int, row[key])) for key in ("input_ids", "loss_mask")]

    return examples_fact(len(dataset), sft.pretokenized_dataset_paths or sft.train_datasets, example)


def _open_checkpoints(trainer: Any, config: ArcticRLClientConfig) -> RunCheckpoints:
    """Also points the trainer at the checkpoint and the folders that were chosen."""
    sft, exporting, loader = trainer.sft_cfg, trainer.cfg.trainer, trainer.train_dataloader
    origin = Origin.of(config, **{"data": _data_fact(sft, loader.dataset)} if loader else {})
    resume = bool(sft.ckpt_path) if sft.resume_from == "latest" else sft.resume_from or False
    exports = sft.hf_save_interval > 0
    # Without `ckpt_path`, SkyRL saves only at its interval or for a callback, and in the working folder.
    saves = bool(sft.ckpt_path or sft.ckpt_interval > 0)
    root = sft.ckpt_path or (exporting.export_path if exports and not saves else "")
    run = RunCheckpoints(LAYOUT, root, origin, resume, saves=saves or exports)
    sft.resume_from = str(run.start or "")
    if sft.ckpt_path:
        sft.ckpt_path = exporting.ckpt_path = str(run.folder)
    if exports:
        exporting.export_path = str(run.export_folder(exporting.export_path, ("global_step_*",)))
    return run


class SFTRun:
    def __init__(self, trainer: Any, reporter: SupervisedReporter, resources: ExitStack) -> None:
        """The checkpoints are opened before the backend starts, so that a refused resume costs nothing."""
        config, loader = settings.client_config(trainer), trainer.train_dataloader
        self._trainer, self.reporter = trainer, reporter
        self._schedule = settings.learning_rate(trainer)
        self.position = Position(loader, trainer.loader_state) if loader else None
        if loader:
            supervised.refuse_images("pixel_values" in loader.dataset[0])
        self.checkpoints = resources.enter_context(closing(_open_checkpoints(trainer, config)))
        self.policy = supervised.start_policy(config, trainer.remote_backend, resources)

    @property
    def learning_rate(self) -> float:
        return self._schedule(self.policy.num_steps)

    def backward(self, samples: Sequence[Sample]) -> float:
        with self.reporter.timing("training"):
            loss = supervised.backward(self.policy, samples)
        shared = self.policy.shared_token_fraction(samples)
        self.reporter.add(self._trainer.global_step, {"train/shared_tokens": shared})
        return loss

    def step(self) -> float:
        with (
            self.reporter.timing("training"),
            self.checkpoints.rescue.updating(self._trainer.global_step, self.position, None),
        ):
            return self.policy.step(self.learning_rate).grad_norm

    @contextmanager
    def saving(self, step: int, num_to_keep: int) -> Iterator[None]:
        def delete(step_folder: Path) -> None:
            for folder in (step_folder / "policy" / UNDER_AN_EXPORT, step_folder / "policy"):
                self.policy.delete(folder)

        with self.reporter.timing("saving"), self.checkpoints.saving(step, num_to_keep, delete):
            yield

    def save(self, folder: Path) -> None:
        exports = Path(self._trainer.cfg.trainer.export_path).resolve()
        is_shared = exports == self.checkpoints.folder.resolve()
        self.policy.client.save_checkpoint(folder / UNDER_AN_EXPORT if is_shared else folder).result()
