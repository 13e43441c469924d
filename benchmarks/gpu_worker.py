"""A process that runs one task at a time, each within a deadline.

The contenders of `harness.race` all stay in memory, which one GPU cannot afford. And only ending a process
frees a GPU from a task that hangs or has hit a CUDA error.
"""

import multiprocessing
import pkgutil
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any


class TaskError(Exception):
    pass


def _serve(connection: Connection, tidy_name: str) -> None:
    tidy = pkgutil.resolve_name(tidy_name)
    while True:
        function, arguments = connection.recv()
        try:
            answer = pkgutil.resolve_name(function)(*arguments), tidy()
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).partition("\n")[0]
            answer = TaskError(f"of {type(error).__name__}: {first_line:.400}"), False
        connection.send(answer)


class Worker:
    """Functions are named as `module:name`."""

    def __init__(self, tidy: str) -> None:
        """`tidy` is imported at once, is called after each task, and says whether the process may go on."""
        self._tidy, self._is_closed = tidy, False
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs, self._tidy])
        self._process.start()
        theirs.close()

    def run(self, function: str, *arguments: Any, deadline: float) -> Any:
        """`deadline` is by `time.monotonic`."""
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TaskError("no time was left for it")
        result, may_go_on = TaskError("its process died"), False
        with suppress(EOFError, OSError):
            self._connection.send((function, arguments))
            if self._connection.poll(seconds):
                result, may_go_on = self._connection.recv()
            else:
                result = TaskError(f"it was stopped after {seconds:.0f} s")
        if not may_go_on and not self._is_closed:
            self._stop()
            self._start()
        if isinstance(result, TaskError):
            raise result
        return result

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def close(self) -> None:
        self._is_closed = True
        self._stop()
