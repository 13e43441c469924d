"""Lends a session's token to the same user's other processes on this machine, over a Unix socket.

A run's workers attach long after its start. By then nobody may be there to answer a browser or a second
factor, and an OAuth token may have expired. So they ask the process that signed in.
"""

import atexit
import json
import logging
import os
import shutil
import socket
import socketserver
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress

from arctic_core.errors import ConfigError
from arctic_core.transports.http.connection.sign_in import UnreachableError

logger = logging.getLogger(__name__)

BORROW_TIMEOUT_S = 300


def new_address() -> str:
    return os.path.join(tempfile.gettempdir(), f"arctic-session-{uuid.uuid4().hex[:16]}", "socket")


def lend(address: str, token_after: Callable[[str], str]) -> None:
    """Answers until this process ends. `token_after` gives a token other than the stale one it is given."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            try:
                reply: dict[str, object] = {"token": token_after(self.rfile.readline().decode().strip())}
            except ConfigError as error:
                reply = {"error": str(error), "is_transient": isinstance(error, UnreachableError)}
            with suppress(OSError):
                self.wfile.write(json.dumps(reply).encode() + b"\n")

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 128

    folder, pid = os.path.dirname(address), os.getpid()
    try:
        os.mkdir(folder, 0o700)
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == pid else None)
        server = Server(address, Handler)
    except OSError as error:
        logger.warning(
            "Each attached process will sign in by itself: cannot listen at %s: %s", address, error
        )
        return
    # A forked child, such as a data loader, would keep the socket open after its parent, and never answer.
    os.register_at_fork(after_in_child=server.socket.close)
    threading.Thread(target=server.serve_forever, args=(3600,), name="arctic-session", daemon=True).start()


def borrow(address: str, stale: str) -> str | None:
    """None if the lender has ended, or is on another machine."""
    try:
        if os.lstat(os.path.dirname(address)).st_uid != os.geteuid():
            return None
        with socket.socket(socket.AF_UNIX) as lender:
            lender.settimeout(BORROW_TIMEOUT_S)
            lender.connect(address)
            lender.sendall(stale.encode() + b"\n")
            with lender.makefile("rb") as lines:
                reply = json.loads(lines.readline())
    except (OSError, ValueError):
        return None
    if "error" in reply:
        raise (UnreachableError if reply["is_transient"] else ConfigError)(reply["error"])
    return str(reply["token"])
