"""The Ray actor that hosts one worker. Rank 0 also takes its job's calls, and divides them."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Awaitable
from typing import Any

from arctic_core.api.call import Call
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Role
from arctic_core.errors import portable
from arctic_core.plugins import Sampler
from arctic_core.transports.ray.bucket_transfer import own_node
from arctic_core.transports.ray.cluster import usable_cores
from arctic_core.transports.ray.groups import Group, ReplicaGroup
from arctic_core.transports.ray.stored_images import with_images
from arctic_core.transports.weight_transfer import WeightTransfer


class RayWorker:
    """Our errors are returned rather than raised, because Ray would wrap them in its own type and trace.

    The engine is imported in the methods, so that a driver needs no torch in memory to name this class.
    """

    def __init__(self, job: str, rank: int) -> None:
        self._name, self._rank = job, rank
        self._store: Any = None

    async def node(self) -> str:
        return own_node()

    async def open_store(self) -> tuple[str, int]:
        """Where the other ranks find this one."""
        import ray

        from arctic_core.engine.distributed import link

        self._store, address = link.open_store(ray.util.get_node_ip_address())
        return address

    async def start(
        self,
        role: Role,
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
            starting = start_job(role, config, 0, sampler.create, shards if store else None)
            self._job = await asyncio.wrap_future(starting)
        except Exception as error:
            return portable(error)
        self._group = (ReplicaGroup if role is Role.SAMPLING else Group)(self, self._name, workers)
        return None

    @property
    def engine(self) -> Any:
        return self._job.engine

    async def call(self, call: Call[Any, Any]) -> Any:
        """A call on the whole job."""
        return await _returning_errors(self._group.call(call))

    async def sync_to(self, sampler: Any, transfer: WeightTransfer[Any], in_flight: bool) -> Any:
        return await _returning_errors(self._group.sync_to(sampler, transfer, in_flight))

    async def stalled_s(self) -> float:
        from arctic_core.engine.runner import stalled_s

        return stalled_s()

    async def work(self, call: Call[Any, Any]) -> Any:
        """This worker's part of one."""
        return await _returning_errors(asyncio.wrap_future(self._job.call(await with_images(call))))


async def _returning_errors(reply: Awaitable[Any]) -> Any:
    try:
        return await reply
    except Exception as error:
        return portable(error)


def _keep_gloo_on(host: str) -> None:
    """gloo listens on the address of the machine's name, even in a Ray that is kept on loopback."""
    if ipaddress.ip_address(host).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
