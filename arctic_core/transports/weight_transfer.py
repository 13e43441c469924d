"""How weights get from a trainer's ranks to a sampler's replicas.

Each rank has only some rows of each tensor, and each replica must see all of them. What a replica does with
them is its own affair, so it may span several devices.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from arctic_core.api.call import BetweenTicks, Call, Reply, Workers
from arctic_core.api.sampler_engine import SamplerEngine, Shapes, WeightPiece

if TYPE_CHECKING:
    from arctic_core.engine.trainer import Trainer

Offer = TypeVar("Offer")


@dataclass(frozen=True)
class Offered(Generic[Offer]):
    shapes: Shapes
    version: int
    by_rank: list[Offer]


class WeightTransfer(ABC, Generic[Offer]):
    """It travels to the workers, and runs its two halves on their compute threads."""

    @abstractmethod
    def offer(self, trainer: "Trainer", pieces: list[WeightPiece], dtypes: Mapping[str, str]) -> Offer:
        """On each rank of the trainer: what a replica needs in order to get these rows in these types."""

    @abstractmethod
    def receive(self, sampler: SamplerEngine, offered: Offered[Offer]) -> int:
        """On each replica: pass every rank's rows to `sampler.sync`."""

    async def run(self, trainer: Workers, sampler: Workers, *, in_flight: bool) -> int:
        """Returns the weights' version. Nothing may step the trainer meanwhile."""

        def on_sampler(call: Call[SamplerEngine, Reply]) -> Awaitable[Reply]:
            return sampler(BetweenTicks(call) if in_flight else call)

        offered = await trainer(_Offer(self, await on_sampler(_WantedTypes())))
        try:
            return await on_sampler(_Receive(self, offered))
        finally:
            await trainer(_Withdraw())  # which also names a rank that has died


class DirectTransfer(WeightTransfer[Iterable[WeightPiece]]):
    """Within one process, where the sampler copies or borrows the trainer's own tensors."""

    def offer(
        self, trainer: "Trainer", pieces: list[WeightPiece], dtypes: Mapping[str, str]
    ) -> Iterable[WeightPiece]:
        return (trainer.lend(piece, dtypes) for piece in pieces)

    def receive(self, sampler: SamplerEngine, offered: Offered[Iterable[WeightPiece]]) -> int:
        return sampler.sync(offered.shapes, chain.from_iterable(offered.by_rank), offered.version)


class _WantedTypes(Call[SamplerEngine, dict[str, str]]):
    collective = False

    def run(self, engine: SamplerEngine) -> dict[str, str]:
        return {name: dtype for name, (_, dtype) in engine.weight_layout().items()}


@dataclass(frozen=True)
class _Offer(Call["Trainer", Offered[Any]]):
    transfer: WeightTransfer[Any]
    dtypes: Mapping[str, str]

    def run(self, engine: "Trainer") -> Offered[Any]:
        weights = engine.weights()
        offer = self.transfer.offer(engine, weights["pieces"], self.dtypes)
        return Offered(weights["shapes"], weights["version"], [offer])

    def join(self, replies: list[Offered[Any]]) -> Offered[Any]:
        return Offered(replies[0].shapes, replies[0].version, [each.by_rank[0] for each in replies])


@dataclass(frozen=True)
class _Receive(Call[SamplerEngine, int]):
    transfer: WeightTransfer[Any]
    offered: Offered[Any]

    def run(self, engine: SamplerEngine) -> int:
        return self.transfer.receive(engine, self.offered)


class _Withdraw(Call["Trainer", None]):
    needs_weights = False

    def run(self, engine: "Trainer") -> None:
        engine.outbox = None
