"""A job's requests: their uploads, their running, their results, and running each key only once."""

import asyncio
import base64
import hashlib
import logging
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from arctic_core.errors import ArcticError, WireError
from arctic_core.server.options import (
    MAX_OPEN_UPLOADS,
    MAX_PENDING_REQUESTS,
    RESERVED_REQUESTS,
    UPLOAD_TIMEOUT_S,
    HttpError,
)
from arctic_core.server.turns import Turns
from arctic_core.wire import chunks, frames

logger = logging.getLogger(__name__)

RESULT_CHUNK_BYTES = 4 << 20
DEFAULT_EVENTS, MAX_EVENTS = 16, 512
# Past these, the oldest results are forgotten. Their keys stay, so that a late repeat cannot run again.
KEPT_RESULTS, KEPT_RESULT_BYTES, KEPT_KEYS = 8192, 512 << 20, 200_000
# Results that nobody has read to the end have more room, and only their like can push them out.
KEPT_UNREAD, KEPT_UNREAD_BYTES = 65536, 8 << 30


@dataclass(frozen=True)
class Framed:
    """A result that goes as a frame rather than as JSON."""

    value: Any


@dataclass
class Work:
    id: str
    name: str
    task: asyncio.Task[None] = field(init=False)
    status: str = "running"
    result: dict[str, Any] = field(default_factory=dict)
    error: Exception | None = None
    chunks: list[bytes] = field(default_factory=list)
    stream: list[dict[str, Any]] = field(default_factory=list)
    calls: list[asyncio.Task[Any]] = field(default_factory=list)
    """The `generate` calls that came in it, which can be cancelled one by one."""

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks))

    def report(self, cursor: int, max_events: int, *, typed_errors: bool) -> dict[str, Any]:
        """Chunks can be fetched again by their cursor. Stream events are gone once read."""
        count = min(max_events, MAX_EVENTS)
        events, self.stream = self.stream[:count], self.stream[count:]
        for chunk in self.chunks[cursor : cursor + count]:
            digest = hashlib.sha256(chunk).hexdigest()
            events.append(
                {
                    "type": "result_chunk",
                    "payload_b64": base64.b64encode(chunk).decode(),
                    "payload_sha256": digest,
                }
            )
        return {
            "request_id": self.id,
            "status": "streaming" if self.stream else self.status,
            "result": self.result,
            "events": events,
            "next_cursor": str(cursor + count) if cursor + count < len(self.chunks) else "",
            **error_fields(self.error, "error", typed=typed_errors),
        }


def error_fields(error: BaseException | None, key: str, *, typed: bool) -> dict[str, str]:
    if not isinstance(error, ArcticError):
        return {key: "" if error is None else f"{type(error).__name__}: {error}"}
    return {key: str(error), **({"arctic_error": type(error).__name__} if typed else {})}


def _encode(value: Any) -> list[bytes]:
    return [
        b"".join(chunk) for chunk in chunks.split(frames.encode(value), "result_chunk", RESULT_CHUNK_BYTES)
    ]


class _Shelf(OrderedDict[str, Work]):
    """Finished work, oldest first."""

    num_bytes = 0

    def put(self, work: Work, max_count: int, max_bytes: int) -> None:
        self[work.id] = work
        self.num_bytes += work.size
        while len(self) > 1 and (len(self) > max_count or self.num_bytes > max_bytes):
            self.take(next(iter(self)))

    def take(self, request_id: str) -> Work:
        self.num_bytes -= self[request_id].size
        return self.pop(request_id)


