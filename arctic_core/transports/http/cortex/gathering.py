"""Joins `generate` calls into fewer requests, for a service on which each request needs polls of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from arctic_core.api.results import Generation
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.transports.http.job import polling

# Up to this many open requests, a call leaves at once.
FEW_REQUESTS = 8
# Beyond, it waits for company for this share of the time that one poll of each request takes. Open requests
# then grow only with the root of the time for which calls keep coming, whatever the number of calls.
WAIT_SHARE = 0.25


@dataclass
class _Group:
    sending: asyncio.Task[list[Generation]] = field(init=False)
    sequences: list[SequenceRequest] = field(default_factory=list)
    num_callers: int = 0


class Gatherer:
    def __init__(self, send: Callable[[str, list[SequenceRequest]], Awaitable[list[Generation]]]) -> None:
        self._send = send
        self._gathering: dict[str, _Group] = {}
        self._num_open = 0

    async def generate(self, job_id: str, sequences: list[SequenceRequest]) -> list[Generation]:
        if (group := self._gathering.get(job_id)) is None:
            group = self._gathering[job_id] = _Group()
            group.sending = asyncio.create_task(self._send_later(job_id, group))
        start = len(group.sequences)
        group.sequences += sequences
        group.num_callers += 1
        try:
            return (await asyncio.shield(group.sending))[start : start + len(sequences)]
        finally:
            group.num_callers -= 1
            if not group.num_callers:
                group.sending.cancel()
                if self._gathering.get(job_id) is group:
                    del self._gathering[job_id]

    async def _send_later(self, job_id: str, group: _Group) -> list[Generation]:
        await asyncio.sleep(max(0, self._num_open - FEW_REQUESTS) * polling.MIN_INTERVAL_S * WAIT_SHARE)
        del self._gathering[job_id]
        self._num_open += 1
        try:
            return await self._send(job_id, group.sequences)
        finally:
            self._num_open -= 1
