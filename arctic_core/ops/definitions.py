"""Each op, once: its arguments, its reply, what a worker does for it, and how it divides over ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, get_args

import numpy as np

from arctic_core.api.batch import Batch
from arctic_core.api.call import Call, Engine, QueuedCall, Reply
from arctic_core.api.config import OptimizerConfig
from arctic_core.api.jobs import Role
from arctic_core.api.losses import Loss
from arctic_core.api.outputs import TOP_K_OUTPUTS
from arctic_core.api.results import (
    CheckpointResult,
    Generation,
    LossResult,
    StepResult,
    SyncResult,
    WeightNorms,
    combine_losses,
)
from arctic_core.api.sampler_engine import SamplerEngine
from arctic_core.api.samples import Columns, Ints
from arctic_core.api.sampling_params import SequenceRequest

if TYPE_CHECKING:
    from arctic_core.engine.scorer import Scorer
    from arctic_core.engine.trainer import Trainer


class Op(StrEnum):
    """Each is also the name of the transport's method that delivers it."""

    GENERATE = auto()
    FORWARD = auto()
    FORWARD_BACKWARD = auto()
    STEP = auto()
    DISCARD_GRADIENTS = auto()
    SYNC_WEIGHTS = auto()
    WEIGHT_NORM = auto()
    SAVE_CHECKPOINT = auto()
    LOAD_CHECKPOINT = auto()
    DELETE_CHECKPOINT = auto()
    EXPORT_HF = auto()
    EMPTY_CACHE = auto()
    SLEEP = auto()
    WAKE = auto()


OPERATIONS: dict[Op, type["Operation[Any]"]] = {}


@dataclass(frozen=True)
class Request:
    op: Op
    job_id: str
    body: Mapping[str, Any] = field(default_factory=dict)

    @property
    def operation(self) -> "Operation[Any]":
        kind = OPERATIONS[self.op]
        return kind(**{each.name: self.body[each.name] for each in fields(kind) if each.name in self.body})


@dataclass(frozen=True)
class Operation(Generic[Reply]):
    """By itself, an op that spans several jobs, which a transport puts together from calls on each."""

    name: ClassVar[Op]
    reply_type: ClassVar[Any]
    roles: ClassVar[tuple[Role, ...]] = (Role.TRAINING,)
    """The jobs that take it."""
    activity: ClassVar[str | None] = None
    """What `arctic-rl run` shows meanwhile."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            OPERATIONS[cls.name] = cls
            cls.reply_type = get_args(vars(cls)["__orig_bases__"][0])[-1]

    @property
    def body(self) -> dict[str, Any]:
        """Without what is at its default, which a backend then need not know of."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {each.name: value for each, value in values if value is not each.default}

    def request(self, job_id: str) -> Request:
        return Request(self.name, job_id, self.body)


class WorkerOp(Call[Engine, Reply], Operation[Reply]):
    """An op that one job's workers answer."""


@dataclass(frozen=True)
class Generate(QueuedCall[SamplerEngine, list[Generation]], WorkerOp[SamplerEngine, list[Generation]]):
    """Its rows go to replicas by their loads, which `transports/ray/groups.py` keeps."""

    name, roles, activity = Op.GENERATE, (Role.SAMPLING,), "Sampling"

    sequences: list[SequenceRequest]

    def start(self, engine: SamplerEngine, future: Future[list[Generation]]) -> None:
        engine.submit(self.sequences, future)


