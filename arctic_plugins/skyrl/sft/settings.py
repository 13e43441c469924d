"""Reads the config of SkyRL's SFT trainer: what becomes the client's config, and what must be refused.

SkyRL maps that config to its RL config, whose policy the RL adapter knows how to read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from skyrl.train.utils.tracking import Tracking

from arctic_core import ArcticRLClientConfig, ConfigError, Feature, model_position_limit
from arctic_plugins.adapter import remote_backend
from arctic_plugins.adapter.placement import Placement
from arctic_plugins.skyrl import host, placement, settings

PATH_KEYS = ("ckpt_path", "export_path", "resume_from")


def _sft_key(text: str) -> str:
    return text.replace("trainer.policy.", "")


@contextmanager
def _with_sft_keys() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(_sft_key(str(error))) from error


def _placement(cfg: Any) -> Placement:
    asked = placement.of_trainer(cfg)
    return replace(
        asked,
        sampling_gpus=0,
        ep_size=(_sft_key(asked.ep_size[0]), asked.ep_size[1]),
        sp_size=(_sft_key(asked.sp_size[0]), asked.sp_size[1]),
        other_sizes={_sft_key(key): size for key, size in asked.other_sizes.items()},
    )


def _problems(sft: Any) -> list[str]:
    given = vars(sft)
    problems = remote_backend.unsupported({"logger": tuple(Tracking.supported_backends)}, given.get)
    problems += [f"{key}={given[key]} (use a folder)" for key in PATH_KEYS if "://" in str(given[key])]
    if sft.dummy_run_full_ctx and not sft.max_length:
        problems.append("dummy_run_full_ctx without max_length (set that)")
    return problems


def _max_seq_len(trainer: Any) -> int | None:
    """Without `max_length`, the longest example's, since a service's default may be too short."""
    if length := trainer.sft_cfg.max_length:
        limit = None if host.config_only.get() else model_position_limit(trainer.sft_cfg.model.path)
        return int(min(length, limit or length))
    loaders = [trainer.train_dataloader, *(loader for _, loader in trainer.eval_dataloaders or ())]
    return max((_longest(loader.dataset) for loader in loaders if loader), default=None)


def _longest(dataset: Any) -> int:
    lengths = getattr(dataset, "sequence_lengths", None)
    return int(max((len(row["input_ids"]) for row in dataset) if lengths is None else lengths))


@_with_sft_keys()
def client_config(trainer: Any) -> ArcticRLClientConfig:
    sft, cfg = trainer.sft_cfg, trainer.cfg
    remote_backend.refuse(settings.policy_problems(cfg) + _problems(sft))
    settings.learning_rate(cfg, total_steps=1 + sft.optimizer_config.num_warmup_steps)
    derived = settings.policy_settings(cfg) | {
        "sampling_gpus": 0,
        "log_prob_gpus": 0,
        "seed": sft.seed,
        "max_seq_len": _max_seq_len(trainer),
        "requires": {Feature.SCORING} if sft.eval_dataset_names else set(),
    }
    if sft.use_sequence_packing:
        derived["max_tokens_per_micro_batch"] = sft.resolved_bin_capacity()
    return remote_backend.client_config(trainer.remote_backend, derived, _placement(cfg))


def num_steps(trainer: Any) -> int:
    sft = trainer.sft_cfg
    steps = sft.dummy_run_max_steps if sft.dummy_run_full_ctx else sft.num_steps
    steps = steps or sft.num_epochs * len(trainer.train_dataloader or [None])
    return int(min(steps, sft.max_training_steps or steps))


def learning_rate(trainer: Any) -> Callable[[int], float]:
    """SkyRL's workers are not told how long an epoch is, so there only `max_training_steps` ends a decay."""
    sft = trainer.sft_cfg
    is_in_epochs = not (sft.num_steps or sft.dummy_run_full_ctx)
    return settings.learning_rate(
        trainer.cfg, (is_in_epochs and sft.max_training_steps) or num_steps(trainer)
    )
