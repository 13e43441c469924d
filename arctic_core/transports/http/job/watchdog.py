"""A process that cancels a job when its owner ends without having done so, even by SIGKILL.

The owner holds one end of a pipe, which the system closes however the owner ends. The job's address and
the tokens travel through that pipe, never in a command line. Run as a script, this file is the other end.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

if TYPE_CHECKING:
    import httpx

    from arctic_core.transports.http.connection.clients import Connection
    from arctic_core.transports.http.connection.endpoint import Endpoint

PATIENCE_S = 300
# A job that is not there may still be on its way, if its owner died while creating it.
MISSING_JOB_PATIENCE_S = 120
ACTIVE_STATES = ("pending", "placing", "initializing", "running")

_watchdogs: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


class Watchdog:
    def __init__(self, endpoint: "Endpoint", connection: "Connection") -> None:
        self._endpoint, self._connection = endpoint, connection
        self._order: dict[str, Any] = {}
        self._writing = threading.Lock()
        reading, self._pipe = os.pipe()
        quiet = subprocess.DEVNULL
        self._launcher = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=reading,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )
        os.close(reading)
        _watchdogs.add(self)
        if connection.session:
            connection.session.listeners.add(self._send_order)

    def guard(self, job_id: str | None, comment: str | None) -> None:
        """Replace what it will cancel: that job, and any that has that comment."""
        self._order = {"job_id": job_id, "comment": comment, "path": list(map(str, sys.path))}
        self._send_order()

    def _send_order(self) -> None:
        # If someone killed it, the service's idle time-out remains.
        with self._writing, suppress(BrokenPipeError):
            if self in _watchdogs:
                access = {"endpoint": vars(self._endpoint), "credentials": self._connection.credentials}
                with open(self._pipe, "w", closefd=False) as pipe:
                    print(json.dumps(self._order | access), file=pipe)

    def release(self) -> None:
        """Let it carry out its last order and end."""
        if self._connection.session:
            self._connection.session.listeners.discard(self._send_order)
        with self._writing:
            self._close_pipe()
        self._launcher.wait()

    def _close_pipe(self) -> None:
        if self in _watchdogs:
            _watchdogs.discard(self)
            os.close(self._pipe)


def _close_pipes() -> None:
    """A forked child, such as a data loader, must not keep its parent's job alive."""
    for watchdog in list(_watchdogs):
        watchdog._close_pipe()


os.register_at_fork(after_in_child=_close_pipes)


def _watch() -> None:
    # As an orphan, it escapes whatever kills the owner's children, as Ray does.
    if os.fork():
        os._exit(0)
    order: dict[str, Any] = {}
    for line in sys.stdin:
        with suppress(ValueError):  # the owner died in the middle of it
            order = json.loads(line)
    if order.get("job_id") or order.get("comment"):
        import asyncio

        signal.alarm(2 * PATIENCE_S)  # signing in again might wait for a person
        sys.path[:] = order["path"]
        asyncio.run(_cancel(order))


async def _cancel(order: dict[str, Any]) -> None:
    import asyncio

    import httpx

    from arctic_core.errors import ArcticError
    from arctic_core.transports.http.connection.clients import Connection
    from arctic_core.transports.http.connection.endpoint import Endpoint

    endpoint = Endpoint(**order["endpoint"])
    http = Connection(endpoint, order["credentials"]).http
    http.timeout = httpx.Timeout(4)
    started, pending, seen = time.monotonic(), {order["job_id"]} - {None}, set[str]()
    while (waited_s := time.monotonic() - started) < PATIENCE_S:
        may_appear = waited_s < MISSING_JOB_PATIENCE_S
        try:
            for job_id in list(pending):
                reply = await http.post(f"{endpoint.url}/{quote(job_id, safe='')}:cancel")
                missing = reply.status_code == 404 and may_appear
                if not (missing or reply.status_code in (307, 308, 408, 429) or reply.is_server_error):
                    pending.remove(job_id)
            if order["comment"]:
                pending |= set(await _with_comment(http, endpoint.url, order["comment"], seen))
            if not (pending or (order["comment"] and may_appear)):
                return
        except ArcticError:  # signing in was refused, and more tries could lock the account
            return
        except (httpx.HTTPError, ValueError):
            pass
        await asyncio.sleep(min(5, 0.2 + waited_s / 10))


async def _with_comment(http: "httpx.AsyncClient", url: str, comment: str, seen: set[str]) -> list[str]:
    found = []
    for job in (await http.get(url)).raise_for_status().json().get("jobs") or ():
        if job["job_id"] not in seen and str(job.get("status")).lower().endswith(ACTIVE_STATES):
            if "comment" not in job:
                job = (await http.get(f"{url}/{quote(job['job_id'], safe='')}")).raise_for_status().json()
            found += [job["job_id"]] if job.get("comment") == comment else []
    seen.update(found)
    return found


if __name__ == "__main__":
    _watch()
