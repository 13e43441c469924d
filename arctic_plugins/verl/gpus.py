"""The GPUs that a verl recipe asks for, which become the backend's. verl itself then places no model."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from arctic_plugins.adapter.placement import Placement
from arctic_plugins.verl import modes
from arctic_plugins.verl.engines import Engine

ROLLOUT = "actor_rollout_ref.rollout"
UNUSED_SIZES = tuple(f"{ROLLOUT}.{kind}_parallel_size" for kind in ("expert", "moe_tensor", "pipeline_model"))
# verl would place its own engines by these. At 1, it runs one forwarder and one rollout server.
KEYS = (
    *("trainer.nnodes", "trainer.n_gpus_per_node", f"{ROLLOUT}.n_gpus_per_node"),
    *(f"{ROLLOUT}.tensor_model_parallel_size", f"{ROLLOUT}.data_parallel_size", *UNUSED_SIZES),
)
# Where the config keeps the recipe's own values of them.
AS_STATED = "recipe_placement"


def leave_one_forwarder(config: DictConfig) -> None:
    for key in KEYS:
        OmegaConf.update(config, f"{AS_STATED}.{key}", _stated(config, key), force_add=True)
        OmegaConf.update(config, key, 1, force_add=True)


def _stated(config: DictConfig, key: str) -> int:
    return int(OmegaConf.select(config, f"{AS_STATED}.{key}") or OmegaConf.select(config, key) or 1)


def num_trainer_gpus(config: DictConfig) -> int:
    """verl puts the actor, the reference and the critic on all of these."""
    return _stated(config, "trainer.nnodes") * _stated(config, "trainer.n_gpus_per_node")


def placement(config: DictConfig, block: Mapping[str, Any], actor: Engine, *others: Engine) -> Placement:
    """`block` is `remote_backend`, and `others` are the further models on the trainer's GPUs."""
    training = sampling = num_trainer_gpus(config)
    colocate: bool | None = True
    if modes.trainer_mode(config) == "separate_async":
        nodes = config.actor_rollout_ref.rollout.nnodes
        sampling = nodes * _stated(config, f"{ROLLOUT}.n_gpus_per_node") or training
        colocate = None if others or not nodes else False  # False would give each model GPUs of its own
    if any(block.get(f"{role}_gpus") for role in ("training", "sampling")):
        colocate = None  # the recipe's sharing was for its own counts
    tp_size = min(_stated(config, f"{ROLLOUT}.tensor_model_parallel_size"), sampling)
    sizes = actor.parallel_sizes()
    unused = sizes.pop("other_sizes") | {key: _stated(config, key) for key in UNUSED_SIZES}
    for own in (other.parallel_sizes() for other in others):
        unused |= own["other_sizes"] | dict([own["ep_size"], own["sp_size"]])
    return Placement(
        training_gpus=training,
        sampling_gpus=sampling - sampling % tp_size,  # as in verl, which starts whole replicas
        sampling_tp_size=tp_size,
        reference_gpus=training,
        colocate=colocate,
        other_sizes={key: size for key, size in unused.items() if size > 1},
        **sizes,
    )
