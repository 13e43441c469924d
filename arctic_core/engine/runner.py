"""Runs a job's engine on a compute thread, so that callers are never blocked."""

import math
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch

from arctic_core.api.call import BetweenTicks, Call, QueuedCall, Reply
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Role
from arctic_core.api.sampler_engine import SamplerEngine
from arctic_core.engine.devices import explained, explaining_lack_of_memory, pick_device
from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.sampler import Sampler
from arctic_core.engine.scorer import Scorer
from arctic_core.engine.trainer import Trainer
from arctic_core.errors import BackendError, WorkerDiedError

# An idle sampler starts once a window passes with no new call, so that calls made together are prefilled
# together. The window is small beside one decode step.
GATHER_WINDOW_S, MAX_GATHER_WINDOWS = 0.002, 50

_progress_at = -math.inf
_sampling_jobs: WeakSet["SamplingJob"] = WeakSet()


def _note_progress() -> None:
    global _progress_at
    _progress_at = time.monotonic()


def stalled_s() -> float:
    """Since the compute thread last ended a call, a micro-batch or a tick, for whichever job."""
    return time.monotonic() - _progress_at


@cache
def _thread_of(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "arctic-compute")


def compute_thread() -> ThreadPoolExecutor:
    """One thread for all the jobs of a process.

    A second would bring a second OpenMP pool to fight the first, and would compute while the first loads a
    model, for which transformers changes PyTorch's default type.
    """
    return _thread_of(os.getpid())


def _set_own_threads(count: int | None) -> None:
    """For this thread alone. PyTorch also makes it the default of later threads, which another one undoes."""
    torch.get_num_threads()  # a thread takes that default at its first use, which would undo the setting
    with ThreadPoolExecutor(1) as other:
        default = other.submit(torch.get_num_threads).result()
        if (wanted := count or default) != torch.get_num_threads():
            torch.set_num_threads(wanted)
            other.submit(torch.set_num_threads, default).result()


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

    def call(self, call: Call[Any, Reply]) -> Future[Reply]:
        """The future stays pending while the op runs, so that cancelling it can stop a batch partway."""
        future: Future[Reply] = Future()
        compute_thread().submit(self._answer, future, call)
        return future

    def _answer(self, future: Future[Reply], call: Call[Any, Reply]) -> None:
        if self._is_closed:
            future.cancel()
        if future.cancelled():
            return
        if isinstance(self.engine, Scorer):
            self.engine.is_abandoned = partial(self._between_micro_batches, future)
        with suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                with self._ready_for(call):
                    reply = call.run(self.engine)
                future.set_result(reply)
            except BaseException as error:
                _drop_locals(error)
                future.set_exception(error)
        if isinstance(self.engine, Scorer):
            del self.engine.is_abandoned
        _note_progress()

    def _between_micro_batches(self, future: Future[Any]) -> bool:
        _note_progress()
        return self._is_closed or future.cancelled()

    def close(self) -> None:
        """Stops its work, and frees its memory before the compute thread takes on anything later."""
        self._is_closed = True
        with suppress(RuntimeError):  # the interpreter is ending
            compute_thread().submit(self._free)

    def _free(self) -> None:
        engine, self.engine = self.engine, None
        if isinstance(engine, Scorer):
            engine.close()

    @contextmanager
    def _ready_for(self, call: Call[Any, Any]) -> Iterator[None]:
        with explaining_lack_of_memory(), self._shards.collective_op() if call.collective else nullcontext():
            if isinstance(self.engine, Trainer):
                for job in _sampling_jobs:
                    job.make_room()
            if call.needs_weights:
                self.engine.wake()
            yield


