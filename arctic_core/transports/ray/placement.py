"""Which of a cluster's resources each worker gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.errors import ConfigError

MAX_WORKERS_PER_CPU = 2
# A bundle must ask for something, and reserving cores could starve a framework.
TOKEN_BUNDLE = {"memory": 1.0}


@dataclass(frozen=True)
class Placement:
    bundles: list[dict[str, float]]
    strategy: str
    slots: dict[str, list[tuple[int, float]]]
    """For each worker, its bundle and its share of that bundle's GPU."""
    colocated: bool = False

    @property
    def uses_gpus(self) -> bool:
        return "GPU" in self.bundles[0]


def place(
    config: ArcticRLClientConfig, jobs: Sequence[str], total: Mapping[str, float], free: Mapping[str, float]
) -> Placement:
    planned = config.jobs
    counts = {job: planned[job].num_workers for job in jobs}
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
        slots = {job: [(rank, 0.0) for rank in range(count)] for job, count in counts.items()}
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
    bundles = {job: [next(turns) % size for _ in range(counts[job])] for job in reversed(jobs)}
    sharers = Counter(bundle for own in bundles.values() for bundle in own)
    slots = {job: [(bundle, 100 // sharers[bundle] / 100) for bundle in own] for job, own in bundles.items()}
    return Placement([{"GPU": 1.0}] * size, "PACK", slots, colocated=size < apart)
