"""The calling convention: all I/O runs on one background loop, and callers get an `OpFuture`."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class OpFuture(Future[T], Generic[T]):
    """An op's outcome. Call `.result()` or await it, from any thread or event loop.

    Only a generation can be cancelled. A training op would leave the later ones a gap in their order.
    """

    def __init__(self, *, cancellable: bool = False) -> None:
        super().__init__()
        if not cancellable:
            self.set_running_or_notify_cancel()

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()


_loops: dict[int, asyncio.AbstractEventLoop] = {}
_loops_lock = threading.Lock()
_tasks: set[asyncio.Task[None]] = set()


def background_loop() -> asyncio.AbstractEventLoop:
    # Keyed by process id because a forked child inherits the loop but not its thread.
    with _loops_lock:
        if (loop := _loops.get(os.getpid())) is None:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="arctic-io", daemon=True).start()
        return loop


def spawn(work: Coroutine[Any, Any, T], *, cancellable: bool = False) -> OpFuture[T]:
    """Run `work` on the background loop."""
    future: OpFuture[T] = OpFuture(cancellable=cancellable)

    async def settle() -> None:
        with suppress(InvalidStateError):  # the caller has cancelled it
            try:
                future.set_result(await work)
            except BaseException as error:  # even a cancellation must reach whoever waits
                future.set_exception(error)

    def stop(task: asyncio.Task[None]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # which `concurrent.futures.wait` listens for
            task.get_loop().call_soon_threadsafe(task.cancel)

    def start() -> None:
        task = asyncio.create_task(settle())
        _tasks.add(task)  # the loop holds its tasks weakly
        task.add_done_callback(_tasks.discard)
        if cancellable:
            future.add_done_callback(lambda _: stop(task))

    background_loop().call_soon_threadsafe(start)
    return future


async def settled(*futures: Future[Any] | None) -> None:
    """Wait until each future has ended, however it ends."""
    pending = [asyncio.wrap_future(future) for future in futures if future and not future.done()]
    await asyncio.gather(*pending, return_exceptions=True)
