"""Weights on their way to another process: pieces of bounded size, as bytes."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from arctic_core.batch import runs_within
from arctic_core.samplers import WeightPiece

BUCKET_BYTES = 32 << 20

Packed = list[tuple[str, int, str, tuple[int, ...], Any]]


def plan(pieces: Iterable[WeightPiece]) -> list[list[WeightPiece]]:
    small = []
    for name, first_row, rows in pieces:
        if rows.nbytes <= BUCKET_BYTES:
            small += [WeightPiece(name, first_row, rows)] if rows.numel() else []
            continue
        step = max(1, BUCKET_BYTES // rows[0].nbytes)
        small += [WeightPiece(name, first_row + at, rows[at : at + step]) for at in range(0, len(rows), step)]
    return [
        small[run] for run in runs_within([piece.rows.nbytes for piece in small], BUCKET_BYTES, len(small))
    ]


def pack(bucket: Iterable[WeightPiece], dtypes: Mapping[str, str]) -> Packed:
    """In the sampler's types, which for bf16 halves the traffic."""
    packed = []
    for name, first_row, rows in bucket:
        flat = rows.to(getattr(torch, dtypes[name])).cpu().reshape(-1).view(torch.uint8)
        packed.append((name, first_row, dtypes[name], tuple(rows.shape), np.from_dlpack(flat)))
    return packed


def unpack(packed: Packed) -> Iterator[WeightPiece]:
    for name, first_row, dtype, shape, flat in packed:
        yield WeightPiece(name, first_row, torch.from_dlpack(flat).view(getattr(torch, dtype)).view(shape))
