"""The Ray actor that hosts one job."""

import asyncio
from typing import Any

from arctic_core.config import ArcticRLClientConfig
from arctic_core.errors import ArcticError, portable
from arctic_core.jobs import Role
from arctic_core.transports.ray_cluster import usable_cores


class RayWorker:
    """Our errors are returned rather than raised, because Ray would wrap them in its own type and trace.

    The engine is imported in the methods, so that a driver needs no torch in memory to name this class.
    """

    async def start(self, role: Role, config: ArcticRLClientConfig) -> ArcticError | None:
        from arctic_core.engine.jobs import start_job

        config = config.replace(cpu_threads=config.cpu_threads or usable_cores())
        try:
            self._job = await asyncio.wrap_future(start_job(role, config, slot=0))
        except ArcticError as error:
            return error
        return None

    async def call(self, method: str, arguments: dict[str, Any]) -> Any:
        try:
            return await asyncio.wrap_future(self._job.call(method, **arguments))
        except Exception as error:
            return portable(error)

    async def publish_weights(self) -> list[Any]:
        """A snapshot in Ray's object store. The list keeps the driver from fetching it."""
        import ray

        from arctic_core.engine.jobs import compute_thread
        from arctic_core.engine.trainer import Trainer

        def snapshot() -> Any:
            assert isinstance(self._job.engine, Trainer)
            tensors, version = self._job.engine.weights()
            return ray.put(({name: tensor.cpu().numpy() for name, tensor in tensors.items()}, version))

        return [await asyncio.wrap_future(compute_thread().submit(snapshot))]

    async def load_weights(self, snapshot: tuple[dict[str, Any], int]) -> Any:
        from torch.utils.dlpack import from_dlpack

        arrays, version = snapshot
        tensors = {name: from_dlpack(array) for name, array in arrays.items()}
        return await self.call("load_weights", {"tensors": tensors, "version": version})
