"""Which of a cluster's resources each worker gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Role
from arctic_core.errors import ConfigError

MAX_WORKERS_PER_CPU = 2
# A bundle must ask for something, and reserving cores could starve a framework.
TOKEN_BUNDLE = {"memory": 1.0}


@dataclass(frozen=True)
class Placement:
    bundles: list[dict[str, float]]
    strategy: str
    slots: dict[str, list[tuple[int, float]]]
    """For each worker, its bundle and its share of that bundle's GPUs."""
    colocated: bool = False
    beside_sampler: tuple[str, ...] = ()
    """The jobs that share a GPU with the sampler."""
    borrowed: dict[tuple[str, int], tuple[int, int]] = field(default_factory=dict)
    """Ray cannot share out an actor's several GPUs. So a worker that is to use one asks for none, and is
    shown it: by job and rank, the sampler's replica and which of its GPUs."""

    @property
    def uses_gpus(self) -> bool:
        return bool(self.num_gpus)

    @property
    def num_gpus(self) -> int:
        return int(sum(bundle.get("GPU", 0) for bundle in self.bundles))


def place(
    config: ArcticRLClientConfig, jobs: Sequence[str], total: Mapping[str, float], free: Mapping[str, float]
) -> Placement:
    planned = config.jobs
    counts = {job: planned[job].num_gpus for job in jobs}
    asked = ", ".join(f"{planned[job].gpus_key}={count}" for job, count in counts.items())
    num_gpus, num_free = (
        (0, 0) if config.device == "cpu" else (int(each.get("GPU", 0)) for each in (total, free))
    )
    if config.device == "cuda" and not num_gpus:
        raise ConfigError('device="cuda", but the Ray cluster has no GPU. Use device="auto" or "cpu".')
    most = max(counts.values())
    if not num_gpus:
        if most > (limit := max(1, int(total.get("CPU", 0)) * MAX_WORKERS_PER_CPU)):
            raise ConfigError(
                f"{asked} is too many. The Ray cluster has no GPU and {total.get('CPU', 0):g} CPUs, on which "
                f"a role can have {limit} workers."
            )
        slots = {job: [(rank, 0.0) for rank in range(planned[job].num_workers)] for job in jobs}
        return Placement([TOKEN_BUNDLE] * most, "SPREAD", slots)

    apart = sum(counts.values())
    if (needed := apart if config.colocate is False else most) > num_free:
        remedy = "Lower those, or set colocate=True." if most <= num_free else "Lower those."
        raise ConfigError(
            f"{asked} needs {needed} GPUs, and {num_free} of Ray's {num_gpus} are free. {remedy}"
        )
    size = most if config.colocate else min(apart, num_free)
    # Dealt out in turn, so that no two workers of one job share a GPU.
    turns = iter(range(apart))
    gpus = {job: [next(turns) % size for _ in range(counts[job])] for job in reversed(jobs)}
    sampling = gpus.get(Role.SAMPLING, [])
    beside = tuple(job for job in jobs if job != Role.SAMPLING and set(gpus[job]) & set(sampling))
    # A replica's GPUs are one bundle, which Ray keeps on one node.
    width = config.sampling_tp_size
    in_replica = {gpu: divmod(index, width) for index, gpu in enumerate(sampling)} if width > 1 else {}
    single = [gpu for gpu in range(size) if gpu not in in_replica]
    sharers = Counter(gpu for own in gpus.values() for gpu in own)
    slot_of = {gpu: (bundle, 100 // sharers[gpu] / 100) for bundle, gpu in enumerate(single)}
    slot_of |= {gpu: (len(single) + replica, 0.0) for gpu, (replica, _) in in_replica.items()}
    slots = {job: [slot_of[gpu] for gpu in own] for job, own in gpus.items()}
    if in_replica:
        slots[Role.SAMPLING] = [(bundle, width) for bundle, _ in slots[Role.SAMPLING][::width]]
    borrowed = {
        (job, rank): in_replica[gpu]
        for job in beside
        for rank, gpu in enumerate(gpus[job])
        if gpu in in_replica
    }
    bundles = [{"GPU": 1.0}] * len(single) + [{"GPU": float(width)}] * (len(in_replica) // width)
    return Placement(bundles, "PACK", slots, size < apart, beside, borrowed)


def check_replicas_fit(config: ArcticRLClientConfig, gpus_by_node: Sequence[float]) -> None:
    """Ray would wait for ever for a bundle that no node can hold."""
    width = config.sampling_tp_size
    if (room := sum(int(count) // width for count in gpus_by_node)) < config.sampling_gpus // width:
        raise ConfigError(
            f"Each replica of the sampler needs sampling_tp_size={width} GPUs on one node, and the cluster's "
            f"nodes can hold {room} such replicas. Lower that, or sampling_gpus={config.sampling_gpus}."
        )
