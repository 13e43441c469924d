"""Finds a Ray cluster, or starts a private one."""

import importlib.util
import json
import logging
import os
import secrets
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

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
    """Variables under which a new Ray listens on loopback only and contacts nobody.

    Even with usage statistics off, Ray asks the cloud metadata addresses where it runs, unless it finds
    `~/ray_bootstrap_config.yaml`. So Ray's own processes get a scratch home with that file, and its
    workers get the real one back.
    """
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    job.setdefault("runtime_env", {}).setdefault("env_vars", {}).setdefault("HOME", str(Path.home()))
    with tempfile.TemporaryDirectory(prefix="arctic-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield _token_variables() | {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def _start_private_ray() -> None:
    import ray
    from ray._private import ray_constants

    # Ray read its loopback switch when it was imported, perhaps long before this.
    allowed_clusters, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    _connection.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", allowed_clusters)
    with _environment(_connection.enter_context(private_ray_environment())):
        ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)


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
                    _start_private_ray()
                _connection.callback(ray.shutdown)
        yield
    finally:
        with _lock:
            _num_users -= 1
            if not _num_users:
                _connection.close()
