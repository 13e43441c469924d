"""Runs a role's engine on a compute thread, so that callers are never blocked."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from arctic_core.config import ArcticRLClientConfig
from arctic_core.engine.devices import pick_device
from arctic_core.engine.resident import Resident
from arctic_core.engine.sampler import Sampler
from arctic_core.engine.scorer import Scorer
from arctic_core.engine.trainer import Trainer
from arctic_core.jobs import Role


def compute_thread(config: ArcticRLClientConfig) -> ThreadPoolExecutor:
    """One thread for all the jobs of a process: a second would bring a second OpenMP pool to fight it."""

    def set_threads() -> None:
        if config.cpu_threads:
            torch.get_num_threads()  # PyTorch's lazy per-thread start would otherwise undo the next line
            torch.set_num_threads(config.cpu_threads)

    return ThreadPoolExecutor(1, "arctic-compute", initializer=set_threads)


class Job:
    def __init__(self, engine: Resident, thread: ThreadPoolExecutor) -> None:
        self.engine = engine
        self._thread = thread

    def call(self, method: str, **arguments: Any) -> Future[Any]:
        return self._thread.submit(getattr(self.engine, method), **arguments)


class SamplingJob(Job):
    """Gives up the thread after each token. Any call but `generate` waits until running sequences end."""

    engine: Sampler

    def __init__(self, engine: Sampler, thread: ThreadPoolExecutor) -> None:
        super().__init__(engine, thread)
        self._backlog: deque[tuple[str, dict[str, Any], Future[Any]]] = deque()
        self._ticking = False

    def call(self, method: str, **arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._backlog.append((method, arguments, future))
        self._thread.submit(self._serve)
        return future

    def _serve(self) -> None:
        while self._backlog and (self._backlog[0][0] == "generate" or not self.engine.busy):
            method, arguments, future = self._backlog.popleft()
            try:
                if method == "generate":
                    self.engine.submit(future=future, **arguments)
                elif future.set_running_or_notify_cancel():
                    future.set_result(getattr(self.engine, method)(**arguments))
            except Exception as error:
                if not future.cancelled():
                    future.set_exception(error)
        if self.engine.busy and not self._ticking:
            self._ticking = True
            self._thread.submit(self._tick)

    def _tick(self) -> None:
        self.engine.tick()
        self._ticking = False
        self._serve()


def start_job(role: Role, config: ArcticRLClientConfig, thread: ThreadPoolExecutor, slot: int) -> Future[Job]:
    def build() -> Job:
        device = pick_device(config, slot)
        if role is Role.SAMPLING:
            return SamplingJob(Sampler(config, device), thread)
        engine: Callable[..., Scorer] = Trainer if role is Role.TRAINING else Scorer
        return Job(engine(config, device), thread)

    return thread.submit(build)
