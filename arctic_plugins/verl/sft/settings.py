"""Reads the config of verl's SFT trainers: what becomes the client's config, and what must be refused."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tracking import Tracking

from arctic_core import ArcticRLClientConfig, Feature, model_position_limit
from arctic_plugins.adapter import remote_backend
from arctic_plugins.adapter.notices import notify
from arctic_plugins.adapter.placement import Placement
from arctic_plugins.verl import optimizers
from arctic_plugins.verl.engines import Engine

# Keys that would change the result, each with the values that we can honour.
SUPPORTED: dict[str, tuple[Any, ...]] = {
    "checkpoint.async_save": (False,),
    "data.pad_mode": ("no_padding",),  # as in all of verl's own engines
    "data.truncation": ("error", "left", "right"),
    "trainer.default_hdfs_dir": (),
    "trainer.profile_interval": ([-1, -1],),
    "trainer.resume_mode": ("auto", "disable", "resume_path"),
}
# The sizes of the groups of ranks that get the same examples, under each engine's names.
MODEL_PARALLEL_SIZES = (
    *("ulysses_sequence_parallel_size", "ulysses_parallel_size", "context_parallel_size", "cp_size"),
    *("tensor_model_parallel_size", "tensor_parallel_size", "tp_size"),
    *("pipeline_model_parallel_size", "pipeline_parallel_size", "pp_size"),
)


def block(config: DictConfig) -> dict[str, Any]:
    given: Any = config.get("remote_backend")
    return OmegaConf.to_container(given, resolve=True) if given else {}  # type: ignore[return-value]


def _num_gpus(config: DictConfig) -> int:
    return int(config.trainer.nnodes * config.trainer.n_gpus_per_node)


def _trainer_problems(config: DictConfig) -> list[str]:
    """What verl's loop would stop at, in some cases only after a step."""
    trainer, problems = config.trainer, []
    for key in ("save_freq", "test_freq"):
        if trainer[key] != "after_each_epoch" and not (isinstance(trainer[key], int) and trainer[key]):
            problems.append(f"trainer.{key}={trainer[key]} (use -1, a number of steps or after_each_epoch)")
    if not config.data.val_files and str(trainer.test_freq)[0] not in "-0":
        problems.append(
            f"trainer.test_freq={trainer.test_freq} without data.val_files (give those, or use -1)"
        )
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        problems.append("trainer.resume_mode=resume_path without trainer.resume_from_path (give that)")
    loggers = [trainer.logger] if isinstance(trainer.logger, str) else trainer.logger
    if unknown := sorted(set(loggers) - {*Tracking.supported_backend, "tracking"}):
        problems.append(f"trainer.logger with {unknown} (use any of {', '.join(Tracking.supported_backend)})")
    return problems


def client_config(config: DictConfig, *, config_only: bool = False) -> ArcticRLClientConfig:
    engine, data = Engine(config, "model", "engine", "optim"), config.data
    problems = remote_backend.unsupported(SUPPORTED, partial(OmegaConf.select, config))
    remote_backend.refuse(problems + engine.problems() + _trainer_problems(config))
    for section in (config.engine, config.checkpoint, config.profiler):
        omega_conf_to_dataclass(section)  # which checks it
    remote_backend.name_ignored(engine.ignored())
    limit = None if config_only else model_position_limit(config.model.path)
    derived = engine.settings(config_only=config_only) | {
        "sampling_gpus": 0,
        "log_prob_gpus": 0,
        "seed": config.trainer.seed,
        "max_seq_len": min(data.max_length, limit or data.max_length),
        "max_tokens_per_micro_batch": data.max_token_len_per_gpu,
        "requires": {Feature.SCORING} if data.val_files else set(),
    }
    asked = Placement(training_gpus=_num_gpus(config), sampling_gpus=0, **engine.parallel_sizes())
    return remote_backend.client_config(block(config), derived, asked)


def learning_rate(config: DictConfig, total_steps: int) -> Callable[[int], float]:
    return optimizers.schedule(config.optim, total_steps)


def round_batch_size(config: DictConfig) -> None:
    """Under torchrun, each data-parallel rank takes a whole share of the batch, and verl drops the rest."""
    group_size = math.prod(config.engine.get(key) or 1 for key in MODEL_PARALLEL_SIZES)
    size, num_ranks = config.data.train_batch_size, max(1, _num_gpus(config) // group_size)
    if size > num_ranks and (rest := size % num_ranks):
        config.data.train_batch_size = size - rest
        notify(
            f"As verl's {num_ranks} ranks would, each step takes {size - rest} examples instead of {size}."
        )
