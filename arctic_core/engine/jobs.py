"""Runs a role's engine on a compute thread, so that callers are never blocked."""

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

from arctic_core.config import ArcticRLClientConfig
from arctic_core.engine.devices import pick_device
from arctic_core.engine.resident import Resident
from arctic_core.engine.sampler import Sampler
from arctic_core.engine.scorer import Scorer
from arctic_core.engine.trainer import Trainer
from arctic_core.jobs import Role


@cache
def _thread_of(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "arctic-compute")


def compute_thread() -> ThreadPoolExecutor:
    """One thread for all the jobs of a process.

    A second would bring a second OpenMP pool to fight the first, and would compute while the first loads a
    model, for which transformers changes PyTorch's default type.
    """
    return _thread_of(os.getpid())


class Job:
    def __init__(self, engine: Resident) -> None:
        self.engine = engine

    def call(self, method: str, **arguments: Any) -> Future[Any]:
        return compute_thread().submit(getattr(self.engine, method), **arguments)


class SamplingJob(Job):
    """Gives up the thread after each token. Any call but `generate` waits until running sequences end."""

    engine: Sampler

    def __init__(self, engine: Sampler) -> None:
        super().__init__(engine)
        self._backlog: deque[tuple[str, dict[str, Any], Future[Any]]] = deque()
        self._ticking = False

    def call(self, method: str, **arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._backlog.append((method, arguments, future))
        compute_thread().submit(self._serve)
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
            compute_thread().submit(self._tick)

    def _tick(self) -> None:
        self.engine.tick()
        self._ticking = False
        self._serve()


def start_job(role: Role, config: ArcticRLClientConfig, slot: int) -> Future[Job]:
    def build() -> Job:
        if config.cpu_threads:
            torch.get_num_threads()  # PyTorch's lazy per-thread start would otherwise undo the next line
            torch.set_num_threads(config.cpu_threads)
        device = pick_device(config, slot)
        if role is Role.SAMPLING:
            return SamplingJob(Sampler(config, device))
        if role is Role.TRAINING:
            return Job(Trainer(config, device))
        return Job(Scorer(config.replace(lora=None), device))

    return compute_thread().submit(build)
