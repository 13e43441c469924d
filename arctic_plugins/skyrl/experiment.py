"""SkyRL's experiment, with the backend in place of its workers and inference engines."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.train.dataset import PromptDataset
from skyrl.train.entrypoints.main_base import BasePPOExp

from arctic_core import ArcticRLClient, ConfigError, create_arctic_rl_client, report_config
from arctic_plugins.policy import Policy
from arctic_plugins.skyrl import settings
from arctic_plugins.skyrl.inference import ArcticGenerator, ArcticInference
from arctic_plugins.skyrl.problems import ENV_CLASS, ProblemDataset
from arctic_plugins.skyrl.trainer import ArcticAsyncTrainer, ArcticTrainer
from arctic_plugins.tasks import Task


class ArcticExperiment(BasePPOExp):
    cfg: Any

    def __init__(self, cfg: Any) -> None:
        settings.prepare(cfg)
        settings.fit_placement(cfg)
        self._config = settings.client_config(cfg, cfg.remote_backend)
        self._clients = ExitStack()
        super().__init__(cfg)

    def _dataset(self, key: str) -> PromptDataset:
        is_ours = self.cfg.environment.env_class == ENV_CLASS
        if not is_ours and any(self.cfg.task.values()):
            raise ConfigError(f"The task block needs environment.env_class={ENV_CLASS}.")
        kind = partial(ProblemDataset, task=Task.of(self.cfg.task)) if is_ours else PromptDataset
        try:
            return kind(settings.read(self.cfg, key), self.tokenizer, self.cfg.trainer.max_prompt_length, 0)
        except FileNotFoundError as error:
            raise ConfigError(f"{key}: {error}") from error

    def get_train_dataset(self) -> PromptDataset:
        dataset, trainer = self._dataset("data.train_data"), self.cfg.trainer
        if len(dataset) < trainer.train_batch_size:
            raise ConfigError(
                f"data.train_data has {len(dataset)} prompts within trainer.max_prompt_length="
                f"{trainer.max_prompt_length}, fewer than "
                f"trainer.train_batch_size={trainer.train_batch_size}."
            )
        return dataset

    def get_eval_dataset(self) -> PromptDataset | None:
        wanted = self.cfg.trainer.eval_interval > 0
        dataset = self._dataset("data.val_data") if wanted and self.cfg.data.val_data else None
        if wanted and not dataset:
            raise ConfigError(
                "data.val_data has no prompt that fits. Give some, or set trainer.eval_interval=-1."
            )
        return dataset

    def get_generator(self, cfg: Any, tokenizer: Any, inference_engine_client: Any) -> Any:
        return ArcticGenerator(cfg.generator, cfg.environment.skyrl_gym, inference_engine_client, tokenizer)

    def _start(self, **changes: Any) -> ArcticRLClient:
        return self._clients.enter_context(create_arctic_rl_client(self._config.replace(**changes)))

    def _setup_trainer(self) -> Any:
        cfg = self.cfg
        for folder in (cfg.trainer.export_path, cfg.trainer.ckpt_path):
            os.makedirs(folder, exist_ok=True)
        self.tracker = self.get_tracker()
        report_config(self.get_cfg_as_str(cfg))
        if settings.has_separate_reference(cfg):
            alone = {"training_gpus": 0, "sampling_gpus": 0, "log_prob_gpus": self._config.log_prob_gpus or 1}
            reference = self._start(**alone, model_name=cfg.trainer.ref.model.path, lora=None, requires=())
            client = self._start(log_prob_gpus=0)
        else:
            client = reference = self._start()
        inference = ArcticInference(
            client, get_sampling_params_for_backend("vllm", cfg.generator.sampling_params)
        )
        trainer = self.trainer = (ArcticAsyncTrainer if cfg.trainer.fully_async.enabled else ArcticTrainer)(
            policy=Policy(client, merge_lora=cfg.remote_backend.get("merge_lora", False)),
            reference=reference,
            cfg=cfg,
            tracker=self.tracker,
            tokenizer=self.tokenizer,
            train_dataset=self.train_dataset,
            eval_dataset=self.eval_dataset,
            inference_engine_client=inference,
            generator=self.get_generator(cfg, self.tokenizer, inference),
            callbacks=[inference],
        )
        trainer.trajectory_logger = self.get_trajectory_logger()
        trainer.build_models()
        return trainer

    def run(self) -> None:
        with self._clients:
            super().run()
