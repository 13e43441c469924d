"""One Ray actor per job. Actors belong to the process that created them, so they end with it."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from queue import SimpleQueue
from typing import Any

from arctic_core.config import ArcticRLClientConfig
from arctic_core.errors import ArcticError, BackendError, ConfigError
from arctic_core.futures import OpFuture
from arctic_core.jobs import Capabilities, Role, ServerState
from arctic_core.transports.onprem import OnPremTransport
from arctic_core.transports.ray_cluster import ray_connection
from arctic_core.transports.ray_worker import RayWorker

NAMESPACE = "arctic-rl"
# Calls wait in the sampler's own queue, where they can be batched, rather than in Ray's.
MAX_CONCURRENT_CALLS = 100_000


@cache
def _ray_thread_inbox(process_id: int) -> SimpleQueue[Callable[[], None]]:
    inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def work() -> None:
        while True:
            inbox.get()()

    threading.Thread(target=work, name="arctic-ray", daemon=True).start()
    return inbox


def _on_ray_thread(function: Callable[..., Any], *arguments: Any) -> OpFuture[Any]:
    """Ray kills its processes when the thread that started them ends, as a pool's do before `atexit`."""
    future: OpFuture[Any] = OpFuture()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    _ray_thread_inbox(os.getpid()).put(run)
    return future


class RayTransport(OnPremTransport):
    required_modules = (*OnPremTransport.required_modules, "ray")

    def __init__(self, config: ArcticRLClientConfig) -> None:
        super().__init__(config)
        self._actors: dict[Role, Any] = {}
        self._starts: dict[Role, Any] = {}
        self._connection = ExitStack()
        self._connected = False

    async def _connect(self, address: str | None) -> None:
        await _on_ray_thread(self._connection.enter_context, ray_connection(address))
        self._connected = True

    async def _prepare(self) -> dict[str, str]:
        await self._connect(None)
        import ray

        self._gpus_per_job = self._gpu_share(int(ray.cluster_resources().get("GPU", 0)))
        return {"ray": ray.get_runtime_context().gcs_address}

    def _gpu_share(self, num_gpus: int) -> float:
        if self.config.device == "cuda" and not num_gpus:
            raise ConfigError('device="cuda", but the Ray cluster has no GPU. Use device="auto" or "cpu".')
        if self.config.device == "cpu" or not num_gpus:
            return 0
        jobs_per_gpu = -(-len(self._hosted_roles) // num_gpus)
        return 100 // jobs_per_gpu / 100

    async def _start(self, role: Role) -> None:
        import ray

        config = self.config if self._gpus_per_job else self.config.replace(device="cpu")
        options: dict[str, Any] = {
            "name": self.jobs.require(role),
            "namespace": NAMESPACE,
            "num_cpus": 0,  # the jobs take turns on the cores, and a reservation could starve the framework
            "num_gpus": self._gpus_per_job,
            "max_concurrency": MAX_CONCURRENT_CALLS,
        }
        actor: Any = ray.remote(RayWorker).options(**options).remote()
        self._actors[role] = actor
        self._starts[role] = actor.start.remote(role, config)

    async def _ready(self, role: Role) -> Capabilities:
        await self._reply(role, self._starts.pop(role))
        return await super()._ready(role)

    async def _stop(self, role: Role) -> None:
        import ray

        if role in self._actors:
            await _on_ray_thread(ray.kill, self._actors.pop(role))

    async def _reply(self, role: Role, reference: Any) -> Any:
        from ray.exceptions import RayActorError

        try:
            result = await reference
        except RayActorError as error:
            raise BackendError(
                f"The {role} job {self.jobs.get(role)} is gone: its worker died or its owner ended. Create a "
                f"new client and load a checkpoint. Ray said: {error}"
            ) from error
        if isinstance(result, ArcticError):
            raise result
        return result

    async def _call(self, role: Role, method: str, **arguments: Any) -> Any:
        return await self._reply(role, self._actors[role].call.remote(method, arguments))

    async def _transfer_weights(self) -> int:
        (snapshot,) = await self._reply(Role.TRAINING, self._actors[Role.TRAINING].publish_weights.remote())
        return int(
            await self._reply(Role.SAMPLING, self._actors[Role.SAMPLING].load_weights.remote(snapshot))
        )

    async def attach(self, state: ServerState) -> None:
        await self._connect(self._address(state, "ray"))
        import ray

        self.jobs = state.jobs
        for role in self._hosted_roles:
            if (job_id := state.jobs.get(role)) is not None:
                try:
                    self._actors[role] = await asyncio.to_thread(ray.get_actor, job_id, NAMESPACE)
                except ValueError as error:
                    raise BackendError(
                        f"This Ray cluster has no job {job_id}. Its owner has ended, or is elsewhere."
                    ) from error

    async def close(self) -> None:
        await super().close()
        self._actors.clear()
        self._starts.clear()
        disconnecting = _on_ray_thread(self._connection.close)
        if self._connected:  # otherwise `ray.init` may still be stuck on an address that does not answer
            await disconnecting
