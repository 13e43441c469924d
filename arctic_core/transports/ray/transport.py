"""One Ray actor per worker, in a placement group. They end with the process that created them."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from queue import SimpleQueue
from typing import Any

from arctic_core.api.call import Call, QueuedCall, Reply
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, Role, ServerState
from arctic_core.errors import BackendError, WorkerDiedError
from arctic_core.futures import OpFuture
from arctic_core.transports.onprem import OnPremTransport
from arctic_core.transports.ray.bucket_transfer import BucketTransfer
from arctic_core.transports.ray.cluster import existing_ray_address, ray_connection, usable_cores
from arctic_core.transports.ray.device_transfer import DeviceTransfer, IsOnGpu
from arctic_core.transports.ray.groups import all_replies, outcome, reply_of
from arctic_core.transports.ray.placement import Placement, check_replicas_fit, place
from arctic_core.transports.ray.stored_images import StoredImages
from arctic_core.transports.ray.turn_keeper import TurnKeeper
from arctic_core.transports.ray.worker import RayWorker
from arctic_core.transports.turns import TakesTurns, Turn, turn_of

NAMESPACE = "arctic-rl"
# Calls wait in the sampler's own queue, where they can be batched, rather than in Ray's.
MAX_CONCURRENT_CALLS = 100_000
# Ray's count of free GPUs lags behind a client that has just ended.
FREE_GPUS_WAIT_S = 3
CONNECT_TIMEOUT_S = 20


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


def _own_gpus(_: RayWorker) -> list[str]:
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",")


def _show_gpu(_: RayWorker, gpu: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu


class RayTransport(OnPremTransport):
    required_modules = (*OnPremTransport.required_modules, "ray")

    def __init__(self, config: ArcticRLClientConfig) -> None:
        super().__init__(config)
        self._workers: dict[str, list[Any]] = {}
        self._starts: dict[str, asyncio.Task[None]] = {}
        self._deaths: dict[str, WorkerDiedError] = {}
        self._reservation: Any = None
        self._connection = ExitStack()
        self._connected = False
        self._is_on_gpu = False
        self._in_turn: list[str] = []
        self._turn_keeper: Any = None
        self._images = StoredImages()

    async def _connect(self, address: str | None) -> None:
        await _on_ray_thread(self._connection.enter_context, ray_connection(address))
        self._connected = True

    async def _prepare(self) -> dict[str, str]:
        await self._connect(None)
        import ray

        self._placement = await self._place()
        self._reservation = ray.util.placement_group(self._placement.bundles, self._placement.strategy)
        return {"ray": ray.get_runtime_context().gcs_address}

    async def create_jobs(self) -> ServerState:
        state = await super().create_jobs()
        if self._placement.uses_gpus and Role.TRAINING in self._workers:
            self._is_on_gpu = await self._call(Role.TRAINING, IsOnGpu())
        if bool(self._placement.beside_sampler) and await self._call(Role.SAMPLING, TakesTurns()):
            self._start_turn_keeper()
        for_attached = {"device": "cuda" if self._is_on_gpu else "cpu", "in_turn": " ".join(self._in_turn)}
        return state.replace(address=state.address | for_attached)

    def _start_turn_keeper(self) -> None:
        import ray

        self._in_turn = [Role.SAMPLING, *self._placement.beside_sampler]
        keeper = ray.remote(TurnKeeper).options(
            name=self._keeper_name, namespace=NAMESPACE, num_cpus=0, max_concurrency=MAX_CONCURRENT_CALLS
        )
        self._turn_keeper = keeper.remote({job: self._leader(job) for job in self._workers}, self._in_turn)

    @property
    def _keeper_name(self) -> str:
        return f"{self.jobs.sampling}-turns"

    async def preflight(self) -> str:
        if (address := existing_ray_address()) is None:
            found = await super().preflight()
            import torch

            resources = {"CPU": usable_cores(), "GPU": torch.cuda.device_count()}
            place(self.config, list(self.hosted), resources, resources)
            return f"{found}, in a private Ray"
        try:
            await asyncio.wait_for(self._connect(address), CONNECT_TIMEOUT_S)
            placement = await self._place()
        except (TimeoutError, OSError) as error:
            raise BackendError(
                f"Cannot reach Ray at {address}. Start it, or unset RAY_ADDRESS. {error}"
            ) from error
        finally:
            await self.close()
        return f"Ray at {address} has room, on {placement.num_gpus or 'no'} GPUs"

    async def _place(self) -> Placement:
        import ray

        total, deadline = ray.cluster_resources(), time.monotonic() + FREE_GPUS_WAIT_S
        best = place(self.config, list(self.hosted), total, total)
        if best.uses_gpus:
            check_replicas_fit(
                self.config, [node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]]
            )
        while best.uses_gpus and time.monotonic() < deadline:
            if ray.available_resources().get("GPU", 0) >= best.num_gpus:
                break
            await asyncio.sleep(0.2)
        return place(self.config, list(self.hosted), total, ray.available_resources())

    def _name(self, job: str, rank: int) -> str:
        return f"{self.jobs.require(job)}-{rank}"

    async def _start(self, job: str) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        workers = self._workers[job] = []
        for rank, (bundle, gpu_share) in enumerate(self._placement.slots[job]):
            options: dict[str, Any] = {
                "name": self._name(job, rank),
                "namespace": NAMESPACE,
                "num_cpus": 0,
                "num_gpus": gpu_share,
                "max_concurrency": MAX_CONCURRENT_CALLS,
                "scheduling_strategy": PlacementGroupSchedulingStrategy(self._reservation, bundle),
            }
            workers.append(ray.remote(RayWorker).options(**options).remote(job, rank))
        self._starts[job] = asyncio.create_task(self._load_model(job, workers))

    async def _load_model(self, job: str, workers: list[Any]) -> None:
        role, config, _ = self.hosted[job]
        placement = self._placement
        is_colocated = bool(placement.beside_sampler) if role is Role.SAMPLING else placement.colocated
        config = config.replace(colocate=is_colocated or None)
        config = config if self._placement.uses_gpus else config.replace(device="cpu")

        async def from_each(references: list[Any]) -> list[Any]:
            return await all_replies([reply_of(job, rank, each) for rank, each in enumerate(references)])

        nodes = await from_each([worker.node.remote() for worker in workers])
        if job in placement.beside_sampler and config.sampler != "arctic":
            # vLLM sizes its cache by the memory that is free while it starts, and then goes to sleep.
            await asyncio.shield(self._starts[Role.SAMPLING])
        for rank, worker in enumerate(workers):
            if borrowed := placement.borrowed.get((job, rank)):
                replica, index = borrowed
                lender = self._workers[Role.SAMPLING][replica]
                gpus = await reply_of(Role.SAMPLING, replica, lender.__ray_call__.remote(_own_gpus))
                await reply_of(job, rank, worker.__ray_call__.remote(_show_gpu, gpus[index]))
        is_sharded = len(workers) > 1 and role is not Role.SAMPLING
        store = await reply_of(job, 0, workers[0].open_store.remote()) if is_sharded else None
        await from_each(
            [
                worker.start.remote(role, config, self._sampler, workers, nodes.count(node), store)
                for worker, node in zip(workers, nodes, strict=True)
            ]
        )

    async def _ready(self, job: str) -> Capabilities:
        await self._starts[job]
        return await super()._ready(job)

    async def _stop(self, job: str) -> None:
        import ray

        if starting := self._starts.pop(job, None):
            starting.cancel()
            await asyncio.gather(starting, return_exceptions=True)
        for worker in self._workers.pop(job, ()):
            await _on_ray_thread(ray.kill, worker)

    async def _call(self, job: str, call: Call[Any, Reply]) -> Reply:
        reference = self._ask(turn_of(job, call), job, "call", self._images.by_reference(call))
        reply: Reply = await self._reply(job, reference, isinstance(call, QueuedCall))
        return reply

    def _ask(self, turn: Turn | None, job: str, method: str, *arguments: Any) -> Any:
        leader = self._leader(job)
        if self._turn_keeper is not None and turn and (job in self._in_turn or method == "sync_to"):
            return self._turn_keeper.in_turn.remote(turn, job, method, *arguments)
        return getattr(leader, method).remote(*arguments)

    async def _reply(self, job: str, reference: Any, cancellable: bool = False) -> Any:
        try:
            return outcome(await reply_of(job, 0, reference, cancellable=cancellable))
        except WorkerDiedError as error:
            # Calls that were under way fail because of this stop, and must still name the first death.
            dead_job = error.args[1]
            first = self._deaths.setdefault(dead_job, error)
            await self._stop(dead_job)
            raise first from None

    def _leader(self, job: str) -> Any:
        if job in self._deaths:
            raise self._deaths[job]
        return self._workers[job][0]

    async def _transfer_weights(self, *, in_flight: bool = False) -> int:
        self._leader(Role.TRAINING)  # which names its death
        transfer = (DeviceTransfer if self._is_on_gpu else BucketTransfer)(self._workers[Role.TRAINING])
        arguments = (self._leader(Role.SAMPLING), transfer, in_flight)
        return int(
            await self._reply(Role.TRAINING, self._ask(Turn.SYNC, Role.TRAINING, "sync_to", *arguments))
        )

    async def stalled_s(self, job_id: str) -> float:
        """Of any job's workers, because a sync waits for the sampler."""
        asked = [worker.stalled_s.remote() for workers in self._workers.values() for worker in workers]
        return float(min(await asyncio.gather(*asked)))

    async def attach(self, state: ServerState) -> None:
        await self._connect(self._address(state, "ray"))
        import ray

        self.jobs = state.jobs
        for job, own in self.hosted.items():
            if (job_id := state.jobs.get(job)) is not None:
                names = [self._name(job, rank) for rank in range(own.num_workers)]
                try:
                    self._workers[job] = [
                        await asyncio.to_thread(ray.get_actor, name, NAMESPACE) for name in names
                    ]
                except ValueError as error:
                    raise BackendError(
                        f"This Ray cluster has no job {job_id}. Its owner has ended, or is elsewhere."
                    ) from error
        self._is_on_gpu = state.address.get("device") == "cuda"
        if in_turn := state.address.get("in_turn"):
            self._in_turn = in_turn.split()
            self._turn_keeper = await asyncio.to_thread(ray.get_actor, self._keeper_name, NAMESPACE)

    async def close(self) -> None:
        await super().close()
        self._workers.clear()
        self._images.clear()
        if self._reservation is not None:
            import ray

            if self._turn_keeper is not None:
                await _on_ray_thread(ray.kill, self._turn_keeper)
            await _on_ray_thread(ray.util.remove_placement_group, self._reservation)
            self._reservation = None
        disconnecting = _on_ray_thread(self._connection.close)
        if self._connected:  # otherwise `ray.init` may still be stuck on an address that does not answer
            await disconnecting
