"""The lines that `doctor` prints about memory."""

from collections import Counter
from collections.abc import Iterator, Sequence

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.cli.sizing import remedies
from arctic_core.cli.sizing.loads import Load, plan
from arctic_core.cli.sizing.machines import Machine, machines_at_hand


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f}"


def _fullest(kind: str, loads: Sequence[Load]) -> str:
    load = max(loads, key=lambda each: each.share)
    jobs = ", ".join(f"{count} {name}" for name, count in Counter(load.jobs).items())
    place = f"the fullest {kind}" if len(loads) > 1 else f"the {kind}"
    return f"{place} needs {_gib(load.num_bytes)} of its {_gib(load.device.num_bytes)} GiB (workers: {jobs})"


def _words(config: ArcticRLClientConfig, changes: remedies.Changes) -> str:
    size = changes.get("sampling_tp_size")
    if size and (count := remedies.replica_gpus(config, size)) != config.sampling_gpus:
        changes = changes | {"sampling_gpus": count}
    return " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())


def _advice(config: ArcticRLClientConfig, machines: Sequence[Machine]) -> Iterator[str]:
    here = list(remedies.on_these_machines(config, machines))
    for changes in here:
        yield f"It would fit with {_words(config, changes)}"
    if not here:
        yield "No few changes of settings would make it fit here. Take a smaller model, or more memory."
    more = remedies.on_more_gpus(config, machines)
    if more and more[0] > sum(len(machine.gpus) for machine in machines) and more[1] not in here:
        yield f"It would fit on {more[0]} such GPUs with {_words(config, more[1]) or 'no change'}"


def size_run(config: ArcticRLClientConfig, *, for_recipe: bool) -> tuple[bool, list[str]]:
    """Whether it fits, and what to tell the user."""
    machines = machines_at_hand(config)
    found = plan(config, machines)
    lines = [_fullest(kind, loads) for kind, loads in (("GPU", found.gpus), ("host", found.hosts)) if loads]
    for name, footprint in found.footprints.items():
        parts = ", ".join(f"{part} {_gib(size)}" for part, size in footprint.parts.items())
        lines.append(f"{name}: {_gib(footprint.total)} GiB a worker ({parts})")
    if not found.fits:
        lines += _advice(config, machines)
        lines += [
            "In a recipe, these keys are in remote_backend. LoRA is a setting of the framework."
        ] * for_recipe
    return found.fits, lines
