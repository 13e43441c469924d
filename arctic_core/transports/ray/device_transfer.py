"""Weights between Ray workers on GPUs, without passing through the host.

Each replica pulls buckets from each rank of the trainer into one buffer. A rank on the replica's own GPU
writes into it by CUDA IPC. Any other sends over NCCL, which cannot join two processes on one GPU.
"""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from arctic_core.api.call import Call
from arctic_core.api.sampler_engine import SamplerEngine, WeightPiece
from arctic_core.transports.ray.groups import outcome
from arctic_core.transports.weight_transfer import Offered, WeightTransfer

if TYPE_CHECKING:
    import torch

    from arctic_core.engine.distributed.buckets import BucketLayout
    from arctic_core.engine.distributed.link import Link
    from arctic_core.engine.distributed.shared_buffer import Handle, SharedBuffer
    from arctic_core.engine.trainer import Trainer

# Each bucket costs a call through Ray, which takes as long as a GPU needs to send this many of the host's.
HOST_BUCKETS_PER_BUCKET = 8
# This worker's, by the worker at the other end. They take about a second to make, so they are kept.
_links: dict[str, "Link"] = {}


class _Source(NamedTuple):
    worker: str
    place: Any
    buckets: list[tuple["BucketLayout", int]]


@dataclass
class _Outbox:
    buckets: list[list[WeightPiece]]
    source: _Source
    device: "torch.device"
    opened: dict[str, "torch.Tensor"] = field(default_factory=dict)
    """The buffers of the replicas on this GPU."""


def _own_id() -> str:
    import ray

    return str(ray.get_runtime_context().get_worker_id())


class IsOnGpu(Call["Trainer", bool]):
    """Ray may count GPUs that the installed PyTorch cannot use."""

    collective = needs_weights = False

    def run(self, engine: "Trainer") -> bool:
        return engine.model.device.type == "cuda"


@dataclass(frozen=True)
class _Connect(Call["Trainer", None]):
    collective = False

    replica: str
    store: tuple[str, int] | None
    handle: "Handle | None"

    def run(self, engine: "Trainer") -> None:
        from torch.distributed import TCPStore

        from arctic_core.engine.distributed import link, shared_buffer

        outbox: _Outbox = engine.outbox
        if self.handle is not None:
            outbox.opened[self.replica] = shared_buffer.open_buffer(self.handle, outbox.device)
        elif self.store is not None:
            _links[self.replica] = link.Link(TCPStore(*self.store), self.store[0], link.SENDER, outbox.device)


@dataclass(frozen=True)
class _Send(Call["Trainer", None]):
    collective = False

    replica: str
    index: int

    def run(self, engine: "Trainer") -> None:
        import torch

        from arctic_core.engine.distributed import buckets, shared_buffer

        outbox: _Outbox = engine.outbox
        layout, size = outbox.source.buckets[self.index]
        if (shared := outbox.opened.get(self.replica)) is not None:
            buckets.Packed(layout, shared).fill(outbox.buckets[self.index])
        else:
            own = torch.empty(size, dtype=torch.uint8, device=outbox.device)
            buckets.Packed(layout, own).fill(outbox.buckets[self.index])
            _links[self.replica].transfer(own).wait()
        shared_buffer.finish_copies(outbox.device)


@dataclass(frozen=True)
class DeviceTransfer(WeightTransfer[_Source]):
    trainer_workers: list[Any]

    def own_device(self) -> tuple["torch.device", Any]:
        """And what tells it from every other in the cluster. Ray shows a worker only its own GPUs."""
        import torch

        return torch.device("cuda", 0), str(torch.cuda.get_device_properties(0).uuid)

    def offer(self, trainer: "Trainer", pieces: list[WeightPiece], dtypes: Mapping[str, str]) -> _Source:
        from arctic_core.engine.distributed import buckets

        planned = buckets.plan(pieces, HOST_BUCKETS_PER_BUCKET)
        device, place = self.own_device()
        source = _Source(_own_id(), place, [buckets.layout_of(bucket, dtypes) for bucket in planned])
        trainer.outbox = _Outbox(planned, source, device)
        return source

    def receive(self, sampler: SamplerEngine, offered: Offered[_Source]) -> int:
        from arctic_core.engine.distributed.shared_buffer import SharedBuffer

        device, place = self.own_device()
        size = max(size for source in offered.by_rank for _, size in source.buckets)
        with tempfile.TemporaryDirectory() as folder:
            buffer = SharedBuffer(device, size, Path(folder))
            links = [
                self._connect(rank, source, buffer, is_local=source.place == place)
                for rank, source in enumerate(offered.by_rank)
            ]
            pieces = self._pull(offered.by_rank, links, buffer.tensor)
            return sampler.sync(offered.shapes, pieces, offered.version)

    def _ask(self, rank: int, call: Call[Any, None]) -> Any:
        return self.trainer_workers[rank].work.remote(call).future()

    def _connect(
        self, rank: int, source: _Source, buffer: "SharedBuffer", *, is_local: bool
    ) -> "Link | None":
        import ray

        from arctic_core.engine.distributed import link

        if is_local:
            outcome(self._ask(rank, _Connect(_own_id(), None, buffer.handle())).result())
            return None
        if source.worker not in _links:
            store, address = link.open_store(ray.util.get_node_ip_address())
            asked = self._ask(rank, _Connect(_own_id(), address, None))
            made = link.Link(store, address[0], link.RECEIVER, buffer.tensor.device)
            outcome(asked.result())
            _links[source.worker] = made
        return _links[source.worker]

    def _pull(
        self, sources: list[_Source], links: list["Link | None"], buffer: "torch.Tensor"
    ) -> Iterator[WeightPiece]:
        from arctic_core.engine.distributed import buckets, shared_buffer

        # In turn from each rank, so that the rows of one tensor arrive close together.
        by_rank = [[(rank, index) for index in range(len(own.buckets))] for rank, own in enumerate(sources)]
        for rank, index in filter(None, chain.from_iterable(zip_longest(*by_rank))):
            layout, size = sources[rank].buckets[index]
            shared_buffer.finish_copies(buffer.device)  # out of the last bucket
            # This end is ready first, so that a replica that fails never leaves the trainer waiting.
            arrival = (link := links[rank]) and link.transfer(buffer[:size])
            try:
                outcome(self._ask(rank, _Send(_own_id(), index)).result())
            except Exception:
                if link:
                    _links.pop(sources[rank].worker).abort()
                raise
            if arrival:
                arrival.wait()
            yield from buckets.Packed(layout, buffer).pieces()
        shared_buffer.finish_copies(buffer.device)
