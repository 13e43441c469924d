"""SkyRL's SFT trainer, with our dispatch in place of its workers. Its loop runs unchanged."""

import json
import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from skyrl.train.utils.callbacks import TrainingCallback

from arctic_core import ArcticRLClientConfig
from arctic_core.adapter_kit import report_config
from arctic_plugins.adapter.supervised_reporter import HELD_OUT_LOSS, SupervisedReporter
from arctic_plugins.skyrl.sft import settings
from arctic_plugins.skyrl.sft.dispatch import ArcticSFTDispatch
from arctic_plugins.skyrl.sft.run import SFTRun
from arctic_plugins.skyrl.sft.upstream import TrainerHooks


class _Reporting(TrainingCallback):
    def on_train_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        trainer.arctic_run.reporter.start(callback_input.global_step, callback_input.total_steps)

    def on_step_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        trainer.arctic_run.reporter.finish_step()

    def on_eval_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        if losses := [value for name, value in callback_input.metrics.items() if name.endswith("/loss")]:
            trainer.arctic_run.reporter.add(
                callback_input.global_step, {HELD_OUT_LOSS: statistics.fmean(losses)}
            )

    def on_log(self, trainer: Any, callback_input: Any, control: Any) -> None:
        trainer.arctic_run.reporter.add(callback_input.global_step, callback_input.logs)

    def on_train_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        trainer.arctic_run.reporter.finish(trainer.arctic_run.checkpoints.last_checkpoint)


class ArcticSFTTrainer(TrainerHooks):
    remote_backend: Mapping[str, Any]
    resources: ExitStack
    """Whoever runs the program closes it, since a program need not call `shutdown`."""
    global_step: int
    _has_finished = False

    def __init__(self, cfg: Any, *arguments: Any, **keywords: Any) -> None:
        cfg.enable_ray_gpu_monitor = cfg.log_mfu = False  # they are about GPUs that SkyRL does not hold here
        super().__init__(cfg, *arguments, **keywords)
        self.check()
        self.add_callback(_Reporting())

    def check(self) -> ArcticRLClientConfig:
        self.check_as_skyrl_would()
        return settings.client_config(self)

    def build_dispatch(self) -> None:
        self.dispatch = ArcticSFTDispatch(lambda: self.arctic_run, self.data_parallel_size())

    @cached_property
    def arctic_run(self) -> SFTRun:
        report_config(
            json.dumps(asdict(self.sft_cfg) | {"remote_backend": self.remote_backend}, default=str, indent=2)
        )
        return SFTRun(self, SupervisedReporter(), self.resources)

    def load_checkpoint(self) -> int:
        run = self.arctic_run
        with run.checkpoints.loading():
            step: int = super().load_checkpoint()
        if run.position:
            run.position.finish_loading()
        if run.checkpoints.report_if_finished(step, settings.num_steps(self)):
            self._has_finished = True
        return step

    def save_checkpoint(self) -> str:
        run, sft = self.arctic_run, self.sft_cfg
        if self._has_finished:  # SkyRL ends with a save, even if it took no step
            return str(run.checkpoints.start)
        with (
            run.saving(self.global_step, sft.max_ckpts_to_keep),
            self.saving_loader_as(run.position.state_dict() if run.position else None),
            # SkyRL would prune whole folders by their names.
            patch.multiple(sft, ckpt_path=str(run.checkpoints.folder), max_ckpts_to_keep=-1),
        ):
            return str(super().save_checkpoint())

    def train(self) -> None:
        def save_as(step: int) -> Path:
            self.global_step = step
            return Path(self.save_checkpoint())

        try:
            super().train()
        except Exception:
            if run := vars(self).get("arctic_run"):
                run.reporter.finish_step()
                if self.sft_cfg.ckpt_path:
                    run.checkpoints.rescue.save(run.policy.client, save_as)
            raise
