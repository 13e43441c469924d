"""Several `generate` calls in one request, each of which is answered as soon as it ends."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import accumulate, pairwise
from typing import Any

from arctic_core.api.results import Generation
from arctic_core.errors import InputError
from arctic_core.ops.definitions import Generate
from arctic_core.server.job_registry import Job, RunningSubJob
from arctic_core.server.request_table import Framed, Work, error_fields
from arctic_core.wire import native


def _frame(ended: dict[int, asyncio.Task[list[Generation]]]) -> dict[str, Any]:
    errors = {index: call.exception() for index, call in ended.items() if not call.cancelled()}
    answered = [index for index, error in errors.items() if error is None]
    return {
        "answered": answered,
        "value": native.pack_result(
            Generate.name, [reply for each in answered for reply in ended[each].result()]
        ),
        "failed": [
            [index, error_fields(error, "error", typed=True)] for index, error in errors.items() if error
        ],
    }


def separate_calls(
    job: Job, sampler: RunningSubJob, op: Generate, sizes: list[int]
) -> Callable[[Work], Awaitable[Framed]]:
    if (
        not sizes
        or any(type(size) is not int or size < 1 for size in sizes)
        or sum(sizes) != len(op.sequences)
    ):
        raise InputError(f"call_sizes must be positive and add up to the {len(op.sequences)} sequences.")
    parts = [Generate(op.sequences[start:end]) for start, end in pairwise([0, *accumulate(sizes)])]

    async def run(work: Work) -> Framed:
        ends: asyncio.Queue[int] = asyncio.Queue()
        calls = work.calls = [asyncio.create_task(sampler.send(part)) for part in parts]
        numbers = {call: index for index, call in enumerate(calls)}
        for call in calls:
            call.add_done_callback(lambda ended: ends.put_nowait(numbers[ended]))
        num_open = len(calls)
        try:
            while True:
                indices = [await ends.get(), *(ends.get_nowait() for _ in range(ends.qsize()))]
                frame = _frame({index: calls[index] for index in indices})
                if not (num_open := num_open - len(indices)):
                    return Framed(frame)
                await job.work.add_result(work, frame)
        finally:
            for call in calls:
                call.cancel()
            work.calls = []

    return run
