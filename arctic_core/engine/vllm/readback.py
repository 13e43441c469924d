"""Finds the trainer's tensors inside vLLM's own, which are fused, padded and divided among GPUs.

The model's loader is run on tensors without values, and each copy that it would make is noted and skipped.
A checksum is a sum, so the checksums of those places add up to the whole tensor's.
"""

import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from arctic_core.api.sampler_engine import Fingerprint
from arctic_core.engine.loaded_model import bit_checksum, dtype_name, total_norm
from arctic_core.engine.vllm.checkpoint import Checkpoint
from arctic_core.engine.vllm.stream import Layout

logger = logging.getLogger(__name__)


class Reading(NamedTuple):
    """What one GPU holds of one part of a tensor."""

    dtype: str
    checksum: int
    norm: float
    length: int

    @classmethod
    def of(cls, values: Tensor) -> "Reading":
        return cls(
            dtype_name(values), bit_checksum(values.contiguous()), total_norm([values]), values.numel()
        )


Readings = dict[str, dict[tuple[Any, ...], Reading]]
"""By tensor, and by the part's place in the stored tensor."""


class _DryRun(TorchDispatchMode):
    def __init__(self, parts: list[tuple[str, Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.targets: dict[tuple[Any, ...], Tensor] = {}
        self._parts = parts

    def parts(self) -> Iterator[tuple[str, Tensor]]:
        for name, part in self._parts:
            self._name = name
            yield name, part

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func._schema.is_mutable or args[0].is_meta:
            return func(*args, **kwargs or {})
        if func is torch.ops.aten.copy_.default and (source := args[1]).is_meta:
            self.targets[self._name, source.storage_offset(), tuple(source.shape), source.stride()] = args[0]
        return args[0]


@torch.no_grad()
def read_weights(model: Any, checkpoint: Checkpoint, layout: Layout) -> Readings:
    readings: Readings = {}
    for name, tensor in checkpoint.tensors.items():
        sent = getattr(torch, layout[name][1])
        if name in checkpoint.beside_text:
            readings[name] = {
                (own,): Reading.of(checkpoint.stored[own].to(sent)) for own in checkpoint.stored_names[name]
            }
            continue
        dry_run = _DryRun(checkpoint.as_stored(name, tensor.to(sent), with_ties=False))
        try:
            with dry_run:
                model.load_weights(dry_run.parts())
        except Exception:
            logger.debug("Cannot find %s in vLLM's weights", name, exc_info=True)
        readings[name] = {
            place: Reading.of(held if held.itemsize < sent.itemsize else held.to(sent))
            for place, held in dry_run.targets.items()
        }
    return readings


def join_readings(by_rank: list[Readings], layout: Layout) -> Fingerprint:
    """A part that several GPUs hold counts once, and only if they agree."""
    norms: list[float] = []
    checksums: dict[str, tuple[str, int | None]] = {}
    for name, (shape, dtype) in layout.items():
        parts = {place: reading for rank in by_rank for place, reading in rank[name].items()}
        agree = all(
            reading.checksum == parts[place].checksum
            for rank in by_rank
            for place, reading in rank[name].items()
        )
        if not (is_whole := sum(part.length for part in parts.values()) == math.prod(shape)):
            logger.warning("%s cannot be read back from vLLM, so it counts as mismatched.", name)
        held = next((part.dtype for part in parts.values()), dtype)
        checksums[name] = held, sum(part.checksum for part in parts.values()) if agree and is_whole else None
        norms += [part.norm for part in parts.values() if "float" in part.dtype]
    return math.hypot(*norms), checksums
