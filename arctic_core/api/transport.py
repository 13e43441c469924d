"""The seam between the client and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import ServerState


class Op(StrEnum):
    """What a transport must deliver. `docs/architecture.md` lists each body and reply."""

    GENERATE = "generate"
    FORWARD = "forward"
    FORWARD_BACKWARD = "forward_backward"
    STEP = "step"
    DISCARD_GRADIENTS = "discard_gradients"
    SYNC_WEIGHTS = "sync_weights"
    WEIGHT_NORM = "weight_norm"
    SAVE_CHECKPOINT = "save_checkpoint"
    LOAD_CHECKPOINT = "load_checkpoint"
    DELETE_CHECKPOINT = "delete_checkpoint"
    EXPORT_HF = "export_hf"
    EMPTY_CACHE = "empty_cache"
    SLEEP = "sleep"
    WAKE = "wake"


@dataclass(frozen=True)
class Request:
    op: Op
    job_id: str
    body: Mapping[str, Any] = field(default_factory=dict)


class Transport(ABC):
    """Every method runs on the client's background loop and must not block it."""

    ops: ClassVar[frozenset[Op]]
    """The ops that `send` delivers. Registration fails unless that is all of them."""

    def __init__(self, config: ArcticRLClientConfig) -> None:
        """Refuse here any setting that the backend cannot honour."""
        self.config = config

    @abstractmethod
    async def create_jobs(self) -> ServerState:
        """Start a job for each of `config.roles`. If this fails or is cancelled, `close` follows."""

    @abstractmethod
    async def attach(self, state: ServerState) -> None:
        """Connect to jobs that another client owns."""

    async def preflight(self) -> str:
        """Raise what `create_jobs` would, as far as that shows without a job, or else say what was found."""
        return "it has no checks of its own"

    async def allow_attach(self) -> None:  # noqa: B027 (most transports are reachable from the start)
        """Make the jobs reachable from other processes, before their state is handed out."""

    @abstractmethod
    async def send(self, request: Request) -> Any:
        """Deliver the request at most once and return its reply."""

    @abstractmethod
    async def close(self) -> None:
        """Disconnect, and release the jobs that this transport created. Never release attached jobs."""
