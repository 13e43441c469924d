"""Weights between Ray workers: each replica pulls bounded buckets straight from each rank of the trainer."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain, cycle, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from arctic_core.api.call import Call
from arctic_core.api.sampler_engine import SamplerEngine, WeightPiece
from arctic_core.transports.ray.groups import outcome
from arctic_core.transports.weight_transfer import Offered, WeightTransfer

if TYPE_CHECKING:
    from arctic_core.engine.distributed.buckets import Packed
    from arctic_core.engine.trainer import Trainer

BUCKETS_IN_FLIGHT = 3


class _Source(NamedTuple):
    node: str
    num_buckets: int


def own_node() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


@cache
def _slots() -> list[Any]:
    from arctic_core.engine.distributed.buckets import Slot

    return [Slot().address if hasattr(os, "memfd_create") else None for _ in range(BUCKETS_IN_FLIGHT)]


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Both workers copy at once, and two pools of threads would only wait for each other's cores."""
    import torch

    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)


@dataclass(frozen=True)
class _Pack(Call["Trainer", "Packed"]):
    collective = False

    index: int
    slot: tuple[str, int] | None

    def run(self, engine: "Trainer") -> "Packed":
        from arctic_core.engine.distributed import buckets

        planned, dtypes = engine.outbox
        with _on_one_thread():
            return buckets.pack(planned[self.index], dtypes, self.slot)


@dataclass(frozen=True)
class BucketTransfer(WeightTransfer[_Source]):
    trainer_workers: list[Any]

    def offer(self, trainer: "Trainer", pieces: list[WeightPiece], dtypes: Mapping[str, str]) -> _Source:
        from arctic_core.engine.distributed import buckets

        trainer.outbox = (planned := buckets.plan(pieces)), dtypes
        return _Source(own_node(), len(planned))

    def receive(self, sampler: SamplerEngine, offered: Offered[_Source]) -> int:
        with _on_one_thread():
            return sampler.sync(offered.shapes, self._pull(offered.by_rank), offered.version)

    def _pull(self, sources: list[_Source]) -> Iterator[WeightPiece]:
        by_rank = [[(rank, index) for index in range(own.num_buckets)] for rank, own in enumerate(sources)]
        order = deque(each for each in chain.from_iterable(zip_longest(*by_rank)) if each)
        node, slots, asked = own_node(), cycle(_slots()), deque[Future[Any]]()
        try:
            while order or asked:
                while order and len(asked) < BUCKETS_IN_FLIGHT:
                    (rank, index), slot = order.popleft(), next(slots)
                    pack = _Pack(index, slot if sources[rank].node == node else None)
                    asked.append(self.trainer_workers[rank].work.remote(pack).future())
                yield from outcome(asked.popleft().result()).pieces()
        finally:
            wait(asked)  # so that nothing is written into a slot of the next sync
