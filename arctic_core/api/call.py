"""The base of everything that can be asked of a job's workers. `arctic_core/ops` has the calls themselves."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

Engine = TypeVar("Engine")
Reply = TypeVar("Reply")


class Call(ABC, Generic[Engine, Reply]):
    collective: ClassVar[bool] = True
    """Whether every rank takes part. Otherwise rank 0 answers alone."""
    needs_weights: ClassVar[bool] = True
    """Whether an engine that is asleep must wake first."""

    @abstractmethod
    def run(self, engine: Engine) -> Reply:
        """One worker's part, on its compute thread."""

    def split(self, num_ranks: int) -> tuple[Sequence[Self], Callable[[list[Reply]], Reply]]:
        """The call for each rank from 0 on, and what makes one reply of theirs."""
        return [self] * (num_ranks if self.collective else 1), self.join

    def join(self, replies: list[Reply]) -> Reply:
        return replies[0]


class QueuedCall(Call[Engine, Reply]):
    """A call that joins the sampler's running batch, and is answered some ticks later."""

    @abstractmethod
    def start(self, engine: Engine, future: Future[Reply]) -> None: ...

    def run(self, engine: Engine) -> Reply:
        raise TypeError(f"{type(self).__name__} is for a sampler.")


@dataclass(frozen=True)
class BetweenTicks(Call[Engine, Reply]):
    """A call that a busy sampler takes at once, and not only when its running replies have ended."""

    call: Call[Engine, Reply]

    @property
    def needs_weights(self) -> bool:  # type: ignore[override]
        return self.call.needs_weights

    def run(self, engine: Engine) -> Reply:
        return self.call.run(engine)

    def split(self, num_ranks: int) -> tuple[Sequence[Self], Callable[[list[Reply]], Reply]]:
        parts, join = self.call.split(num_ranks)
        return [replace(self, call=part) for part in parts], join


class Workers(Protocol):
    """All the workers of one job."""

    def __call__(self, call: Call[Any, Reply], /) -> Awaitable[Reply]: ...
