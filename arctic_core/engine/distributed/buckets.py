"""Weights on their way to another process, in buckets of bounded size.

Within a machine they pass through memory that the sampler shares. Ray's object store would take several
times as long, because it keeps touching new pages.
"""

import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.batch import split_by_budget
from arctic_core.api.sampler_engine import WeightPiece

BUCKET_BYTES = 32 << 20
ALIGNMENT = 64

BucketLayout = list[tuple[str, int, torch.dtype, tuple[int, ...], int, int]]
"""Each piece's name, first row, type, shape, and first and last byte."""


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan(pieces: Iterable[WeightPiece], host_buckets_each: int = 1) -> list[list[WeightPiece]]:
    small = []
    for name, first_row, rows in pieces:
        if rows.nbytes <= BUCKET_BYTES:
            small += [WeightPiece(name, first_row, rows)] if rows.numel() else []
            continue
        step = max(1, BUCKET_BYTES // rows[0].nbytes)
        small += [WeightPiece(name, first_row + at, rows[at : at + step]) for at in range(0, len(rows), step)]
    sizes = [_aligned(piece.rows.nbytes) for piece in small]
    return [small[run] for run in split_by_budget(sizes, host_buckets_each * BUCKET_BYTES, len(small))]


class Slot:
    """Room for one bucket. It has no name on disk, so it cannot outlive its processes."""

    def __init__(self) -> None:
        descriptor = os.memfd_create("arctic-weights")
        os.ftruncate(descriptor, BUCKET_BYTES)
        self.address = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino


@lru_cache(64)
def _mapped(address: tuple[str, int]) -> Tensor:
    with open(address[0], "r+b") as file:
        if os.fstat(file.fileno()).st_ino != address[1]:
            raise FileNotFoundError(address[0])
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


@dataclass(frozen=True)
class Packed:
    layout: BucketLayout
    content: Any
    """The bytes on any device, or the address of the slot that has them."""

    def pieces(self) -> Iterator[WeightPiece]:
        flat = _mapped(self.content) if isinstance(self.content, tuple) else torch.from_dlpack(self.content)
        for name, first_row, dtype, shape, start, end in self.layout:
            yield WeightPiece(name, first_row, flat[start:end].view(dtype).view(shape))

    def fill(self, bucket: list[WeightPiece]) -> None:
        for target, source in zip(self.pieces(), bucket, strict=True):
            target.rows.copy_(source.rows)


def layout_of(bucket: list[WeightPiece], dtypes: Mapping[str, str]) -> tuple[BucketLayout, int]:
    """And its size. It is in the sampler's types, which for bf16 halves the traffic."""
    layout, size = [], 0
    for name, first_row, rows in bucket:
        dtype = getattr(torch, dtypes[name])
        layout.append((name, first_row, dtype, tuple(rows.shape), size, size + rows.numel() * dtype.itemsize))
        size = _aligned(layout[-1][-1])
    return layout, size


def pack(bucket: list[WeightPiece], dtypes: Mapping[str, str], slot: tuple[str, int] | None) -> Packed:
    layout, size = layout_of(bucket, dtypes)
    fits = slot is not None and size <= len(_mapped(slot))
    packed = Packed(layout, slot if fits else np.empty(size, np.uint8))
    packed.fill(bucket)
    return packed
