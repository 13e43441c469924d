"""SkyRL's experiment, with the backend in place of its workers and inference engines."""

import inspect
from contextlib import ExitStack, closing
from copy import deepcopy
from functools import partial
from typing import Any

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_sampling_params_for_backend
from skyrl.train.dataset import PromptDataset
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.fully_async_trainer import FullyAsyncRayPPOTrainer
from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator
from skyrl.train.generators.skyrl_vlm_generator import SkyRLVLMGymGenerator
from skyrl.train.opd import teacher_launch
from skyrl.train.trainer import RayPPOTrainer

from arctic_core import ConfigError, create_arctic_rl_client
from arctic_core.adapter_kit import report_config
from arctic_plugins.adapter.placement import announce
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.skyrl import images, settings, upstream
from arctic_plugins.skyrl.checkpoints import open_run
from arctic_plugins.skyrl.host import replaced
from arctic_plugins.skyrl.inference import ArcticGenerator, ArcticInference
from arctic_plugins.skyrl.problems import ENV_CLASS, ProblemDataset
from arctic_plugins.skyrl.teacher import TEACHER, TeacherDeployment
from arctic_plugins.skyrl.trainer import ArcticTrainer, on_backend
from arctic_plugins.skyrl.version import BLOCKS
from arctic_plugins.tasks import Task

# Ours do not call the next class's, so a class that has one of these must come before ours.
GETTERS = ("get_train_dataset", "get_eval_dataset", "get_generator", "get_trainer")
REPLACED = (*GETTERS, upstream.INFERENCE_METHOD, upstream.SETUP_METHOD)


