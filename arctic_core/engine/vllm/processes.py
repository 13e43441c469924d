"""The processes in which vLLM runs, one for each GPU of a replica, and both ends of the line to them.

vLLM reads its switches from the environment, changes it, and takes torch's default process group. None of
that may touch the user's process. Every process gets the same calls in the same order, which keeps their
schedulers in step.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import torch

from arctic_core.api.jobs import Role
from arctic_core.errors import ArcticError, WorkerDiedError, portable

STDERR = 2


def environment(device: torch.device, rank: int, size: int, num_threads: int) -> dict[str, str]:
    loopback = socket.if_indextoname(1)
    first = device.index or 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(first + size)]
    # So that every scheduler walks its sets of requests in the same order.
    in_step = {"PYTHONHASHSEED": "0", "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": "1"}
    return {
        "VLLM_LOGGING_LEVEL": "WARNING",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        **(in_step if size > 1 else {}),
        "OMP_NUM_THREADS": str(num_threads),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + size]) if device.type == "cuda" else "-1",
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def _end(processes: list[subprocess.Popen[bytes]], lines: list[Connection], folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a fork of the owner is ending
        return
    for process, line in zip(processes, lines, strict=True):
        with process, line, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with its compilers and other helpers
    shutil.rmtree(folder, ignore_errors=True)


class EngineProcesses:
    def __init__(self, device: torch.device, size: int) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="arctic-vllm-"))
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Connection] = []
        self._death: str | None = None
        self.close = weakref.finalize(self, _end, self._processes, self._lines, self.folder, os.getpid())
        for rank in range(size):
            ours, theirs = Pipe()
            with theirs:
                module = "arctic_core.engine.vllm.engine"
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(self.folder)],
                    env=environment(device, rank, size, max(1, torch.get_num_threads() // size)),
                    stdin=subprocess.PIPE,
                    stdout=STDERR,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the owner, which may still want to save
                )
            self._processes.append(process)
            self._lines.append(ours)

    def call(self, *message: Any) -> list[Any]:
        """Each process's answer. An error in one ends them all, since the others may be waiting for it."""
        if self._death is not None:
            raise WorkerDiedError(self._death, Role.SAMPLING)
        answers: dict[Any, Any] = {}
        try:
            for line in self._lines:
                line.send(message)
            while waiting := [line for line in self._lines if line not in answers]:
                for ready in wait(waiting):
                    assert isinstance(ready, Connection)
                    answers[ready] = answer = ready.recv()
                    if isinstance(answer, ArcticError):
                        self._fail(f"it said: {answer}", answer if message[0] == "start" else None)
        except (EOFError, ConnectionError):
            self._fail("its process ended, which is most often for lack of memory.")
        return [answers[line] for line in self._lines]

    def _fail(self, cause: str, error: ArcticError | None = None) -> NoReturn:
        self.close()
        self._death = f"vLLM has stopped. Create a new client and load a checkpoint. The cause: {cause}"
        raise error or WorkerDiedError(self._death, Role.SAMPLING) from None


class Owner:
    """The same line, as one of those processes sees it."""

    def __init__(self) -> None:
        self._line, self.folder = Connection(int(sys.argv[1])), Path(sys.argv[2])
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> NoReturn:
        """Standard input closes when the owner ends, however it ends and whatever vLLM is doing."""
        os.read(0, 1)
        shutil.rmtree(self.folder, ignore_errors=True)
        os._exit(0)

    def receive(self) -> tuple[Any, ...]:
        try:
            return tuple(self._line.recv())
        except (EOFError, ConnectionError):
            self._follow()

    def answer(self, value: Any) -> None:
        with suppress(ConnectionError):
            self._line.send(value)

    def report(self, error: Exception) -> None:
        if error.__cause__ or not isinstance(error, ArcticError):
            traceback.print_exception(error)
        self.answer(portable(error))
