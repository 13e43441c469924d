"""The machines that a run would get: this one, or the nodes of a running Ray cluster."""

from dataclasses import dataclass
from typing import Self

import torch

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.engine.memory_estimate import Device
from arctic_core.errors import BackendError
from arctic_core.transports.ray.cluster import existing_ray_address, ray_connection

# Each node has to import PyTorch.
ASKING_TIMEOUT_S = 120
# Ray would hide every GPU from a task that reserves none.
SHOW_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


@dataclass(frozen=True)
class Machine:
    host: Device
    gpus: tuple[Device, ...] = ()

    @classmethod
    def this(cls, num_gpus: int | None = None) -> Self:
        """`num_gpus` is how many Ray offers here."""
        num_seen = torch.cuda.device_count()
        if num_gpus and num_gpus > num_seen:
            raise BackendError(f"A node offers Ray {num_gpus} GPUs, of which PyTorch sees {num_seen}.")
        indices = range(num_seen if num_gpus is None else num_gpus)
        gpus = tuple(Device.of(torch.device("cuda", index)) for index in indices)
        return cls(Device.of(torch.device("cpu")), gpus)


def machines_at_hand(config: ArcticRLClientConfig) -> list[Machine]:
    on_cpu = config.device == "cpu"
    if config.comm_protocol != "ray" or existing_ray_address() is None:
        return [Machine.this(0 if on_cpu else None)]
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    with ray_connection():
        ask = ray.remote(num_cpus=0, max_calls=1)(_describe_node)
        answers = [
            ask.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
                runtime_env=SHOW_GPUS,
            ).remote(0 if on_cpu else int(node["Resources"].get("GPU", 0)))
            for node in ray.nodes()
            if node["Alive"]
        ]
        try:
            return list(ray.get(answers, timeout=ASKING_TIMEOUT_S))
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            raise BackendError(f"Cannot ask the cluster's nodes for their memory. {cause}") from error


def _describe_node(num_gpus: int) -> Machine:
    return Machine.this(num_gpus)
