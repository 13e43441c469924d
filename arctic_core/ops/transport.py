"""The seam between the client and a backend."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, TypeVar

from arctic_core.api.call import Reply
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import ServerState
from arctic_core.api.results import (
    CheckpointResult,
    Generation,
    LossResult,
    StepResult,
    SyncResult,
    WeightNorms,
)
from arctic_core.api.samples import Columns
from arctic_core.ops import definitions as op
from arctic_core.ops.definitions import Op, Operation, Request

Kind = TypeVar("Kind")
Handler = Callable[[Any, str, Kind], Awaitable[Reply]]
"""A method that takes a job's id and the op."""


class OpHandlers:
    """A subclass defines a method for each op, which mypy checks against these types."""

    generate: ClassVar[Handler[op.Generate, list[Generation]]]
    forward: ClassVar[Handler[op.Forward, Columns]]
    forward_backward: ClassVar[Handler[op.ForwardBackward, LossResult]]
    step: ClassVar[Handler[op.Step, StepResult]]
    discard_gradients: ClassVar[Handler[op.DiscardGradients, None]]
    sync_weights: ClassVar[Handler[op.SyncWeights, SyncResult]]
    weight_norm: ClassVar[Handler[op.WeightNorm, WeightNorms]]
    save_checkpoint: ClassVar[Handler[op.SaveCheckpoint, CheckpointResult]]
    load_checkpoint: ClassVar[Handler[op.LoadCheckpoint, CheckpointResult]]
    delete_checkpoint: ClassVar[Handler[op.DeleteCheckpoint, None]]
    export_hf: ClassVar[Handler[op.ExportHf, CheckpointResult]]
    empty_cache: ClassVar[Handler[op.EmptyCache, None]]
    sleep: ClassVar[Handler[op.Sleep, None]]
    wake: ClassVar[Handler[op.Wake, None]]

    @classmethod
    def handled_ops(cls) -> frozenset[Op]:
        return frozenset(name for name in Op if callable(getattr(cls, name, None)))

    async def send(self, request: Request) -> Any:
        """Deliver the request at most once and return its reply."""
        return await getattr(self, request.op)(request.job_id, request.operation)

    async def deliver(self, job_id: str, operation: Operation[Reply]) -> Reply:
        reply: Reply = await self.send(operation.request(job_id))
        return reply


class Transport(OpHandlers, ABC):
    """Every method runs on the client's background loop and must not block it."""

    ops: ClassVar[frozenset[Op]] = frozenset()
    """For a transport that overrides `send`, the ops that it delivers there without a method."""

    @classmethod
    def missing_ops(cls) -> frozenset[Op]:
        """Registration fails unless there are none."""
        return frozenset(Op) - cls.handled_ops() - (cls.ops if cls.send is not OpHandlers.send else set())

    def __init__(self, config: ArcticRLClientConfig) -> None:
        """Refuse here any setting that the backend cannot honour."""
        self.config = config

    @abstractmethod
    async def create_jobs(self) -> ServerState:
        """Start a job for each of `config.jobs`. If this fails or is cancelled, `close` follows."""

    @abstractmethod
    async def attach(self, state: ServerState) -> None:
        """Connect to jobs that another client owns."""

    def check_settings(self) -> None:
        """Raise what `preflight` would, as far as that shows without model, credentials or network."""

    async def preflight(self) -> str:
        """Raise what `create_jobs` would, as far as that shows without a job, or else say what was found."""
        return "it has no checks of its own"

    async def allow_attach(self) -> None:
        """Make the jobs reachable from other processes, before their state is handed out."""

    async def stalled_s(self, job_id: str) -> float:
        """How long the backend has done no work. An op's deadline counts from then, if that is later."""
        return math.inf

    @abstractmethod
    async def close(self) -> None:
        """Disconnect, and release the jobs that this transport created. Never release attached jobs."""
