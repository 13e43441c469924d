"""How a command runs a server: it locks a data folder, guards an ASGI app, listens and serves.

Starlette and uvicorn are imported only when they are used.
"""

import socket
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from arctic_core.errors import ConfigError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

MIN_TOKEN_LENGTH = 16
SHUTDOWN_GRACE_S = 2
# Longer than clients keep a connection, so that none is closed under a request that cannot be resent.
KEEP_ALIVE_S = 75


def lock_data_dir(folder: Path) -> ExitStack:
    """Makes the folder, for this user alone, and keeps other servers out until the `with` block ends."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        held = ExitStack()
        held.enter_context(FileLock(folder / "lock", blocking=False, thread_local=False))
        return held
    except Timeout:
        raise ConfigError(f"Another server is using {folder}. Give this one its own --data-dir.") from None
    except OSError as error:
        raise ConfigError(f"Cannot use {folder} as the data folder: {error}.") from error


def guarded(app: "ASGIApp", key: str | None, variable: str) -> "ASGIApp":
    """`app`, for this user's own programs and for anyone who has the key, which came from `variable`."""
    from arctic_core.server.guard import Guard

    return Guard(app, key, variable=variable, admit_owner=True, signed_prefixes=())


def run_server(
    app: "ASGIApp",
    host: str,
    port: int,
    *,
    banner: str = "Serving on",
    tls_cert: str | None = None,
    tls_key: str | None = None,
) -> int:
    """Prints the address, serves until interrupted, and returns the command's exit code."""
    import uvicorn

    config = uvicorn.Config(
        app,
        log_level="warning",
        ws="none",
        ssl_certfile=tls_cert,
        ssl_keyfile=tls_key,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
        timeout_keep_alive=KEEP_ALIVE_S,
    )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        config.load()
        listener = socket.create_server((host, port), family=family, backlog=config.backlog)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot serve on {host} port {port}: {error}.") from error
    # Connections inherit this. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    name = f"[{host}]" if family == socket.AF_INET6 else host
    print(f"{banner} {'https' if tls_cert else 'http'}://{name}:{listener.getsockname()[1]}", flush=True)
    try:
        uvicorn.Server(config).run([listener])
    except KeyboardInterrupt:  # raised again by uvicorn, once it has stopped in good order
        return 130
    return 0
