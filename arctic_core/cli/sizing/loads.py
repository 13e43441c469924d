"""What a run puts on each GPU and in each host's memory, with the jobs that share one added up."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from arctic_core import plugins
from arctic_core.api.config import ArcticRLClientConfig, JobConfig
from arctic_core.api.jobs import Role
from arctic_core.cli.sizing.machines import Machine
from arctic_core.engine.memory_estimate import (
    CUDA_BYTES,
    LIBRARY_BYTES,
    Device,
    Footprint,
    footprint,
    uses_vllm,
)
from arctic_core.transports.onprem import OnPremTransport
from arctic_core.transports.ray.placement import check_replicas_fit, place


@dataclass(frozen=True)
class Load:
    device: Device
    jobs: tuple[str, ...]
    num_bytes: int

    @property
    def share(self) -> float:
        return self.num_bytes / self.device.num_bytes


@dataclass(frozen=True)
class Plan:
    footprints: dict[str, Footprint]
    """Of one worker of each job that has a model of its own."""
    gpus: list[Load]
    hosts: list[Load]

    @property
    def fits(self) -> bool:
        return all(load.share <= 1 for load in (*self.gpus, *self.hosts))


def plan(config: ArcticRLClientConfig, machines: Sequence[Machine]) -> Plan:
    """Raises a `ConfigError` if the workers could not even be placed."""
    transport = plugins.find_transport(config)(config)
    assert isinstance(transport, OnPremTransport)
    jobs, has_gpus = transport.hosted, any(machine.gpus for machine in machines)
    return (_on_gpus if has_gpus else _on_cpus)(config, jobs, machines)


def _num_processes(config: ArcticRLClientConfig, num_workers: int) -> int:
    return num_workers if config.comm_protocol == "ray" else 1


def _on_cpus(
    config: ArcticRLClientConfig, jobs: Mapping[str, JobConfig], machines: Sequence[Machine]
) -> Plan:
    """Ray spreads each job's workers over the nodes, in no set order. So each is taken to be the smallest."""
    host = min((machine.host for machine in machines), key=lambda each: each.num_bytes)
    footprints = {name: footprint(job, host) for name, job in jobs.items()}
    workers = [name for name, job in jobs.items() for _ in range(0, job.num_gpus, len(machines))]
    size = sum(footprints[name].total for name in workers) + LIBRARY_BYTES * _num_processes(
        config, len(workers)
    )
    return Plan(footprints, [], [Load(host, tuple(workers), size)])


def _sharers(
    config: ArcticRLClientConfig, jobs: Mapping[str, JobConfig], machines: Sequence[Machine]
) -> list[list[str]]:
    """For each GPU in use, the jobs with a worker on it. A replica's GPUs come side by side."""
    resources = {"GPU": sum(len(machine.gpus) for machine in machines)}
    sharers: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    if config.comm_protocol != "ray":
        for slot, name in enumerate(jobs):
            sharers[0 if config.colocate else slot % resources["GPU"], 0].append(name)
        return list(sharers.values())
    placement = place(config, list(jobs), resources, resources)
    check_replicas_fit(config, [len(machine.gpus) for machine in machines])
    for name, slots in placement.slots.items():
        for rank, (bundle, _) in enumerate(slots):
            borrowed = placement.borrowed.get((name, rank))
            for index in borrowed[1:] if borrowed else range(jobs[name].gpus_per_worker):
                sharers[bundle, index].append(name)
    return [sharers[gpu] for gpu in sorted(sharers)]


def _on_gpus(
    config: ArcticRLClientConfig, jobs: Mapping[str, JobConfig], machines: Sequence[Machine]
) -> Plan:
    """Any worker may get the smallest GPU. Ray fills one node before the next."""
    gpu = min((each for machine in machines for each in machine.gpus), key=lambda each: each.num_bytes)
    sharers = _sharers(config, jobs, machines)
    beside_sampler = any(Role.SAMPLING in names and len(names) > 1 for names in sharers)
    footprints = {
        name: footprint(job._replace(config=job.config.replace(colocate=beside_sampler or None)), gpu)
        for name, job in jobs.items()
    }

    def take_turns(names: list[str]) -> bool:
        return Role.SAMPLING in names and len(names) > 1 and uses_vllm(config, gpu)

    def held(names: Iterable[str]) -> int:
        return sum(sum(footprints[name].held.values()) for name in names)

    def on_gpu(names: list[str]) -> Load:
        size = sum(footprints[name].total for name in names)
        if take_turns(names):  # in a sync, both sides have their weights there
            sampling = footprints[Role.SAMPLING].total
            size = max(sampling, size - sampling, held(names))
        return Load(gpu, tuple(names), size + CUDA_BYTES * _num_processes(config, len(names)))

    def on_host(machine: Machine, own: list[list[str]]) -> Load:
        workers = list(chain(*own))
        asleep = sum(
            max(held([Role.SAMPLING]), held(set(names) - {Role.SAMPLING}))
            for names in own
            if take_turns(names)
        )
        running = asleep + sum(footprints[name].on_host for name in workers)
        # In one process, the models load one after another.
        loading = (sum if config.comm_protocol == "ray" else max)(
            [footprints[name].loading for name in workers]
        )
        libraries = LIBRARY_BYTES * _num_processes(config, len(workers))
        return Load(machine.host, tuple(workers), max(running, loading) + libraries)

    hosts, waiting = [], sharers
    for machine in machines:
        own, waiting = waiting[: len(machine.gpus)], waiting[len(machine.gpus) :]
        hosts += [on_host(machine, own)] if own else []
    return Plan(footprints, list(map(on_gpu, sharers)), hosts)