@dataclass(frozen=True)
class Forward(WorkerOp["Scorer", Columns]):
    name, roles, activity = Op.FORWARD, tuple(Role), "Scoring"

    batch: Batch
    temperature: float
    outputs: tuple[str, ...]
    top_k: int = 0

    @property
    def body(self) -> dict[str, Any]:
        return super().body | {"entropy": "entropy" in self.outputs}

    def run(self, engine: "Scorer") -> Columns:
        return engine.forward(self.batch, self.temperature, self.outputs, self.top_k)

    def split(self, num_ranks: int) -> tuple[Sequence[Self], Callable[[list[Columns]], Columns]]:
        parts, targets = zip(*self.batch.divide(num_ranks), strict=True)
        return [replace(self, batch=part) for part in parts], lambda replies: self.gather(
            zip(replies, targets, strict=True)
        )

    def gather(self, parts: Iterable[tuple[Columns, Ints]]) -> Columns:
        """The whole batch's outputs, from each part's outputs and the numbers of its targets."""
        count = self.batch.num_targets
        whole: Columns = {name: np.zeros(self.batch.output_shape(name), np.float32) for name in self.outputs}
        if self.top_k:
            whole |= {name: np.zeros((count, self.top_k), dtype) for name, dtype in TOP_K_OUTPUTS.items()}
        for outputs, targets in parts:
            for name, column in whole.items():
                column[targets] = outputs[name]
        return whole


@dataclass(frozen=True)
class ForwardBackward(WorkerOp["Trainer", LossResult]):
    name, activity = Op.FORWARD_BACKWARD, "Training"

    batch: Batch
    loss: Loss
    temperature: float

    def run(self, engine: "Trainer") -> LossResult:
        return engine.forward_backward(self.batch, self.loss, self.temperature)

    def split(self, num_ranks: int) -> tuple[Sequence[Self], Callable[[list[LossResult]], LossResult]]:
        return [replace(self, batch=part) for part, _ in self.batch.divide(num_ranks)], combine_losses


@dataclass(frozen=True)
class Step(WorkerOp["Trainer", StepResult]):
    name = Op.STEP

    learning_rate: float | None
    optimizer: OptimizerConfig | None = None

    def run(self, engine: "Trainer") -> StepResult:
        return engine.step(self.learning_rate, self.optimizer)


class DiscardGradients(WorkerOp["Trainer", None]):
    name = Op.DISCARD_GRADIENTS

    def run(self, engine: "Trainer") -> None:
        engine.discard_gradients()


@dataclass(frozen=True)
class SyncWeights(Operation[SyncResult]):
    name, activity = Op.SYNC_WEIGHTS, "Syncing the weights"

    in_flight: bool = False


class WeightNorm(Operation[WeightNorms]):
    name = Op.WEIGHT_NORM


@dataclass(frozen=True)
class SaveCheckpoint(Operation[CheckpointResult]):
    name, activity = Op.SAVE_CHECKPOINT, "Saving"

    path: str | None


@dataclass(frozen=True)
class LoadCheckpoint(Operation[CheckpointResult]):
    name, activity = Op.LOAD_CHECKPOINT, "Loading the checkpoint"

    path: str | None
    weights_only: bool


@dataclass(frozen=True)
class DeleteCheckpoint(WorkerOp["Trainer", None]):
    name, collective, needs_weights = Op.DELETE_CHECKPOINT, False, False

    path: str

    def run(self, engine: "Trainer") -> None:
        engine.delete_checkpoint(self.path)


@dataclass(frozen=True)
class ExportHf(WorkerOp["Trainer", CheckpointResult]):
    name, activity = Op.EXPORT_HF, "Exporting"

    path: str
    adapter_only: bool | None = None
    """None without LoRA."""

    def run(self, engine: "Trainer") -> CheckpointResult:
        return engine.export_hf(self.path, bool(self.adapter_only))


class EmptyCache(WorkerOp["Scorer | SamplerEngine", None]):
    name, roles, needs_weights = Op.EMPTY_CACHE, tuple(Role), False

    def run(self, engine: "Scorer | SamplerEngine") -> None:
        engine.empty_cache()


class Sleep(WorkerOp["Scorer | SamplerEngine", None]):
    name, roles, needs_weights = Op.SLEEP, tuple(Role), False

    def run(self, engine: "Scorer | SamplerEngine") -> None:
        engine.sleep()


class Wake(WorkerOp["Scorer | SamplerEngine", None]):
    name, roles, needs_weights = Op.WAKE, tuple(Role), False

    def run(self, engine: "Scorer | SamplerEngine") -> None:
        engine.wake()
