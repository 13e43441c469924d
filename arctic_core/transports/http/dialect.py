"""What the two ways of talking to a job share, and the simpler of them: our own server's."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from arctic_core.api.batch import Batch, split_by_budget
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import JobHandles
from arctic_core.api.linearize import LINEAR_LOSS, linearize_terms
from arctic_core.api.losses import Loss
from arctic_core.api.results import CheckpointResult, Generation, LossResult, combine_losses
from arctic_core.api.samples import Floats
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.api.transport import Op, Request
from arctic_core.errors import UnsupportedError
from arctic_core.plugins import losses
from arctic_core.transports.http.job.remote_checkpoints import RemoteCheckpoints
from arctic_core.transports.http.job.remote_job import RemoteJob
from arctic_core.wire import native


class Dialect(ABC):
    def __init__(self, job: RemoteJob, jobs: JobHandles, config: ArcticRLClientConfig) -> None:
        self.job = job
        self.jobs = jobs
        self.config = config
        self.checkpoints = RemoteCheckpoints(job, config)

    async def send(self, request: Request) -> Any:
        body = request.body
        match request.op:
            case Op.GENERATE:
                return await self.generate(request.job_id, body["sequences"])
            case Op.FORWARD:
                return await self.forward(request.job_id, **body)
            case Op.FORWARD_BACKWARD:
                return await self._forward_backward(request.job_id, **body)
            case Op.SAVE_CHECKPOINT:
                return await self.checkpoints.save(body["path"])
            case Op.LOAD_CHECKPOINT:
                return await self.load(**body)
            case Op.DELETE_CHECKPOINT:
                return await self.checkpoints.delete(body["path"])
            case Op.EXPORT_HF:
                return await self.checkpoints.export_hf(**body)
        return await self.control(request)

    async def generate(self, job_id: str, sequences: list[SequenceRequest]) -> list[Generation]:
        runs = split_by_budget([len(row.prompt) + row.max_tokens for row in sequences], *self.generate_limits)
        parts = [asyncio.create_task(self.generate_part(job_id, sequences[run])) for run in runs]
        try:
            return [reply for part in await asyncio.gather(*parts) for reply in part]
        finally:
            for task in parts:  # once one has failed, nobody wants the others
                task.cancel()

    async def _forward_backward(
        self, job_id: str, batch: Batch, loss: Loss, temperature: float
    ) -> LossResult:
        if self.runs_there(loss, batch):
            return await self.backward(job_id, batch, loss, temperature)
        if loss.needs_entropy:
            raise UnsupportedError(f"{loss!r} needs entropy, so install its plugin on the server as well.")
        logprobs, _ = await self.forward(job_id, batch, temperature, False)
        result, linear = await asyncio.to_thread(linearize_terms, loss, batch, logprobs)
        await self.backward(job_id, linear, LINEAR_LOSS, temperature)
        return LossResult(result.loss, result.metrics | {"num_targets": float(batch.num_targets)})

    @property
    @abstractmethod
    def generate_limits(self) -> tuple[int, int]:
        """The most tokens and rows in one request."""

    @abstractmethod
    async def generate_part(self, job_id: str, sequences: list[SequenceRequest]) -> list[Generation]: ...

    @abstractmethod
    async def forward(
        self, job_id: str, batch: Batch, temperature: float, entropy: bool
    ) -> tuple[Floats, Floats | None]: ...

    @abstractmethod
    def runs_there(self, loss: Loss, batch: Batch) -> bool: ...

    @abstractmethod
    async def backward(self, job_id: str, batch: Batch, loss: Loss, temperature: float) -> LossResult: ...

    @abstractmethod
    async def load(self, path: str | None, weights_only: bool) -> CheckpointResult: ...

    @abstractmethod
    async def control(self, request: Request) -> Any:
        """Any op that carries neither tokens nor a path."""

    @abstractmethod
    async def keep_alive(self) -> None:
        """Do something that counts as activity and changes nothing."""


class NativeDialect(Dialect):
    """Each op goes as it is, in a chunk group, which the server runs exactly once."""

    generate_limits = native.MAX_REQUEST_TOKENS, native.MAX_REQUEST_ROWS

    def __init__(
        self, job: RemoteJob, jobs: JobHandles, config: ArcticRLClientConfig, known: Collection[str]
    ) -> None:
        super().__init__(job, jobs, config)
        self._server_losses = {loss for name, loss in losses().items() if name in known}

    async def _run(self, op: Op, job_id: str, body: Mapping[str, Any]) -> Any:
        packed = await asyncio.to_thread(native.pack_body, body) if body else {}
        result = await self.job.run_frame(
            "/arctic",
            {"op": op, "sub_job_id": job_id, "body": packed},
            "arctic",
            op,
            is_generation=op is Op.GENERATE,
        )
        return native.unpack_result(op, result["value"])

    async def generate_part(self, job_id: str, sequences: list[SequenceRequest]) -> list[Generation]:
        return list(await self._run(Op.GENERATE, job_id, {"sequences": sequences}))

    async def forward(
        self, job_id: str, batch: Batch, temperature: float, entropy: bool
    ) -> tuple[Floats, Floats | None]:
        scores = np.zeros((2, batch.num_targets), np.float32)
        for part, targets in batch.parts(*self.generate_limits, padded=False):
            body = {"batch": part, "temperature": temperature, "entropy": entropy}
            scores[: 1 + entropy, targets] = (await self._run(Op.FORWARD, job_id, body))[: 1 + entropy]
        return scores[0], scores[1] if entropy else None

    def runs_there(self, loss: Loss, batch: Batch) -> bool:
        return type(loss) in self._server_losses

    async def backward(self, job_id: str, batch: Batch, loss: Loss, temperature: float) -> LossResult:
        parts = [part for part, _ in batch.parts(*self.generate_limits, padded=False)] or [loss.batch([])]
        bodies = [{"batch": part, "loss": loss, "temperature": temperature} for part in parts]
        return combine_losses([await self._run(Op.FORWARD_BACKWARD, job_id, body) for body in bodies])

    async def load(self, path: str | None, weights_only: bool) -> CheckpointResult:
        loaded, options = self.checkpoints.find(path), {"weights_only": weights_only}
        await self.checkpoints.load(loaded, weights_only=weights_only, arctic_options=options)
        return CheckpointResult(str(loaded.folder), 0 if weights_only else loaded.record.global_step)

    async def control(self, request: Request) -> Any:
        return await self._run(request.op, request.job_id, request.body)

    async def keep_alive(self) -> None:
        await self.job.call("POST", "/keep-alive")
