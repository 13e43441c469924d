"""Joins `generate` calls that are made together into few requests."""

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

from arctic_core.api.batch import split_by_budget
from arctic_core.api.results import Generation
from arctic_core.api.sampling_params import SequenceRequest

# Calls leave once a window passes with no new one. The window is small beside one decode step.
WINDOW_S, MAX_WINDOWS = 0.002, 50


@dataclass(frozen=True)
class OpenCall:
    sequences: list[SequenceRequest]
    replies: asyncio.Future[list[Generation]]


class Sender(Protocol):
    @property
    def generate_limits(self) -> tuple[int, int]: ...

    def gathering_s(self, num_open_requests: int) -> float: ...

    async def answer_calls(self, job_id: str, calls: list[OpenCall]) -> None: ...


class Gatherer:
    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._waiting: dict[tuple[str, Hashable], list[OpenCall]] = {}
        self._timers: set[asyncio.Task[None]] = set()
        self._requests: set[asyncio.Task[None]] = set()

    def add(
        self, job_id: str, kind: Hashable, sequences: list[SequenceRequest]
    ) -> asyncio.Future[list[Generation]]:
        """Only calls of one `kind` share a request. Each must fit in one by itself."""
        if (job_id, kind) not in self._waiting:
            self._waiting[job_id, kind] = []
            self._timers.add(timer := asyncio.create_task(self._send_later(job_id, kind)))
            timer.add_done_callback(self._timers.discard)
        call = OpenCall(sequences, asyncio.get_running_loop().create_future())
        self._waiting[job_id, kind].append(call)
        return call.replies

    async def _send_later(self, job_id: str, kind: Hashable) -> None:
        waiting = self._waiting[job_id, kind]
        await asyncio.sleep(self._sender.gathering_s(len(self._requests)))
        for _ in range(MAX_WINDOWS):
            count = len(waiting)
            await asyncio.sleep(WINDOW_S)
            if len(waiting) == count:
                break
        calls = [call for call in self._waiting.pop((job_id, kind)) if not call.replies.done()]
        max_tokens, max_rows = self._sender.generate_limits
        # A row counts as at least its share of the limit on tokens, so one budget keeps both limits.
        least = -(-max_tokens // max_rows)
        sizes = [sum(max(least, row.size) for row in call.sequences) for call in calls]
        for run in split_by_budget(sizes, max_tokens, max_rows):
            self._send(job_id, calls[run])

    def _send(self, job_id: str, calls: list[OpenCall]) -> None:
        request = asyncio.create_task(self._sender.answer_calls(job_id, calls))
        self._requests.add(request)
        unanswered = {call.replies for call in calls}

        def call_has_ended(replies: asyncio.Future[list[Generation]]) -> None:
            unanswered.discard(replies)
            if not unanswered and replies.cancelled():
                request.cancel()

        def request_has_ended(_: object) -> None:
            self._requests.discard(request)
            if not request.cancelled() and (error := request.exception()):
                for replies in unanswered:
                    if not replies.done():
                        replies.set_exception(error)

        for replies in unanswered:
            replies.add_done_callback(call_has_ended)
        request.add_done_callback(request_has_ended)
