"""Runs a role's engine on a compute thread, so that callers are never blocked."""

import os
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any

import torch

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Role
from arctic_core.api.sampler_engine import SamplerEngine
from arctic_core.engine.devices import explaining_lack_of_memory, pick_device
from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.scorer import Scorer
from arctic_core.engine.trainer import Trainer
from arctic_core.plugins import Sampler

# Methods that need no weights, and methods in which the role's other workers take no part.
ASLEEP_TOO = {"capabilities", "delete_checkpoint", "empty_cache", "random_state", "sleep", "tokenize"}
ALONE = {"bucket", "delete_checkpoint"}


@cache
def _thread_of(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "arctic-compute")


def compute_thread() -> ThreadPoolExecutor:
    """One thread for all the jobs of a process.

    A second would bring a second OpenMP pool to fight the first, and would compute while the first loads a
    model, for which transformers changes PyTorch's default type.
    """
    return _thread_of(os.getpid())


def _drop_locals(error: BaseException | None) -> None:
    """A traceback would keep its frames' tensors for as long as anyone keeps the error."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


class Job:
    def __init__(self, engine: Any, shards: Shards | None = None) -> None:
        self.engine = engine
        self._shards = shards or Shards()
        self._is_closed = False

    def call(self, method: str, **arguments: Any) -> Future[Any]:
        """The future stays pending while the op runs, so that cancelling it can stop a batch partway."""
        future: Future[Any] = Future()
        compute_thread().submit(self._answer, future, method, arguments)
        return future

    def _answer(self, future: Future[Any], method: str, arguments: dict[str, Any]) -> None:
        if self._is_closed:
            future.cancel()
        if future.cancelled():
            return
        if isinstance(self.engine, Scorer):
            self.engine.is_abandoned = lambda: self._is_closed or future.cancelled()
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                future.set_result(self._run(method, arguments))
            except BaseException as error:
                _drop_locals(error)
                future.set_exception(error)
        if isinstance(self.engine, Scorer):
            del self.engine.is_abandoned

    def close(self) -> None:
        """Stops its work, and frees its memory before the compute thread takes on anything later."""
        self._is_closed = True
        with suppress(RuntimeError):  # the interpreter is ending
            compute_thread().submit(self._free)

    def _free(self) -> None:
        engine, self.engine = self.engine, None
        if isinstance(engine, Scorer):
            engine.close()

    def _run(self, method: str, arguments: dict[str, Any]) -> Any:
        with explaining_lack_of_memory(), nullcontext() if method in ALONE else self._shards.collective_op():
            if method not in ASLEEP_TOO:
                self.engine.wake()
            return getattr(self.engine, method)(**arguments)


class SamplingJob(Job):
    """Gives up the thread after each token. Any call but `generate` waits until running sequences end."""

    def __init__(self, engine: SamplerEngine) -> None:
        super().__init__(engine)
        self._backlog: deque[tuple[str, dict[str, Any], Future[Any]]] = deque()
        self._ticking = False

    def call(self, method: str, **arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._backlog.append((method, arguments, future))
        compute_thread().submit(self._serve)
        return future

    def _serve(self) -> None:
        if self._is_closed:
            while self._backlog:
                self._backlog.popleft()[2].cancel()
            return
        while self._backlog and (self._backlog[0][0] == "generate" or not self.engine.busy):
            method, arguments, future = self._backlog.popleft()
            if method != "generate":
                self._answer(future, method, arguments)
                continue
            try:
                self._run("submit", arguments | {"future": future})
            except Exception as error:
                if not future.cancelled():
                    future.set_exception(error)
        if self.engine.busy and not self._ticking:
            self._ticking = True
            compute_thread().submit(self._tick)

    def _tick(self) -> None:
        if not self._is_closed:
            self.engine.tick()
        self._ticking = False
        self._serve()


def start_job(
    role: Role,
    config: ArcticRLClientConfig,
    slot: int,
    sampler: Sampler,
    join_workers: Callable[[torch.device], Shards] | None = None,
) -> Future[Job]:
    @explaining_lack_of_memory()
    def build() -> Job:
        if config.cpu_threads:
            torch.get_num_threads()  # PyTorch's lazy per-thread start would otherwise undo the next line
            torch.set_num_threads(config.cpu_threads)
        device = pick_device(config, slot)
        if role is Role.SAMPLING:
            return SamplingJob(sampler.create(config, device))
        shards = join_workers(device) if join_workers else None
        if role is Role.TRAINING:
            return Job(Trainer(config, device, shards), shards)
        return Job(Scorer(config.replace(lora=None), device, shards), shards)

    return compute_thread().submit(build)
