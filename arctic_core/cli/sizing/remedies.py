"""Searches for the smallest changes of settings with which a run would fit."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Role
from arctic_core.cli.sizing.loads import Plan, plan
from arctic_core.cli.sizing.machines import Machine
from arctic_core.engine.memory_estimate import model_shape, uses_vllm
from arctic_core.errors import ArcticError

Changes = dict[str, Any]
"""Values by dotted key."""
Choices = dict[str, Sequence[Any]]
"""For each key, the values to try, from the mildest."""

LORA_RANK = 16
FEWEST_TOKENS = 512
MOST_WORKERS = 256
MOST_CHANGES = 4


def _changed(config: ArcticRLClientConfig, changes: Changes) -> ArcticRLClientConfig:
    settings = config.model_dump(include={"lora", "models"})
    for key, value in changes.items():
        *path, last = key.split(".")
        block = settings
        for name in path:
            block[name] = block.get(name) or {}
            block = block[name]
        block[last] = value
    return config.replace(**settings)


def _try(config: ArcticRLClientConfig, machines: Sequence[Machine], changes: Changes) -> Plan | None:
    if size := changes.get("sampling_tp_size"):
        changes = changes | {"sampling_gpus": replica_gpus(config, size)}
    try:
        found = plan(_changed(config, changes), machines)
    except ArcticError:
        return None
    return found if found.fits else None


def replica_gpus(config: ArcticRLClientConfig, size: int) -> int:
    """`sampling_gpus`, rounded up to whole replicas of this size."""
    return -(-config.sampling_gpus // size) * size


def _mildest(config: ArcticRLClientConfig, machines: Sequence[Machine], choices: Choices) -> Changes | None:
    """Lowers one key after another, while those to come are at their strongest."""
    changes = {key: values[-1] for key, values in choices.items()}
    for key, values in choices.items():
        value = next((each for each in values if _try(config, machines, changes | {key: each})), None)
        if value is None:
            return None
        changes[key] = value
    return changes


def _tensor_parallel_sizes(config: ArcticRLClientConfig, machine: Machine) -> list[int]:
    if not (config.sampling_gpus and machine.gpus and uses_vllm(config, machine.gpus[0])):
        return []
    sizes = (1 << power for power in range(len(machine.gpus).bit_length()))
    return [size for size in sizes if size > config.sampling_tp_size]


def _could_take_lora(config: ArcticRLClientConfig) -> bool:
    """Asked once, because a refusal comes only after a whole model has been built."""
    try:
        model_shape(config.replace(lora={"rank": LORA_RANK}))
    except ArcticError:
        return False
    return config.lora is None


def _choices(config: ArcticRLClientConfig, machines: Sequence[Machine]) -> Choices:
    largest = max(machines, key=lambda machine: len(machine.gpus))
    num_devices = sum(len(machine.gpus) for machine in machines) or len(machines)
    choices: Choices = {}
    for name, job in sorted(config.jobs.items(), key=lambda item: item[0] != Role.TRAINING):
        if job.role is not Role.SAMPLING:  # fewer can help too, by leaving a device to another job
            choices[job.gpus_key] = [count for count in range(1, num_devices + 1) if count != job.num_gpus]
        if job.role is Role.TRAINING and _could_take_lora(job.config):
            choices["lora.rank" if name == Role.TRAINING else f"models.{name}.lora.rank"] = [LORA_RANK]
    limit = config.max_tokens_per_micro_batch
    choices |= {
        "sampling_tp_size": _tensor_parallel_sizes(config, largest),
        "colocate": [False] * bool(config.colocate and largest.gpus),
        "offload_optimizer": [True] * (bool(largest.gpus) and not config.offload_optimizer),
        "activation_checkpointing": ["auto"] * (config.activation_checkpointing is False),
        "max_tokens_per_micro_batch": [
            limit >> power for power in range(1, (limit // FEWEST_TOKENS).bit_length())
        ],
        # Unset, it is the model's own, and vLLM wants a cache for that.
        "max_seq_len": [limit] * (not config.max_seq_len),
    }
    return {key: values for key, values in choices.items() if values}


def on_these_machines(config: ArcticRLClientConfig, machines: Sequence[Machine]) -> Iterator[Changes]:
    """Each way with the fewest changes."""
    choices = _choices(config, machines)
    for count in range(1, MOST_CHANGES + 1):
        tried = (_mildest(config, machines, dict(keys)) for keys in combinations(choices.items(), count))
        if found := [changes for changes in tried if changes]:
            yield from found
            return


def on_more_gpus(config: ArcticRLClientConfig, machines: Sequence[Machine]) -> tuple[int, Changes] | None:
    """How many GPUs like these it would take with only the numbers of workers changed, and those numbers."""
    largest = max(machines, key=lambda machine: len(machine.gpus))
    if not largest.gpus:
        return None
    counts = {job.gpus_key: job.num_gpus for job in config.jobs.values() if job.role is not Role.SAMPLING}
    choices: Choices = {key: range(count, max(count, MOST_WORKERS) + 1) for key, count in counts.items()}
    if sizes := _tensor_parallel_sizes(config, largest):
        counts["sampling_tp_size"] = config.sampling_tp_size
        choices["sampling_tp_size"] = [config.sampling_tp_size, *sizes]
    plenty = [largest] * (len(config.jobs) * MOST_WORKERS)
    on_ray = config.replace(comm_protocol="ray")
    if (found := _mildest(on_ray, plenty, choices)) is None or (
        fitting := _try(on_ray, plenty, found)
    ) is None:
        return None
    return len(fitting.gpus), {key: value for key, value in found.items() if value != counts[key]}
