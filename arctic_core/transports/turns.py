"""A sampler that reserves most of a GPU's memory takes turns with the jobs that share that GPU.

An engine wakes by itself when it gets work. This puts the others to sleep first.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from enum import Enum, auto
from typing import Any

from arctic_core.api.call import Call, QueuedCall, Workers
from arctic_core.api.jobs import Role
from arctic_core.api.sampler_engine import SamplerEngine
from arctic_core.errors import WorkerDiedError
from arctic_core.ops.definitions import Sleep, Wake
from arctic_core.ops.worker_calls import TrainerFingerprint


class Turn(Enum):
    SAMPLING = auto()
    TRAINING = auto()
    SYNC = auto()
    """The trainer is awake, and the sampler has its weights but not its cache."""


class TakesTurns(Call[SamplerEngine, bool]):
    collective = needs_weights = False

    def run(self, engine: SamplerEngine) -> bool:
        return bool(getattr(engine, "takes_turns", False))


def turn_of(job: str, call: Call[Any, Any]) -> Turn | None:
    if job == Role.SAMPLING and isinstance(call, QueuedCall | Sleep):
        return Turn.TRAINING if isinstance(call, Sleep) else Turn.SAMPLING
    if not (call.needs_weights or isinstance(call, Wake)):
        return None
    return Turn.SYNC if job == Role.SAMPLING or isinstance(call, TrainerFingerprint) else Turn.TRAINING


class Turns:
    def __init__(self, jobs: Mapping[str, Workers]) -> None:
        """`jobs` are the sampler, which starts out asleep, and those that share a GPU with it."""
        self._jobs = jobs
        self._turn: Turn | None = Turn.TRAINING
        self._num_running = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._queue = asyncio.Lock()  # first come, first served, so that sampling cannot starve training

    @asynccontextmanager
    async def take(self, turn: Turn | None) -> AsyncIterator[None]:
        if turn is None:
            yield
            return
        async with self._queue:
            if turn is not self._turn:
                await self._idle.wait()
                last, self._turn = self._turn, None  # which stays if this is broken off
                await self._make_room(last, turn)
                self._turn = turn
            self._num_running += 1
            self._idle.clear()
        try:
            yield
        finally:
            self._num_running -= 1
            if not self._num_running:
                self._idle.set()

    async def _make_room(self, last: Turn | None, turn: Turn) -> None:
        # After a sync, vLLM has to take its cache back before it can sleep again.
        if last is not Turn.SAMPLING and (last, turn) != (Turn.TRAINING, Turn.SYNC):
            await asyncio.gather(*(self._sleep(job) for job in self._jobs if job != Role.SAMPLING))
        if last is not Turn.TRAINING and turn is not Turn.SAMPLING:
            await self._sleep(Role.SAMPLING)

    async def _sleep(self, job: str) -> None:
        with suppress(WorkerDiedError):  # it holds no memory, and the others can still save
            await self._jobs[job](Sleep())
