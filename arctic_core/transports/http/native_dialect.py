"""Our own server takes each op as it is, in a chunk group, which it runs exactly once."""

import asyncio
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from arctic_core.api.batch import Batch
from arctic_core.api.call import Reply
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import JobHandles
from arctic_core.api.losses import Loss
from arctic_core.api.results import CheckpointResult, LossResult, combine_losses
from arctic_core.api.samples import Columns, Ints
from arctic_core.errors import BackendError
from arctic_core.ops import definitions as ops
from arctic_core.plugins import losses
from arctic_core.transports.http.dialect import Dialect
from arctic_core.transports.http.gathering import WINDOW_S, OpenCall
from arctic_core.transports.http.job.remote_job import RemoteJob
from arctic_core.wire import native


async def _envelope(job_id: str, op: ops.Operation[Any]) -> dict[str, Any]:
    packed = await asyncio.to_thread(native.pack_body, op) if op.body else {}
    return {"op": op.name, "sub_job_id": job_id, "body": packed}


class _Answers:
    """The calls of one request. The server answers each as it ends, and stops one that is cancelled."""

    def __init__(self, job: RemoteJob, calls: list[OpenCall]) -> None:
        self._job, self._calls = job, calls
        self._cancelled: list[int] = []

    def submitted(self, request_id: str) -> None:
        for index, call in enumerate(self._calls):
            call.replies.add_done_callback(partial(self._note_end, request_id, index))

    def _note_end(self, request_id: str, index: int, replies: asyncio.Future[Any]) -> None:
        if replies.cancelled():
            if not self._cancelled:
                asyncio.get_running_loop().call_later(WINDOW_S, self._stop_cancelled, request_id)
            self._cancelled.append(index)

    def _stop_cancelled(self, request_id: str) -> None:
        cancelled, self._cancelled = self._cancelled, []
        self._job.cancel_calls(request_id, cancelled)

    def received(self, frame: Any) -> None:
        replies = iter(native.unpack_result(ops.Op.GENERATE, frame["value"]))
        for index in frame["answered"]:
            own = list(islice(replies, len(self._calls[index].sequences)))
            if not self._calls[index].replies.done():
                self._calls[index].replies.set_result(own)
        for index, failure in frame["failed"]:
            if not self._calls[index].replies.done():
                said = failure["error"]
                error = self._job.rest.typed_error(failure, said) or BackendError(self._job.rest.clean(said))
                self._calls[index].replies.set_exception(error)


class NativeDialect(Dialect):
    generate_limits = native.MAX_REQUEST_TOKENS, native.MAX_REQUEST_ROWS

    def __init__(
        self, job: RemoteJob, jobs: JobHandles, config: ArcticRLClientConfig, known: Collection[str]
    ) -> None:
        super().__init__(job, jobs, config)
        self._server_losses = {loss for name, loss in losses().items() if name in known}

    async def _run(self, job_id: str, op: ops.Operation[Reply]) -> Reply:
        result = await self.job.run_frame("/arctic", await _envelope(job_id, op), "arctic", op.name)
        reply: Reply = native.unpack_result(op.name, result["value"])
        return reply

    step = discard_gradients = sync_weights = weight_norm = empty_cache = sleep = wake = _run

    async def answer_calls(self, job_id: str, calls: list[OpenCall]) -> None:
        request = await _envelope(job_id, ops.Generate([row for call in calls for row in call.sequences]))
        request["call_sizes"] = [len(call.sequences) for call in calls]
        answers = _Answers(self.job, calls)
        await self.job.run_frame("/arctic", request, "arctic", None, is_generation=True, listener=answers)

    async def stalled_s(self) -> float:
        return float((await self.job.call("GET", "/progress")).get("stalled_s", math.inf))

    def _parts(self, batch: Batch, top_k: int = 0) -> Iterator[tuple[Batch, Ints]]:
        max_tokens, max_rows = self.generate_limits
        return batch.parts(max_tokens // (1 + top_k + batch.num_candidates), max_rows, padded=False)

    async def forward(self, job_id: str, op: ops.Forward) -> Columns:
        parts = self._parts(op.batch, op.top_k)
        scored = [(await self._run(job_id, replace(op, batch=part)), targets) for part, targets in parts]
        return op.gather(scored)

    def runs_there(self, loss: Loss, batch: Batch) -> bool:
        return type(loss) in self._server_losses

    async def backward(self, job_id: str, op: ops.ForwardBackward) -> LossResult:
        parts = [part for part, _ in self._parts(op.batch)]
        parts = parts or [Batch.of([], op.batch.fields)]
        return combine_losses([await self._run(job_id, replace(op, batch=part)) for part in parts])

    async def load_checkpoint(self, job_id: str, op: ops.LoadCheckpoint) -> CheckpointResult:
        loaded, options = self.checkpoints.find(op.path), {"weights_only": op.weights_only}
        await self.checkpoints.load(loaded, weights_only=op.weights_only, arctic_options=options)
        return CheckpointResult(str(loaded.folder), 0 if op.weights_only else loaded.record.global_step)

    async def keep_alive(self) -> None:
        await self.job.call("POST", "/keep-alive")