class RequestTable:
    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self.last_active = time.monotonic()
        self.pending: dict[str, Work] = {}
        self.turns = Turns()
        self.num_finished = 0
        self._last_finished: deque[str] = deque(maxlen=KEPT_UNREAD)
        self._has_finished = asyncio.Event()
        self._unread, self._read = _Shelf(), _Shelf()
        self._keys: OrderedDict[str, tuple[str, str]] = OrderedDict()
        self._uploads: dict[str, tuple[chunks.Assembly, float]] = {}

    def get(self, request_id: str) -> Work:
        work = self.pending.get(request_id) or self._unread.get(request_id) or self._read.get(request_id)
        if work is None:
            raise HttpError(410, f"The result of request {request_id!r:.60} is not kept here.")
        return work

    def mark_read(self, work: Work) -> None:
        if work.id in self._unread:
            self._read.put(self._unread.take(work.id), KEPT_RESULTS, KEPT_RESULT_BYTES)

    async def until_more_than(self, num_finished: int) -> None:
        while self.num_finished <= num_finished:
            await self._has_finished.wait()

    def finished_since(self, num_finished: int) -> list[str] | None:
        """The ids of all but the first so many requests to finish, or None if some are forgotten."""
        count = max(0, self.num_finished - num_finished)
        return (
            None
            if count > len(self._last_finished)
            else list(islice(reversed(self._last_finished), count))[::-1]
        )

    def repeat_of(self, key: str | None, fingerprint: str) -> Work | None:
        if key is None or key not in self._keys:
            return None
        request_id, first = self._keys[key]
        if fingerprint != first:
            raise HttpError(409, "That key was used for a different request.", "chunk_group_conflict")
        return self.get(request_id)

    def start(
        self,
        name: str,
        run: Callable[[Work], Awaitable[Any]],
        key: str | None,
        fingerprint: str,
        turn: int | None,
    ) -> Work:
        if len(self.pending) >= MAX_PENDING_REQUESTS + (
            0 if name.startswith("generate") else RESERVED_REQUESTS
        ):
            raise HttpError(429, f"The job has {len(self.pending)} requests running. Wait for some to end.")
        self.turns.take(name, turn)
        work = Work(str(uuid.uuid4()), name)
        self.pending[work.id] = work
        work.task = asyncio.create_task(self._run(work, run))
        started = time.monotonic()
        work.task.add_done_callback(lambda _: self._finish(work, started))
        if key is not None:
            self._keys[key] = work.id, fingerprint
            if len(self._keys) > KEPT_KEYS:
                self._keys.popitem(last=False)
        return work

    async def _run(self, work: Work, run: Callable[[Work], Awaitable[Any]]) -> None:
        try:
            result = await run(work)
            if isinstance(result, Framed):
                work.chunks += await asyncio.to_thread(_encode, result.value)
            else:
                work.result = result
            work.status = "done"
        except Exception as error:
            if not isinstance(error, ArcticError):
                logger.exception("Request %s (%s) failed.", work.id, work.name)
            work.status, work.error = "failed", error.with_traceback(None)

    async def add_result(self, work: Work, value: Any) -> None:
        """A frame ahead of the last, which is announced as a finished request is."""
        work.chunks += await asyncio.to_thread(_encode, value)
        self._announce(work)

    def _announce(self, work: Work) -> None:
        self._last_finished.append(work.id)
        self.num_finished += 1
        self._has_finished.set()
        self._has_finished.clear()

    def _finish(self, work: Work, started: float) -> None:
        work.status = "cancelled" if work.task.cancelled() else work.status
        self.last_active = time.monotonic()
        self._unread.put(self.pending.pop(work.id), KEPT_UNREAD, KEPT_UNREAD_BYTES)
        self._announce(work)
        self._log(
            f"{work.name} {work.id} {work.status} in {self.last_active - started:.3f} s {work.error or ''}"
        )

    def drop_idle_uploads(self) -> None:
        now = time.monotonic()
        self._uploads = {key: held for key, held in self._uploads.items() if now - held[1] < UPLOAD_TIMEOUT_S}

    def add_chunk(self, info: chunks.ChunkInfo, payload: memoryview) -> memoryview | None:
        """The whole frame, once this chunk completes it."""
        group, now = info.chunk_group_id, time.monotonic()
        if group is None:
            raise HttpError(400, "A request chunk needs a chunk_group_id.")
        self.last_active = now
        if group not in self._uploads:
            if info.chunk_idx:
                raise HttpError(
                    409, "That chunk group is not open. Start at chunk 0.", "chunk_group_restart_required"
                )
            if info.total_chunks > 1 and len(self._uploads) >= MAX_OPEN_UPLOADS:
                raise HttpError(429, f"The job has {MAX_OPEN_UPLOADS} uploads open. Finish one first.")
        assembly = self._uploads[group][0] if group in self._uploads else chunks.Assembly(info)
        if not info.same_frame(assembly.info):
            raise HttpError(409, "That chunk group belongs to a different frame.", "chunk_group_conflict")
        if info.chunk_idx > assembly.num_chunks:
            raise HttpError(
                409, f"Chunk {assembly.num_chunks} has not arrived.", "chunk_group_missing_chunks"
            )
        self._uploads.pop(group, None)
        try:
            frame = assembly.add(info, payload) if info.chunk_idx == assembly.num_chunks else None
        except WireError as error:
            raise HttpError(409, str(error), "chunk_group_restart_required") from None
        if frame is None:
            self._uploads[group] = assembly, now
        return frame

    def close(self) -> None:
        for work in self.pending.values():
            work.task.cancel()
        self._uploads.clear()
        self._unread, self._read = _Shelf(), _Shelf()
        self._last_finished.clear()
        self._keys.clear()
