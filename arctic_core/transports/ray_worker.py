"""The Ray actor that hosts one worker. Rank 0 also takes its role's calls, and shares them out."""

import asyncio
from collections import deque
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import Any

from arctic_core.config import ArcticRLClientConfig
from arctic_core.errors import portable
from arctic_core.jobs import Role
from arctic_core.plugins import Sampler
from arctic_core.samplers import WeightPiece
from arctic_core.transports.ray_cluster import usable_cores
from arctic_core.transports.ray_groups import Group, ReplicaGroup, ShardedGroup, outcome

BUCKETS_IN_FLIGHT = 3


class RayWorker:
    """Our errors are returned rather than raised, because Ray would wrap them in its own type and trace.

    The engine is imported in the methods, so that a driver needs no torch in memory to name this class.
    """

    def __init__(self, role: Role, rank: int) -> None:
        self._role, self._rank = role, rank
        self._store: Any = None
        self._buckets: dict[int, asyncio.Future[Any]] = {}

    async def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    async def open_store(self) -> tuple[str, int]:
        """Where the other ranks find this one. torch by itself would listen on every address."""
        import socket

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

            from arctic_core.engine.fsdp import FsdpShards

            assert store is not None
            keep_gloo_on(store[0])
            timeout_s = max(config.startup_timeout_s, config.request_timeout_s)
            return FsdpShards(self._store or TCPStore(*store), self._rank, len(workers), device, timeout_s)

        try:
            from arctic_core.engine.jobs import start_job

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
                arguments = {**arguments, "pieces": _pull(arguments["pieces"])}
            elif method == "plan_sync":
                self._buckets.clear()
            return await asyncio.wrap_future(self._job.call(method, **arguments))
        except Exception as error:
            return portable(error)

    async def bucket(self, index: int) -> Any:
        """In Ray's object store, where replicas that keep pace share it. The list prevents a copy."""
        import ray

        async def put() -> Any:
            pieces = await self.work("bucket", {"index": index})
            return pieces if isinstance(pieces, Exception) else [await asyncio.to_thread(ray.put, pieces)]

        if index not in self._buckets:
            self._buckets[index] = asyncio.ensure_future(put())
            self._buckets.pop(index - BUCKETS_IN_FLIGHT, None)
        return await self._buckets[index]


def keep_gloo_on(host: str) -> None:
    """gloo listens on the address of the machine's name, even in a Ray that is kept on loopback."""
    import ipaddress
    import os
    import socket

    if ipaddress.ip_address(host).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))


def _pull(sources: list[tuple[Any, int]]) -> Iterator[WeightPiece]:
    """Each trainer's buckets, straight from that worker. This runs on the sampler's compute thread."""
    import ray

    from arctic_core.engine.buckets import unpack

    by_worker = [[(worker, index) for index in range(count)] for worker, count in sources]
    order = [each for each in chain.from_iterable(zip_longest(*by_worker)) if each]
    asked: deque[Any] = deque()
    while order or asked:
        while order and len(asked) < BUCKETS_IN_FLIGHT:
            worker, index = order.pop(0)
            asked.append(worker.bucket.remote(index))
        (stored,) = outcome(ray.get(asked.popleft()))
        yield from unpack(ray.get(stored))
