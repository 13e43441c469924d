"""A process that cancels a job when its owner ends without having done so, even by SIGKILL.

The owner holds one end of a pipe, which the system closes however the owner ends. The job's address and
the token travel through that pipe, never in a command line. Run as a script, this file is the other end.
"""

import json
import os
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress

PATIENCE_S = 300
# A job that is not there may still be on its way, if its owner died while creating it.
MISSING_JOB_PATIENCE_S = 20

_watchdogs: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


class Watchdog:
    def __init__(self) -> None:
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

    def guard(self, cancel_url: str | None, headers: Mapping[str, str], *, local: bool) -> None:
        """Replace what it will cancel. None is nothing."""
        order = {"url": cancel_url, "headers": dict(headers), "local": local}
        with suppress(BrokenPipeError):  # someone killed it; the service's idle time-out remains
            os.write(self._pipe, json.dumps(order).encode() + b"\n")

    def release(self) -> None:
        """Let it carry out its last order and end."""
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
    orders = sys.stdin.readlines()
    order = json.loads(orders[-1]) if orders else {"url": None}
    if order["url"] is None:
        return
    import httpx

    started = time.monotonic()
    while (waited_s := time.monotonic() - started) < PATIENCE_S:
        with suppress(httpx.HTTPError):
            reply = httpx.post(
                order["url"], headers=order["headers"], timeout=4, trust_env=not order["local"]
            )
            missing = reply.status_code == 404 and waited_s < MISSING_JOB_PATIENCE_S
            if not (missing or reply.status_code in (408, 429) or reply.is_server_error):
                return
        time.sleep(min(5, 0.2 + waited_s / 10))


if __name__ == "__main__":
    _watch()
