"""verl's SFT trainers, with the backend in place of their workers. Their loops run unchanged."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.trainer import sft_trainer, sft_trainer_ray

from arctic_core import ArcticRLClientConfig, ConfigError
from arctic_core.adapter_kit import report_config
from arctic_plugins.adapter import supervised
from arctic_plugins.adapter.supervised_reporter import SupervisedReporter
from arctic_plugins.verl.learner import Learner
from arctic_plugins.verl.sft import settings, upstream
from arctic_plugins.verl.sft.checkpoints import OwnedCheckpoints, open_run
from arctic_plugins.verl.sft.worker import ArcticSFTWorker, ArcticSFTWorkerGroup


class OnBackend(upstream.TrainerHooks):
    worker_class: type[ArcticSFTWorker]
    resources: ExitStack
    """Whoever runs the program closes it, since verl's trainer has no method that ends it."""
    ckpt_handler: Any
    engine: Any
    training_client: Any

    def __init__(self, config: DictConfig, *arguments: Any, **keywords: Any) -> None:
        self.check(config, config_only=True)
        self._reporter = SupervisedReporter()
        self.prepare(config)
        super().__init__(config, *arguments, **keywords)
        self.device_name = "cpu"  # the loop only adds up metrics there
        self._last_step = min(self.total_training_steps, self.steps_per_epoch * config.trainer.total_epochs)
        self._worker.global_step = self.resume_global_step
        self._reporter.start(self.resume_global_step, self._last_step)

    @classmethod
    def check(cls, config: DictConfig, *, config_only: bool) -> ArcticRLClientConfig:
        upstream.refuse_own_workers(cls)
        return settings.client_config(config, config_only=config_only)

    def prepare(self, config: DictConfig) -> None:
        """Changes `config` before verl reads it."""

    def build_worker(self) -> None:
        self.training_client = self.engine = self._worker = self.worker_class(self._reporter)
        self.loss_fn = self._worker.loss_fn

    def _check_data(self) -> None:
        size = self.config.data.train_batch_size
        for key, loader in (("train_files", self.train_dataloader), ("val_files", self.val_dataloader)):
            if loader is not None and not len(loader):
                raise ConfigError(
                    f"data.{key} has {len(loader.dataset)} examples, fewer than data.train_batch_size="
                    f"{size}, and verl drops a batch that is not full. Give more, or lower that."
                )
        supervised.refuse_images(self.train_dataset[0].get("multi_modal_inputs"))

    def build_checkpoint_handler(self, build: Callable[[], None]) -> None:
        """The run is opened before the backend starts, so that a refused resume costs nothing."""
        config, client_config = self.config, settings.client_config(self.config)
        self._check_data()
        schedule = settings.learning_rate(config, self.total_training_steps)
        self._run = self.resources.enter_context(closing(open_run(config, self.train_dataset, client_config)))
        report_config(OmegaConf.to_yaml(config))
        self._policy = supervised.start_policy(client_config, settings.block(config), self.resources)
        learner = Learner(self._policy, self.checkpoint_config, schedule)
        tokenizer = self.model_config.tokenizer, config.model.custom_chat_template
        self._worker.connect(learner, self._run.rescue, self.train_dataloader, tokenizer)
        build()
        self.ckpt_handler = OwnedCheckpoints(self.ckpt_handler, self._run, learner, self._reporter)

    def fit(self) -> None:
        run, worker = self._run, self._worker
        try:
            # verl looks at its limit of steps only after a step.
            if not run.report_if_finished(worker.global_step, self._last_step):
                super().fit()
        except Exception:
            self._reporter.finish_step()
            run.rescue.save(self._policy.client, self.ckpt_handler.save_checkpoint)
            raise
        if run.rescue.has_unsaved_update:  # the epochs have run out before `total_training_steps`
            self.ckpt_handler.save_checkpoint(worker.global_step)
        self._reporter.finish(run.last_checkpoint)


class ArcticSFTTrainer(OnBackend, sft_trainer.SFTTrainer):
    worker_class = ArcticSFTWorker

    def prepare(self, config: DictConfig) -> None:
        settings.round_batch_size(config)


class ArcticRaySFTTrainer(OnBackend, sft_trainer_ray.SFTTrainer):
    worker_class = ArcticSFTWorkerGroup