class SamplingJob(Job):
    """Gives up the thread after each token. A plain call waits until the running sequences end."""

    def __init__(self, engine: SamplerEngine) -> None:
        super().__init__(engine)
        self._backlog: deque[tuple[Call[Any, Any], Future[Any]]] = deque()
        self._ticking = False
        self._started: set[Future[Any]] = set()
        self._failure: Exception | None = None
        _sampling_jobs.add(self)

    def make_room(self) -> None:
        """For a trainer in this process. Packed weights are made anew after its sync in any case."""
        if isinstance(self.engine, Sampler) and not (self.engine.busy or self.engine.config.lora):
            self.engine.model.packed_linears.free()

    def call(self, call: Call[Any, Reply]) -> Future[Reply]:
        future: Future[Reply] = Future()
        self._backlog.append((call, future))
        compute_thread().submit(self._serve)
        return future

    def _serve(self) -> None:
        if self._is_closed:
            while self._backlog:
                self._backlog.popleft()[1].cancel()
            return
        if self._failure is not None:
            self._started.update(self._backlog.popleft()[1] for _ in range(len(self._backlog)))
            self._fail_started(self._failure)
            return
        if self._backlog and isinstance(self._backlog[0][0], QueuedCall) and not self.engine.busy:
            self._gather()
        while self._backlog and (
            isinstance(self._backlog[0][0], QueuedCall | BetweenTicks) or not self.engine.busy
        ):
            call, future = self._backlog.popleft()
            if isinstance(call, QueuedCall):
                self._start(call, future)
                continue
            self._answer(future, call)
            if self._started and self.engine.is_half_synced:
                self._fail_started(BackendError("A sync broke off and left mixed weights. Sync again."))
        if self.engine.busy and not self._ticking:
            self._ticking = True
            compute_thread().submit(self._tick)

    def _gather(self) -> None:
        for _ in range(MAX_GATHER_WINDOWS):
            num_waiting = len(self._backlog)
            time.sleep(GATHER_WINDOW_S)
            if len(self._backlog) == num_waiting:
                return

    def _start(self, call: QueuedCall[Any, Reply], future: Future[Reply]) -> None:
        """The sampler gets a future of its own, so that it sees a call that we have failed as cancelled."""

        def pass_on(own: Future[Reply]) -> None:
            with suppress(InvalidStateError, CancelledError):
                future.set_exception(error) if (error := own.exception()) else future.set_result(own.result())

        own: Future[Reply] = Future()
        own.add_done_callback(pass_on)
        self._started.add(future)
        future.add_done_callback(self._started.discard)
        future.add_done_callback(lambda _: own.cancel())
        try:
            with self._ready_for(call):
                call.start(self.engine, own)
        except Exception as error:
            with suppress(InvalidStateError):
                future.set_exception(error)

    def _tick(self) -> None:
        try:
            if not self._is_closed:
                self.engine.tick()
        except Exception as error:  # nothing tells what state that has left it in
            cause = f"{type(error).__name__}: {explained(error)}"
            self._failure = WorkerDiedError(
                f"The sampler failed with {cause}. Save a checkpoint, and load it in a new client.",
                Role.SAMPLING,
            )
        _note_progress()
        self._ticking = False
        self._serve()

    def _fail_started(self, error: Exception) -> None:
        for future in self._started.copy():
            self._started.discard(future)
            with suppress(InvalidStateError):
                future.set_exception(error)


def start_job(
    role: Role,
    config: ArcticRLClientConfig,
    slot: int,
    create_sampler: Callable[[ArcticRLClientConfig, torch.device], SamplerEngine],
    join_workers: Callable[[torch.device], Shards] | None = None,
) -> Future[Job]:
    @explaining_lack_of_memory()
    def build() -> Job:
        _set_own_threads(config.cpu_threads)
        device = pick_device(config, slot)
        if role is Role.SAMPLING:
            return SamplingJob(create_sampler(config, device))
        shards = join_workers(device) if join_workers else None
        if role is Role.TRAINING:
            return Job(Trainer(config, device, shards), shards)
        return Job(Scorer(config.replace(lora=None), device, shards), shards)

    return compute_thread().submit(build)
