"""Learning that a request has finished: by polls of Cortex, or by one long poll of our own server."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any

MIN_INTERVAL_S, MAX_INTERVAL_S = 0.11, 2.0
# A long op is polled less often, at a cost of at most this share of its time.
INTERVAL_SHARE = 0.02
PRECISION_S = 0.02


class PollSchedule:
    """Under ten polls a second among its ops. One of them is aimed at when this kind of op ended before."""

    def __init__(self) -> None:
        self._next_free = 0.0
        self._turn = asyncio.Lock()
        self._ended_between: dict[Hashable, tuple[float, float]] = {}

    def delay(self, kind: Hashable, elapsed_s: float) -> float:
        interval = min(MAX_INTERVAL_S, max(MIN_INTERVAL_S, elapsed_s * INTERVAL_SHARE))
        low, high = self._ended_between.get(kind, (0.0, 0.0))
        aim = high if high - low < PRECISION_S else (low + high) / 2
        if elapsed_s == 0 and aim < 2 * interval:
            return aim
        ahead = aim - elapsed_s
        return ahead / math.floor(ahead / interval) if ahead >= interval else interval

    async def wait(self, kind: Hashable, started: float, last_poll_s: float) -> float:
        """Sleep until the next poll is due, and return how long the op has then been running."""
        await asyncio.sleep(started + last_poll_s + self.delay(kind, last_poll_s) - time.monotonic())
        async with self._turn:
            await asyncio.sleep(self._next_free - time.monotonic())
            self._next_free = time.monotonic() + MIN_INTERVAL_S
        return time.monotonic() - started

    def record(self, kind: Hashable, running_at_s: float, done_at_s: float) -> None:
        low, high = self._ended_between.get(kind, (running_at_s, done_at_s))
        low, high = max(low, running_at_s), min(high, done_at_s)
        if low >= high:  # it took longer than before, or less
            low = running_at_s
            high = min(done_at_s, running_at_s + 2 * PRECISION_S) if running_at_s else done_at_s
        self._ended_between[kind] = low, high


class FinishWatcher:
    """One long poll stands for any number of open requests."""

    def __init__(self, finished_after: Callable[[int], Awaitable[Mapping[str, Any]]]) -> None:
        self._finished_after = finished_after
        self._waiters: dict[str, asyncio.Future[None]] = {}
        self._watching: asyncio.Task[None] | None = None
        self._num_seen = 0

    async def wait(
        self, request_id: str, num_finished: int, is_running: Callable[[], Awaitable[bool]]
    ) -> None:
        """Returns once the request may have ended. It was running when `num_finished` others had."""
        if self._watching is None:
            self._num_seen, self._watching = num_finished, asyncio.create_task(self._watch())
        self._waiters[request_id] = waiter = asyncio.get_running_loop().create_future()
        try:
            # Its end may have gone by already. From now on it cannot.
            if num_finished >= self._num_seen or await is_running():
                await waiter
        finally:
            del self._waiters[request_id]
            if not self._waiters and self._watching is not None:
                self._watching.cancel()
                self._watching = None

    async def _watch(self) -> None:
        try:
            while not all(waiter.done() for waiter in self._waiters.values()):
                reply = await self._finished_after(self._num_seen)
                self._num_seen, ended = int(reply["num_finished"]), reply["request_ids"]
                for request_id in self._waiters if ended is None else ended:
                    if (waiter := self._waiters.get(request_id)) and not waiter.done():
                        waiter.set_result(None)
        except Exception as error:
            for waiter in self._waiters.values():
                if not waiter.done():
                    waiter.set_exception(error)
        self._watching = None
