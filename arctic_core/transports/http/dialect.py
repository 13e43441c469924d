"""What the two ways of talking to a job share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Hashable

from arctic_core.api.batch import Batch, split_by_budget
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import JobHandles
from arctic_core.api.linearize import linearize_terms
from arctic_core.api.losses import Loss
from arctic_core.api.results import CheckpointResult, Generation, LossResult
from arctic_core.ops import definitions as ops
from arctic_core.ops.transport import OpHandlers
from arctic_core.transports.http.gathering import Gatherer, OpenCall
from arctic_core.transports.http.job.remote_checkpoints import RemoteCheckpoints
from arctic_core.transports.http.job.remote_job import RemoteJob


class Dialect(OpHandlers, ABC):
    def __init__(self, job: RemoteJob, jobs: JobHandles, config: ArcticRLClientConfig) -> None:
        self.job = job
        self.jobs = jobs
        self.config = config
        self.checkpoints = RemoteCheckpoints(job, config)
        self._gatherer = Gatherer(self)

    async def generate(self, job_id: str, op: ops.Generate) -> list[Generation]:
        runs = split_by_budget([row.size for row in op.sequences], *self.generate_limits)
        parts = [self._gatherer.add(job_id, self.kind_of_call(op), op.sequences[run]) for run in runs]
        try:
            return [reply for part in await asyncio.gather(*parts) for reply in part]
        finally:
            for part in parts:  # once one has failed, nobody wants the others
                part.cancel()

    def kind_of_call(self, op: ops.Generate) -> Hashable:
        """Only calls of one kind share a request."""
        return None

    def gathering_s(self, num_open_requests: int) -> float:
        """How long a call waits for others to share its request."""
        return 0.0

    async def forward_backward(self, job_id: str, op: ops.ForwardBackward) -> LossResult:
        if self.runs_there(op.loss, op.batch):
            return await self.backward(job_id, op)
        outputs = await self.deliver(job_id, ops.Forward(op.batch, op.temperature, op.loss.required_outputs))
        result, batch, linear = await asyncio.to_thread(linearize_terms, op.loss, op.batch, outputs)
        await self.backward(job_id, ops.ForwardBackward(batch, linear, op.temperature))
        return LossResult(result.loss, result.metrics | {"num_targets": float(batch.num_targets)})

    async def save_checkpoint(self, job_id: str, op: ops.SaveCheckpoint) -> CheckpointResult:
        return await self.checkpoints.save(op.path)

    async def delete_checkpoint(self, job_id: str, op: ops.DeleteCheckpoint) -> None:
        await self.checkpoints.delete(op.path)

    async def export_hf(self, job_id: str, op: ops.ExportHf) -> CheckpointResult:
        return await self.checkpoints.export_hf(op.path, bool(op.adapter_only))

    @property
    @abstractmethod
    def generate_limits(self) -> tuple[int, int]:
        """The most tokens and rows in one request."""

    @abstractmethod
    async def answer_calls(self, job_id: str, calls: list[OpenCall]) -> None:
        """In one request."""

    @abstractmethod
    async def stalled_s(self) -> float: ...

    @abstractmethod
    def runs_there(self, loss: Loss, batch: Batch) -> bool: ...

    @abstractmethod
    async def backward(self, job_id: str, op: ops.ForwardBackward) -> LossResult:
        """For a loss that runs there."""

    @abstractmethod
    async def keep_alive(self) -> None:
        """Do something that counts as activity and changes nothing."""
