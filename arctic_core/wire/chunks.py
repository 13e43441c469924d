"""Chunks carry a frame in slices, each a frame of its own with the whole's size and SHA-256."""

import hashlib
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from arctic_core.api.validated import Settings
from arctic_core.errors import WireError
from arctic_core.wire.frames import Buffer, build_header, decode

Kind = Literal["request_chunk", "result_chunk"]

HEADER_ALLOWANCE = 8192
MAX_FRAME_BYTES = 2 << 30
_TREE = ["d", [["payload", ["t", "payload"]]]]


class ChunkInfo(Settings):
    model_config = ConfigDict(extra="ignore")
    error_type = WireError

    chunk_idx: NonNegativeInt
    total_chunks: PositiveInt
    frame_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    frame_size_bytes: Annotated[int, Field(ge=0, le=MAX_FRAME_BYTES)]
    chunk_group_id: Annotated[str, Field(max_length=128)] | None = None
    operation: Annotated[str, Field(max_length=128)] | None = None

    def same_frame(self, other: "ChunkInfo") -> bool:
        return dict(self) | {"chunk_idx": 0} == dict(other) | {"chunk_idx": 0}


def split(
    frame: Sequence[memoryview], kind: Kind, max_bytes: int, operation: str | None = None
) -> list[list[memoryview]]:
    """Chunks of at most `max_bytes`, as lists of views of the frame. A request's share a fresh group id."""
    size, slice_bytes = sum(map(len, frame)), max_bytes - HEADER_ALLOWANCE
    if slice_bytes <= 0 or size > MAX_FRAME_BYTES:
        raise WireError(
            f"A frame of {size} bytes cannot go in chunks of {max_bytes}; the limit is {MAX_FRAME_BYTES}."
        )
    digest = hashlib.sha256()
    slices: list[list[memoryview]] = [[] for _ in range(-(-size // slice_bytes))]
    offset = 0
    for part in frame:
        digest.update(part)
        while len(part):
            index, used = divmod(offset, slice_bytes)
            piece, part = part[: slice_bytes - used], part[slice_bytes - used :]
            slices[index].append(piece)
            offset += len(piece)
    shared: dict[str, Any] = {
        "total_chunks": len(slices),
        "frame_sha256": digest.hexdigest(),
        "frame_size_bytes": size,
    }
    if kind == "request_chunk":
        shared |= {"chunk_group_id": str(uuid.uuid4()), "operation": operation}
    for index, pieces in enumerate(slices):
        layout = [("payload", "U8", (sum(map(len, pieces)),))]
        pieces.insert(0, memoryview(build_header(_TREE, layout, {kind: {"chunk_idx": index, **shared}})))
    return slices


def unwrap(data: Buffer, kind: Kind) -> tuple[ChunkInfo | None, memoryview]:
    """A chunk's description and slice. For a frame that is no chunk, None and the frame."""
    value, op = decode(data, bounded=kind == "request_chunk")
    if kind not in op:
        return None, memoryview(data)
    payload = value.get("payload") if isinstance(value, dict) else None
    if not isinstance(payload, np.ndarray) or payload.dtype != np.uint8 or payload.ndim != 1:
        raise WireError("A chunk must hold one row of bytes named 'payload'.")
    return ChunkInfo.parse(op[kind]), payload.data


class Assembly:
    """Puts a frame together as its chunks arrive, with one pass of hashing and at most one copy."""

    def __init__(self, info: ChunkInfo) -> None:
        self.info = info
        self.num_chunks = 0
        self._size = 0
        self._digest = hashlib.sha256()
        self._buffer: memoryview | None = None

    def add(self, info: ChunkInfo, payload: memoryview) -> memoryview | None:
        """Take the next chunk. After the last, return the verified frame."""
        if not info.same_frame(self.info) or info.chunk_idx != self.num_chunks:
            raise WireError(
                f"Expected chunk {self.num_chunks} of this frame, got {info.chunk_idx} or another's."
            )
        end = self._size + len(payload)
        if end > info.frame_size_bytes:
            raise WireError(f"The chunks hold more than the {info.frame_size_bytes} bytes that they declare.")
        if info.total_chunks == 1:
            self._buffer = payload
        else:
            # Untouched pages cost nothing, so a false size cannot take memory.
            self._buffer = self._buffer or np.empty(info.frame_size_bytes, np.uint8).data
            self._buffer[self._size : end] = payload
        self._digest.update(payload)
        self._size, self.num_chunks = end, self.num_chunks + 1
        if self.num_chunks < info.total_chunks:
            return None
        if end != info.frame_size_bytes or self._digest.hexdigest() != info.frame_sha256:
            raise WireError("The chunks do not match their frame's size and SHA-256; one was damaged.")
        return self._buffer


def join(chunks: Sequence[Buffer], kind: Kind) -> memoryview:
    """The frame that these chunks carry, in any order. A lone frame that is no chunk is itself."""
    parts = [unwrap(chunk, kind) for chunk in chunks]
    described = sorted(
        ((info, payload) for info, payload in parts if info), key=lambda part: part[0].chunk_idx
    )
    if len(parts) == 1 and not described:
        return parts[0][1]
    if not described or not len(parts) == len(described) == described[0][0].total_chunks:
        raise WireError(f"Got {len(parts)} pieces that are not all the chunks of one frame.")
    assembly = Assembly(described[0][0])
    frame = [assembly.add(*part) for part in described][-1]
    assert frame is not None
    return frame
