"""The engine in the caller's own process. Other processes on the machine attach through a private socket."""

import asyncio
import importlib
import os
import tempfile
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from arctic_core.api.call import Call, Reply
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Role, ServerState
from arctic_core.errors import ConfigError
from arctic_core.ops.definitions import Request
from arctic_core.transports.inprocess.local_socket import SocketClient, SocketServer
from arctic_core.transports.onprem import OnPremTransport
from arctic_core.transports.ray.cluster import in_ray_worker, usable_cores
from arctic_core.transports.turns import TakesTurns, Turn, Turns, turn_of
from arctic_core.transports.weight_transfer import DirectTransfer

if TYPE_CHECKING:
    from arctic_core.engine.runner import Job


class InProcessTransport(OnPremTransport):
    def __init__(self, config: ArcticRLClientConfig) -> None:
        for job in config.jobs.values():
            if job.num_gpus > 1:
                raise ConfigError(
                    f"{job.gpus_key}={job.num_gpus}, but comm_protocol='inprocess' has one worker for "
                    "each job. Use 'ray'."
                )
        super().__init__(config)
        self._running: dict[str, Job] = {}
        self._server: SocketServer | None = None
        self._owner: SocketClient | None = None
        self._beside_sampler: list[str] = []
        self._turns: Turns | None = None

    async def _prepare(self) -> dict[str, str]:
        self._engine = await asyncio.to_thread(importlib.import_module, "arctic_core.engine.runner")
        self._beside_sampler = await asyncio.to_thread(self._find_jobs_beside_sampler)
        # A socket's path is limited to about 100 bytes, which a custom temporary folder can exceed.
        parent = min(tempfile.gettempdir(), "/tmp", key=len)
        self._server = SocketServer(
            os.path.join(parent, f"arctic-{os.urandom(8).hex()}", "jobs"), self._answer
        )
        return {"socket": self._server.path}

    def _find_jobs_beside_sampler(self) -> list[str]:
        from arctic_core.engine.devices import pick_device

        devices = {job: pick_device(self.config, slot) for slot, job in enumerate(self.hosted)}
        own = devices.pop(Role.SAMPLING, None)
        is_shared = own is not None and (own.type == "cuda" or self.config.colocate)
        return [job for job, device in devices.items() if is_shared and device == own]

    async def create_jobs(self) -> ServerState:
        state = await super().create_jobs()
        if bool(self._beside_sampler) and await self._call(Role.SAMPLING, TakesTurns()):
            self._turns = Turns(
                {job: partial(self._run, job) for job in (Role.SAMPLING, *self._beside_sampler)}
            )
        return state

    async def _start(self, job: str) -> None:
        role, config, _ = self.hosted[job]
        if role is Role.SAMPLING:  # it starts first, so it is on the first GPU either way
            config = config.replace(colocate=bool(self._beside_sampler) or None)
        threads = config.cpu_threads or (usable_cores() if in_ray_worker() else None)
        starting = self._engine.start_job(
            role, config.replace(cpu_threads=threads), len(self._running), self._sampler.create
        )
        self._running[job] = await asyncio.wrap_future(starting)

    async def _stop(self, job: str) -> None:
        if running := self._running.pop(job, None):
            running.close()

    def _in_turn(self, turn: Turn | None) -> AbstractAsyncContextManager[None]:
        return self._turns.take(turn) if self._turns and turn else nullcontext()

    async def _call(self, job: str, call: Call[Any, Reply]) -> Reply:
        is_sharing = job == Role.SAMPLING or job in self._beside_sampler
        async with self._in_turn(turn_of(job, call) if is_sharing else None):
            return await self._run(job, call)

    async def _run(self, job: str, call: Call[Any, Reply]) -> Reply:
        return await asyncio.wrap_future(self._running[job].call(call))

    async def _transfer_weights(self, *, in_flight: bool = False) -> int:
        trainer, sampler = partial(self._run, Role.TRAINING), partial(self._run, Role.SAMPLING)
        async with self._in_turn(Turn.SYNC):
            return await DirectTransfer().run(trainer, sampler, in_flight=in_flight)

    async def allow_attach(self) -> None:
        if self._server is not None:
            await self._server.listen()

    async def attach(self, state: ServerState) -> None:
        self._owner = await SocketClient.connect(self._address(state, "socket"))

    async def send(self, request: Request) -> Any:
        return await (
            super().send(request) if self._owner is None else self._owner.send(request.job_id, request)
        )

    async def stalled_s(self, job_id: str) -> float:
        return float(
            self._engine.stalled_s() if self._owner is None else await self._owner.send(job_id, None)
        )

    async def _answer(self, job_id: str, request: Request | None) -> Any:
        """For an attached client, which sends no request when it asks about progress."""
        return await (self.stalled_s(job_id) if request is None else self.send(request))

    async def close(self) -> None:
        for connection in (self._server, self._owner):
            if connection is not None:
                await connection.close()
        await super().close()
