"""A user's own RL program, whose `BasePPOExp` is `ArcticExperiment` and whose config takes our blocks."""

import glob
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from skyrl.backends.skyrl_train.workers.worker import Worker
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.config.config import overrides_dict_to_dotlist
from skyrl.train.entrypoints.main_base import BasePPOExp

from arctic_core import ArcticRLClientConfig, ConfigError, Launch
from arctic_plugins.adapter import remote_backend
from arctic_plugins.adapter.notices import notify
from arctic_plugins.adapter.programs import Checked
from arctic_plugins.skyrl import host, upstream
from arctic_plugins.skyrl.experiment import ArcticExperiment
from arctic_plugins.skyrl.inference import WithoutServer
from arctic_plugins.skyrl.overrides import parse_overrides
from arctic_plugins.skyrl.problems import ENV_CLASS, check_task
from arctic_plugins.skyrl.trainer import mix_in_ours
from arctic_plugins.skyrl.version import BLOCKS, split_arguments

DATA_FILES = (".parquet", ".json", ".jsonl")


@contextmanager
def _on_backend(launch: Launch, experiments: list[Any]) -> Iterator[Launch]:
    """Yields the launch without our keys, which the program's own parser might refuse."""
    theirs, ours = split_arguments(launch.arguments)
    parse, build = inspect.unwrap(vars(SkyRLTrainConfig)["from_cli_overrides"]), ArcticExperiment.__init__
    known_workers = upstream.users_subclasses(Worker)

    def from_cli_overrides(kind: Any, args: Any) -> Any:
        given = overrides_dict_to_dotlist(args) if isinstance(args, dict) else args
        return parse_overrides([*given, *ours], kind, parse)

    def build_experiment(experiment: Any, cfg: Any, *arguments: Any, **keywords: Any) -> None:
        experiments.append(experiment)
        workers = sorted(each.__name__ for each in upstream.users_subclasses(Worker) - known_workers)
        remote_backend.refuse(
            [f"the worker class {name} (remove it: the backend does that work)" for name in workers]
        )
        for name in set(BLOCKS) - vars(cfg).keys():  # the program has built its config in some other way
            setattr(cfg, name, getattr(parse_overrides([]), name))
        build(experiment, cfg, *arguments, **keywords)

    with ExitStack() as changes:
        changes.enter_context(host.replaced(BasePPOExp, ArcticExperiment))
        changes.enter_context(patch.object(ArcticExperiment, "__init__", build_experiment))
        parser: Any = classmethod(from_cli_overrides)
        changes.enter_context(patch.object(SkyRLTrainConfig, "from_cli_overrides", parser))
        yield replace(launch, arguments=theirs)


def run(launch: Launch) -> None:
    experiments: list[Any] = []
    with _on_backend(launch, experiments) as own:
        host.run(own)
    if not experiments:
        raise ConfigError(f"{launch.target} has built no BasePPOExp, so it has not trained on the backend.")


def check(launch: Launch, *, only_config: bool) -> ArcticRLClientConfig:
    def stop(experiment: Any, cfg: Any) -> None:
        """In the place of SkyRL's constructor, which loads the tokenizer and the data."""
        experiment.cfg = cfg
        if not only_config:
            _check_data(experiment)
        _check_classes(experiment)
        raise Checked(experiment.client_config)

    with _on_backend(launch, []) as own, patch.object(BasePPOExp, "__init__", stop):
        return host.check(own, only_config=only_config)


def _check_data(experiment: Any) -> None:
    cfg = experiment.cfg
    if type(experiment).get_train_dataset is not ArcticExperiment.get_train_dataset:
        return
    if cfg.environment.env_class == ENV_CLASS:
        check_task(cfg)
        return
    for key in ("train_data", "val_data")[: 1 + (cfg.trainer.eval_interval > 0)]:
        for source in getattr(cfg.data, key) or ():
            is_file = source.endswith(DATA_FILES) and "://" not in source
            if is_file and not glob.glob(source) and not Path(source).exists():
                raise ConfigError(f"data.{key} has {source}, which does not exist.")


class _BlankTokenizer:
    """As much of one as SkyRL's generator needs to be built."""

    eos_token_id = 0

    def apply_chat_template(self, messages: Any, add_generation_prompt: bool = False, **_: Any) -> list[int]:
        return [self.eos_token_id] * (len(messages) + add_generation_prompt)


class _BlankPrompts(list[None]):
    collate_fn = list


def _check_classes(experiment: Any) -> None:
    """SkyRL's generator and trainers check further settings as they are built, so build them on blanks."""
    experiment.tokenizer = _BlankTokenizer()
    experiment.train_dataset = _BlankPrompts([None] * experiment.cfg.trainer.train_batch_size)
    experiment.tracker = experiment.eval_dataset = experiment.colocate_pg = None
    try:
        mix_in_ours(experiment.their_trainer(WithoutServer()))
    except (AttributeError, TypeError) as error:
        notify(f"The generator and the trainer were not checked, as they need more than the config: {error}")