class ArcticExperiment(upstream.ExperimentHooks):
    """A subclass may override any of `BasePPOExp`'s methods. What cannot take effect is refused by name."""

    cfg: Any

    def __init__(self, cfg: Any, *arguments: Any, **keywords: Any) -> None:
        later = type(self).__mro__[type(self).__mro__.index(ArcticExperiment) :]
        upstream.refuse_overrides(later, ArcticExperiment, REPLACED, "list its class before ArcticExperiment")
        self._refuse_overrides(["get_colocate_pg"], "remove it: the backend places the models")
        self._read_config(cfg)
        self._clients = ExitStack()
        self._inference: ArcticInference | None = None
        super().__init__(cfg, *arguments, **keywords)

    def _refuse_overrides(self, names: list[str], remedy: str) -> None:
        upstream.refuse_overrides(type(self).__mro__, ArcticExperiment, names, remedy)

    def _read_config(self, cfg: Any) -> None:
        for name in BLOCKS:  # which a config that the user has parsed lacks
            vars(cfg).setdefault(name, {})
        settings.prepare(cfg)
        settings.validate(cfg)
        self.client_config = settings.client_config(cfg, cfg.remote_backend)
        self._as_read = deepcopy(vars(cfg))

    def _read_changes(self) -> None:
        if self._inference is None and vars(self.cfg) != self._as_read:  # a subclass has changed it since
            self._read_config(self.cfg)

    def _dataset(self, key: str) -> PromptDataset:
        is_ours = self.cfg.environment.env_class == ENV_CLASS
        if not is_ours and any(self.cfg.task.values()):
            raise ConfigError(f"The task block needs environment.env_class={ENV_CLASS}.")
        options = {"task": Task.of(self.cfg.task), "options": self.cfg.generator.chat_template_kwargs}
        options["processor"] = partial(images.processor, self.cfg)
        kind = partial(ProblemDataset, **options) if is_ours else PromptDataset
        try:
            dataset = kind(
                settings.read(self.cfg, key), self.tokenizer, self.cfg.trainer.max_prompt_length, 0
            )
        except FileNotFoundError as error:
            raise ConfigError(f"{key}: {error}") from error
        if isinstance(dataset, ProblemDataset) and dataset.has_images:
            self.cfg.generator.vision_language_generator = True
        return dataset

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

    def get_colocate_pg(self, timeout: int = 0) -> None:
        """The backend places the models."""

    def get_generator(self, cfg: Any, tokenizer: Any, inference_engine_client: Any) -> Any:
        kind = images.ArcticVLMGenerator if cfg.generator.vision_language_generator else ArcticGenerator
        return kind(cfg.generator, cfg.environment.skyrl_gym, inference_engine_client, tokenizer)

    def get_trainer(self, cfg: Any, *arguments: Any, **keywords: Any) -> Any:
        """SkyRL's own. Ours is mixed into whichever trainer this returns."""
        kind = FullyAsyncRayPPOTrainer if cfg.trainer.fully_async.enabled else RayPPOTrainer
        if arguments:  # SkyRL's hook takes them in another order than its trainer
            names = list(inspect.signature(BasePPOExp.get_trainer).parameters)[2:]
            keywords |= dict(zip(names, arguments, strict=False))
        return kind(cfg=cfg, **keywords)

    def start_backend(self) -> Any:
        """Returns the inference client."""
        cfg = self.cfg
        if self._inference is not None:
            return self._inference
        self._read_changes()
        announce(self.client_config)
        client = self._clients.enter_context(create_arctic_rl_client(self.client_config))
        self._models = Policy(client, merge_lora=cfg.remote_backend.get("merge_lora", False)), client
        default_params = get_sampling_params_for_backend("vllm", cfg.generator.sampling_params)
        renderer = images.Renderer(cfg) if client.config.images else None
        self._inference = ArcticInference(client, default_params, renderer)
        return self._inference

    def build_trainer(self) -> Any:
        cfg = self.cfg
        self._read_changes()
        run = self._clients.enter_context(
            closing(open_run(cfg, self.train_dataset or [], self.client_config))
        )
        self._as_read = deepcopy(vars(cfg))
        self.tracker = self.get_tracker()
        report_config(self.get_cfg_as_str(cfg))
        inference = self.get_inference_client()
        if self._inference is None:  # any other sampler would never get the trained weights
            self._refuse_overrides(["get_inference_client", upstream.INFERENCE_METHOD], "call super() in it")
        trainer = self.trainer = on_backend(self.their_trainer(inference), *self._models)
        trainer.run_checkpoints = run
        trainer.add_callback(self._inference)
        trainer.trajectory_logger = self.get_trajectory_logger()
        trainer.build_models()
        return trainer

    def their_trainer(self, inference: Any) -> Any:
        """The trainer, with its generator, as the hooks build them."""
        settings.switch_off_workers(self.cfg)
        generator = self.get_generator(self.cfg, self.tokenizer, inference)
        if isinstance(generator, SkyRLVLMGymGenerator):
            upstream.mix_in(images.ArcticVLMGenerator, generator)
        elif isinstance(generator, SkyRLGymGenerator):
            upstream.mix_in(ArcticGenerator, generator)
        return self.get_trainer(
            cfg=self.cfg,
            tracker=self.tracker,
            tokenizer=self.tokenizer,
            train_dataset=self.train_dataset,
            eval_dataset=self.eval_dataset,
            inference_engine_client=inference,
            generator=generator,
            colocate_pg=self.colocate_pg,
        )

    def check_trainer(self, trainer: Any) -> Any:
        if not isinstance(trainer, ArcticTrainer):
            self._refuse_overrides([upstream.SETUP_METHOD], "call super() in it")
        return trainer

    def run(self) -> None:
        if "client_config" not in vars(self):
            self._refuse_overrides(["__init__"], "call super() in it")
        teacher = TeacherDeployment(lambda: self._models[0].client.model(TEACHER))
        packages = tuple(upstream.package_of(kind) for kind in type(self).__mro__)
        with self._clients, replaced(teacher_launch.launch_teacher, lambda cfg: (teacher, None), packages):
            super().run()


def with_backend(experiment: Any) -> type[ArcticExperiment]:
    """A subclass of `BasePPOExp`, as one of `ArcticExperiment`."""
    if not (isinstance(experiment, type) and issubclass(experiment, BasePPOExp)):
        raise ConfigError(f"experiment={experiment!r} must be a subclass of ArcticExperiment or BasePPOExp.")
    if issubclass(experiment, ArcticExperiment):
        return experiment
    if experiment is BasePPOExp:
        return ArcticExperiment
    return type(experiment.__name__, (experiment, ArcticExperiment), {})
