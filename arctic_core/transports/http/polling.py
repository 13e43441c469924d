"""When to poll a service that cannot hold a request open."""

import asyncio
import math
import time
from collections.abc import Hashable

MIN_INTERVAL_S, MAX_INTERVAL_S = 0.11, 2.0
# A long op is polled less often, at a cost of at most this share of its time.
INTERVAL_SHARE = 0.02
PRECISION_S = 0.02


class PollSchedule:
    """Under ten polls a second in all. One of them is aimed at when this kind of op ended before."""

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
            low, high = (
                running_at_s,
                min(done_at_s, running_at_s + 2 * PRECISION_S) if running_at_s else done_at_s,
            )
        self._ended_between[kind] = low, high
