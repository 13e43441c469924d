"""Finds a Ray cluster, or starts a private one."""

import importlib.util
import logging
import os
import secrets
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from arctic_core.errors import BackendError

# For the processes that are ours. It spares large CPU tensors most of their page faults.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}

_lock = threading.Lock()
_num_users = 0
_connection = ExitStack()


def usable_cores() -> int:
    """The cores to compute on. Ray gives its workers one thread unless they are told otherwise."""
    import psutil
    from ray._private.utils import get_num_cpus

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed, int(get_num_cpus(True))))


def in_ray_worker() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def existing_ray_address() -> str | None:
    """The cluster that a plain `ray.init()` would join: `RAY_ADDRESS`, or one from `ray start`."""
    if os.environ.get("RAY_ADDRESS") == "local" or importlib.util.find_spec("ray") is None:
        return None
    from ray._private.utils import read_ray_address

    address: str | None = os.environ.get("RAY_ADDRESS") or read_ray_address()
    return None if address == "local" else address


def _token_variables() -> dict[str, str]:
    """Ray keeps its authentication token under the home folder, and all its processes need the same one."""
    if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ:
        return {}
    file = Path.home() / ".ray" / "auth_token"
    with suppress(OSError):  # it exists already, or Ray says so if it needs one
        file.parent.mkdir(0o700, exist_ok=True)
        with open(file, "x", opener=partial(os.open, mode=0o600)) as new:
            new.write(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(file)}


@contextmanager
def private_ray_environment() -> Iterator[dict[str, str]]:
    """For a child process whose `ray.init()` must listen on loopback only and contact nobody."""
    with tempfile.TemporaryDirectory(prefix="arctic-ray-") as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        shutil.copy(Path(__file__).with_name("dashboard_home.py"), Path(folder, "sitecustomize.py"))
        yield _token_variables() | {
            "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }


@contextmanager
def _private_ray() -> Iterator[str]:
    """Its address. A child process starts it, because Ray's processes inherit their starter's environment."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("head.py")), str(os.getpid())]
    with private_ray_environment() as private, ExitStack() as stack:
        log, variables = stack.enter_context(tempfile.TemporaryFile("w+")), HUGE_PAGES | os.environ | private
        # In its own session, as Ctrl-C is for the owner, which may go on or save first.
        head = Popen(command, env=variables, stdin=DEVNULL, stdout=PIPE, stderr=log, start_new_session=True)
        stack.callback(stack.enter_context(head).terminate)
        if not (said := next((line for line in head.stdout or () if line.startswith(b"address ")), None)):
            log.seek(0)
            raise BackendError(f"Cannot start a private Ray:\n{log.read()[-2000:]}")
        # Ray would swap a plain 127.0.0.1 for this machine's network address, on which nothing listens.
        yield said.decode().split()[1].replace("127.0.0.1", "[::ffff:127.0.0.1]")


@contextmanager
def ray_connection(address: str | None = None) -> Iterator[None]:
    """Keeps this process connected to Ray. A connection that the program made itself is left as it is."""
    import ray

    global _num_users
    try:
        with _lock:
            _num_users += 1
            if not ray.is_initialized():
                if address := address or existing_ray_address():
                    ray.init(address=address, logging_level=logging.WARNING)
                else:
                    ray.init(address=_connection.enter_context(_private_ray()), logging_level=logging.ERROR)
                _connection.callback(ray.shutdown)
        yield
    finally:
        with _lock:
            _num_users -= 1
            if not _num_users:
                _connection.close()


def gpus_at_hand() -> int:
    """Those of the Ray cluster that a client would join, or else of this machine."""
    ray = sys.modules.get("ray")
    if (ray and ray.is_initialized()) or existing_ray_address():
        with ray_connection():
            return int(sys.modules["ray"].cluster_resources().get("GPU", 0))
    import torch

    return torch.cuda.device_count()
