"""Turns the GPUs that a recipe asks for into the backend's workers."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Placement:
    """What a recipe states. Counts are totals over all nodes."""

    training_gpus: int = 1
    sampling_gpus: int = 1
    sampling_tp_size: int = 1
    reference_gpus: int = 1
    """Used only if the run has a reference model."""
    colocate: bool | None = None
    ep_size: tuple[str, int] = ("", 1)
    """The trainer's expert parallelism, as the recipe's key and its value."""
    sp_size: tuple[str, int] = ("", 1)
    """Its sequence or context parallelism, likewise."""
    other_sizes: Mapping[str, int] = field(default_factory=dict)
    """By the recipe's key, the parallel sizes that no backend has."""
