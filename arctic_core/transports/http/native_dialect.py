"""Our own server takes each op as it is, in a chunk group, which it runs exactly once."""

import asyncio
from collections.abc import Collection
from dataclasses import replace

from arctic_core.api.batch import Batch
from arctic_core.api.call import Reply
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import JobHandles
from arctic_core.api.losses import Loss
from arctic_core.api.results import CheckpointResult, Generation, LossResult, combine_losses
from arctic_core.api.samples import Columns
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.ops import definitions as ops
from arctic_core.plugins import losses
from arctic_core.transports.http.dialect import Dialect
from arctic_core.transports.http.job.remote_job import RemoteJob
from arctic_core.wire import native


class NativeDialect(Dialect):
    generate_limits = native.MAX_REQUEST_TOKENS, native.MAX_REQUEST_ROWS

    def __init__(
        self, job: RemoteJob, jobs: JobHandles, config: ArcticRLClientConfig, known: Collection[str]
    ) -> None:
        super().__init__(job, jobs, config)
        self._server_losses = {loss for name, loss in losses().items() if name in known}

    async def _run(self, job_id: str, op: ops.Operation[Reply]) -> Reply:
        packed = await asyncio.to_thread(native.pack_body, op) if op.body else {}
        result = await self.job.run_frame(
            "/arctic",
            {"op": op.name, "sub_job_id": job_id, "body": packed},
            "arctic",
            op.name,
            is_generation=isinstance(op, ops.Generate),
        )
        reply: Reply = native.unpack_result(op.name, result["value"])
        return reply

    step = discard_gradients = sync_weights = weight_norm = empty_cache = sleep = wake = _run

    async def generate_part(self, job_id: str, sequences: list[SequenceRequest]) -> list[Generation]:
        return await self._run(job_id, ops.Generate(sequences))

    async def forward(self, job_id: str, op: ops.Forward) -> Columns:
        parts = op.batch.parts(*self.generate_limits, padded=False)
        scored = [(await self._run(job_id, replace(op, batch=part)), targets) for part, targets in parts]
        return op.batch.gather(op.outputs, scored)

    def runs_there(self, loss: Loss, batch: Batch) -> bool:
        return type(loss) in self._server_losses

    async def backward(self, job_id: str, op: ops.ForwardBackward) -> LossResult:
        parts = [part for part, _ in op.batch.parts(*self.generate_limits, padded=False)]
        parts = parts or [Batch.of([], op.batch.fields)]
        return combine_losses([await self._run(job_id, replace(op, batch=part)) for part in parts])

    async def load_checkpoint(self, job_id: str, op: ops.LoadCheckpoint) -> CheckpointResult:
        loaded, options = self.checkpoints.find(op.path), {"weights_only": op.weights_only}
        await self.checkpoints.load(loaded, weights_only=op.weights_only, arctic_options=options)
        return CheckpointResult(str(loaded.folder), 0 if op.weights_only else loaded.record.global_step)

    async def keep_alive(self) -> None:
        await self.job.call("POST", "/keep-alive")
