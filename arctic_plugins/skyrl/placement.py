"""The GPUs and parallel sizes that a SkyRL recipe asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any
from unittest.mock import patch

from arctic_plugins.adapter.placement import Placement
from arctic_plugins.skyrl import megatron

ENGINE = "generator.inference_engine"
MEGATRON_SIZES = (
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "pipeline_model_parallel_size",
    "tensor_model_parallel_size",
)


def num_gpus(cfg: Any, model: str) -> int:
    """Of "policy", "ref" or "critic", over all nodes."""
    nodes, per_node = attrgetter(f"{model}_num_nodes", f"{model}_num_gpus_per_node")(cfg.trainer.placement)
    return int(nodes * per_node)


def _sizes(cfg: Any, *keys: str) -> dict[str, int]:
    return {key: size for key in keys if (size := attrgetter(key)(cfg) or 1) != 1}


def _model_sizes(cfg: Any, model: str) -> dict[str, int]:
    names = [f"megatron_config.{name}" for name in MEGATRON_SIZES if megatron.is_used(cfg)]
    return _sizes(cfg, *(f"trainer.{model}.{name}" for name in names or ["sequence_parallel_size"]))


def of_trainer(cfg: Any) -> Placement:
    """The policy's part alone."""
    sizes = _model_sizes(cfg, "policy")
    experts = "trainer.policy.megatron_config.expert_model_parallel_size"
    name = "megatron_config.context_parallel_size" if megatron.is_used(cfg) else "sequence_parallel_size"
    sequence = f"trainer.policy.{name}"
    return Placement(
        training_gpus=num_gpus(cfg, "policy"),
        ep_size=(experts, sizes.pop(experts, 1)),
        sp_size=(sequence, sizes.pop(sequence, 1)),
        other_sizes=sizes,
    )


def of_run(cfg: Any, *, has_reference: bool) -> Placement:
    trainer, engine = of_trainer(cfg), cfg.generator.inference_engine
    unused = _sizes(cfg, f"{ENGINE}.expert_parallel_size", f"{ENGINE}.pipeline_parallel_size")
    unused |= _model_sizes(cfg, "ref") if has_reference else {}
    unused |= _sizes(cfg, "trainer.critic.sequence_parallel_size") if cfg.trainer.critic.model.path else {}
    return replace(
        trainer,
        sampling_gpus=engine_gpus(engine),
        sampling_tp_size=engine.tensor_parallel_size,
        reference_gpus=num_gpus(cfg, "ref"),
        # It is on by default, and the asynchronous trainer samples while it trains.
        colocate=cfg.trainer.placement.colocate_all and not cfg.trainer.fully_async.enabled,
        other_sizes={**trainer.other_sizes, **unused},
    )


def engine_gpus(engine: Any) -> int:
    per_engine = engine.tensor_parallel_size * engine.pipeline_parallel_size * engine.data_parallel_size
    return int(engine.num_engines * per_engine)


@contextmanager
def one_worker_each(cfg: Any) -> Iterator[None]:
    """For a while, `cfg` says nothing of how SkyRL's own workers would be laid out."""
    keys = [f"{ENGINE}.{kind}_parallel_size" for kind in ("data", "expert", "pipeline", "tensor")]
    keys.append(f"{ENGINE}.num_engines")
    for model in ("policy", "ref", "critic"):
        keys += [f"trainer.placement.{model}_num_{what}" for what in ("nodes", "gpus_per_node")]
        keys.append(f"trainer.{model}.sequence_parallel_size")
    with ExitStack() as changes:
        for parent, _, name in (key.rpartition(".") for key in keys):
            changes.enter_context(patch.object(attrgetter(parent)(cfg), name, 1))
        changes.enter_context(patch.object(cfg.trainer.placement, "colocate_all", False))
        yield
