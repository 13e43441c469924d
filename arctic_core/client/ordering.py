"""Orders a client's ops, and puts a deadline on each request.

Training ops run one after another, and generation runs beside them. A *barrier* is a training op that
also concerns the sampler: it waits for earlier generation, and later generation waits for it. An in-flight
sync does only the second.
"""

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from arctic_core.api.results import Generation
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.errors import ArcticError, BackendError, DeadlineError, StateError
from arctic_core.futures import OpFuture, settled, spawn
from arctic_core.ops.definitions import Generate, Operation
from arctic_core.ops.transport import Transport
from arctic_core.run_events import report_activity

T = TypeVar("T")

PROGRESS_QUERY_TIMEOUT_S = 10


class Dispatcher:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lock = threading.RLock()
        self._last_op: OpFuture[Any] | None = None
        self._last_barrier: OpFuture[Any] | None = None
        self._generations: set[OpFuture[list[Generation]]] = set()
        self._in_flight: set[asyncio.Future[Any]] = set()
        self._closing: OpFuture[None] | None = None
        self._aborted = False

    def ordered(
        self, work: Callable[[], Awaitable[T]], *, barrier: bool = False, in_flight: bool = False
    ) -> OpFuture[T]:
        async def run(earlier: list[OpFuture[Any] | None]) -> T:
            await settled(*earlier)
            earlier.clear()  # a kept exception's traceback would otherwise hold every past op
            return await work()

        with self._lock:
            self.check_open()
            generations = self._generations if barrier and not in_flight else ()
            future = self._last_op = spawn(run([self._last_op, *generations]))
            if barrier:
                self._last_barrier = future
            return future

    def generate(self, job_id: str, sequences: list[SequenceRequest]) -> OpFuture[list[Generation]]:
        async def run(barrier: OpFuture[Any] | None) -> list[Generation]:
            await settled(barrier)
            return await self.send(job_id, Generate(sequences))

        with self._lock:
            self.check_open()
            future = spawn(run(self._last_barrier), cancellable=True)
            self._generations.add(future)
            future.add_done_callback(self._forget)
            return future

    def _forget(self, generation: Any) -> None:
        with self._lock:
            self._generations.discard(generation)

    async def send(self, job_id: str, operation: Operation[T]) -> T:
        op = operation.name
        if self._aborted:
            raise StateError(f"The client was shut down before {op} reached job {job_id}.")
        if operation.activity:
            report_activity(operation.activity)
        timeout_s = self._transport.config.request_timeout_s
        delivery = asyncio.ensure_future(self._transport.deliver(job_id, operation))
        self._in_flight.add(delivery)
        try:
            left_s = timeout_s
            while not (await asyncio.wait([delivery], timeout=left_s))[0]:
                left_s = timeout_s - await self._stalled_s(job_id)
                if left_s <= 0 and not delivery.done():
                    raise DeadlineError(
                        f"{op} on job {job_id} showed no progress for request_timeout_s={timeout_s:g}, and "
                        "may still take effect. Check the backend, or raise the limit."
                    )
            if delivery.cancelled():
                raise StateError(f"The client was shut down while {op} was running on job {job_id}.")
            error = delivery.exception()
            if error is not None and not isinstance(error, ArcticError):
                raise BackendError(f"{op} failed on job {job_id}: {type(error).__name__}: {error}") from error
            return delivery.result()
        finally:
            delivery.cancel()
            self._in_flight.discard(delivery)

    async def _stalled_s(self, job_id: str) -> float:
        with suppress(Exception):  # a backend that cannot answer this shows no progress
            return await asyncio.wait_for(self._transport.stalled_s(job_id), PROGRESS_QUERY_TIMEOUT_S)
        return math.inf

    def check_open(self) -> None:
        if self._closing is not None:
            raise StateError("This client has been shut down. Create a new one.")

    def close(self) -> OpFuture[None]:
        """Take no more ops, and close the transport once the submitted ones have ended."""

        async def run(pending: list[OpFuture[Any] | None]) -> None:
            await settled(*pending)
            await self._transport.close()

        with self._lock:
            if self._closing is None:
                self._closing = spawn(run([self._last_op, *self._generations]))
            return self._closing

    async def abort(self) -> None:
        """Fail every op that has not ended."""
        self._aborted = True
        for delivery in self._in_flight:
            delivery.cancel()
