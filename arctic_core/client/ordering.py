"""Orders a client's ops, groups its `generate` calls and puts a deadline on each request.

Training ops run one after another, and generation runs beside them. A *barrier* is a training op that
also concerns the sampler: it waits for earlier generation, and later generation waits for it.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from arctic_core.api.results import Generation
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.errors import ArcticError, BackendError, DeadlineError, StateError
from arctic_core.futures import OpFuture, settled, spawn
from arctic_core.ops.definitions import Generate, Operation
from arctic_core.ops.transport import Transport
from arctic_core.run_events import report_activity

T = TypeVar("T")

# A wave leaves once a window passes with no new call. The window is small beside one decoding step.
GATHER_WINDOW_S = 0.002
MAX_GATHER_WINDOWS = 50


@dataclass
class _Wave:
    """The sequences that go out in one request."""

    sequences: list[SequenceRequest] = field(default_factory=list)


class Dispatcher:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lock = threading.RLock()
        self._last_op: OpFuture[Any] | None = None
        self._last_barrier: OpFuture[Any] | None = None
        self._open_wave: tuple[_Wave, OpFuture[list[Generation]]] | None = None
        self._waves: set[OpFuture[list[Generation]]] = set()
        self._in_flight: set[asyncio.Future[Any]] = set()
        self._closing: OpFuture[None] | None = None
        self._aborted = False

    def ordered(self, work: Callable[[], Awaitable[T]], *, barrier: bool = False) -> OpFuture[T]:
        async def run(earlier: list[OpFuture[Any] | None]) -> T:
            await settled(*earlier)
            earlier.clear()  # a kept exception's traceback would otherwise hold every past op
            return await work()

        with self._lock:
            self.check_open()
            future = self._last_op = spawn(run([self._last_op, *(self._waves if barrier else ())]))
            if barrier:
                self._last_barrier, self._open_wave = future, None
            return future

    def generate(self, job_id: str, sequences: list[SequenceRequest]) -> OpFuture[list[Generation]]:
        with self._lock:
            self.check_open()
            wave, reply = self._open_wave or self._start_wave(job_id)
            start = len(wave.sequences)
            wave.sequences += sequences

        async def own_share() -> list[Generation]:
            return (await reply)[start : start + len(sequences)]

        return spawn(own_share())

    def _start_wave(self, job_id: str) -> tuple[_Wave, OpFuture[list[Generation]]]:
        wave, barrier = _Wave(), self._last_barrier

        async def send_wave() -> list[Generation]:
            await settled(barrier)
            for _ in range(MAX_GATHER_WINDOWS):
                gathered = len(wave.sequences)
                await asyncio.sleep(GATHER_WINDOW_S)
                if len(wave.sequences) == gathered:
                    break
            with self._lock:
                if self._open_wave and self._open_wave[0] is wave:
                    self._open_wave = None
            return await self.send(job_id, Generate(wave.sequences))

        reply = spawn(send_wave())
        self._open_wave = wave, reply
        self._waves.add(reply)
        reply.add_done_callback(self._forget_wave)
        return self._open_wave

    def _forget_wave(self, reply: Any) -> None:
        with self._lock:
            self._waves.discard(reply)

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
            done, _ = await asyncio.wait([delivery], timeout=timeout_s)
            if not done:
                delivery.cancel()
                raise DeadlineError(
                    f"{op} on job {job_id} got no reply within request_timeout_s={timeout_s:g}, and may "
                    "still take effect. Check the backend, or raise the limit."
                )
            if delivery.cancelled():
                raise StateError(f"The client was shut down while {op} was running on job {job_id}.")
            error = delivery.exception()
            if error is not None and not isinstance(error, ArcticError):
                raise BackendError(f"{op} failed on job {job_id}: {type(error).__name__}: {error}") from error
            return delivery.result()
        finally:
            self._in_flight.discard(delivery)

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
                self._closing = spawn(run([self._last_op, *self._waves]))
            return self._closing

    async def abort(self) -> None:
        """Fail every op that has not ended."""
        self._aborted = True
        for delivery in self._in_flight:
            delivery.cancel()
