"""The Ray actor that hosts one worker. Rank 0 also takes its role's calls, and shares them out."""

import asyncio
import ipaddress
import os
import socket
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import cached_property
from itertools import chain, cycle, zip_longest
from typing import Any

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Role
from arctic_core.api.sampler_engine import WeightPiece
from arctic_core.errors import portable
from arctic_core.plugins import Sampler
from arctic_core.transports.ray.cluster import usable_cores
from arctic_core.transports.ray.groups import Group, ReplicaGroup, ShardedGroup, outcome

BUCKETS_IN_FLIGHT = 3


class RayWorker:
    """Our errors are returned rather than raised, because Ray would wrap them in its own type and trace.

    The engine is imported in the methods, so that a driver needs no torch in memory to name this class.
    """

    def __init__(self, role: Role, rank: int) -> None:
        import ray

        self._role, self._rank = role, rank
        self._store: Any = None
        self._node = str(ray.get_runtime_context().get_node_id())

    async def node(self) -> str:
        return self._node

    async def open_store(self) -> tuple[str, int]:
        """Where the other ranks find this one. torch by itself would listen on every address."""
        import ray
        from torch.distributed import TCPStore

        host = ray.util.get_node_ip_address()
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    async def start(
        self,
        config: ArcticRLClientConfig,
        sampler: Sampler,
        workers: list[Any],
        num_on_node: int,
        store: tuple[str, int] | None,
    ) -> Any:
        def shards(device: Any) -> Any:
            from torch.distributed import TCPStore

            from arctic_core.engine.distributed.fsdp import FsdpShards

            assert store is not None
            _keep_gloo_on(store[0])
            timeout_s = max(config.startup_timeout_s, config.request_timeout_s)
            return FsdpShards(self._store or TCPStore(*store), self._rank, len(workers), device, timeout_s)

        try:
            from arctic_core.engine.runner import start_job

            config = config.replace(cpu_threads=config.cpu_threads or max(1, usable_cores() // num_on_node))
            starting = start_job(self._role, config, 0, sampler, shards if store else None)
            self._job = await asyncio.wrap_future(starting)
        except Exception as error:
            return portable(error)
        self._group: Group = (ReplicaGroup if self._role is Role.SAMPLING else ShardedGroup)(
            self, self._role, workers
        )
        return None

    @property
    def engine(self) -> Any:
        return self._job.engine

    async def call(self, method: str, arguments: dict[str, Any]) -> Any:
        """An op for the whole role."""
        try:
            return await self._group.call(method, arguments)
        except Exception as error:
            return portable(error)

    async def work(self, method: str, arguments: dict[str, Any]) -> Any:
        """This worker's part of one."""
        try:
            if method == "sync":
                arguments = {**arguments, "pieces": self._pull(arguments["pieces"])}
            return await asyncio.wrap_future(self._job.call(method, **arguments))
        except Exception as error:
            return portable(error)

    async def bucket(self, index: int, node: str, slot: Any) -> Any:
        return await self.work("bucket", {"index": index, "slot": slot if node == self._node else None})

    @cached_property
    def _slots(self) -> list[Any]:
        from arctic_core.engine.distributed.buckets import Slot

        return [Slot().address if hasattr(os, "memfd_create") else None for _ in range(BUCKETS_IN_FLIGHT)]

    def _pull(self, sources: list[tuple[Any, int]]) -> Iterator[WeightPiece]:
        """Each trainer's buckets, straight from that worker. This runs on the sampler's compute thread."""
        by_worker = [[(worker, index) for index in range(count)] for worker, count in sources]
        order = deque(each for each in chain.from_iterable(zip_longest(*by_worker)) if each)
        slots, asked = cycle(self._slots), deque[Future[Any]]()
        try:
            while order or asked:
                while order and len(asked) < BUCKETS_IN_FLIGHT:
                    worker, index = order.popleft()
                    asked.append(worker.bucket.remote(index, self._node, next(slots)).future())
                yield from outcome(asked.popleft().result()).pieces()
        finally:
            wait(asked)  # so that nothing is written into a slot of the next sync


def _keep_gloo_on(host: str) -> None:
    """gloo listens on the address of the machine's name, even in a Ray that is kept on loopback."""
    if ipaddress.ip_address(host).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
