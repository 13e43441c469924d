"""The real server on a loopback port, and a loopback proxy that can watch and damage its traffic."""

import http.client
import json
import os
import socket
import struct
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import uvicorn

from arctic_core.server.app import create_app
from arctic_core.server.options import ServerOptions
from tests.support.processes import wait_until

PREFIX = "/api/v2/databases/LOCAL/schemas/PUBLIC/cortex-training"


class AnyModel(tuple):
    """An allow-list for the tiny models, whose folders are made after the server has started."""

    def __bool__(self):
        return True

    def __contains__(self, name):
        return True


@dataclass
class Server:
    url: str
    board: object
    api: httpx.Client

    def settings(self, url=None):
        url = url or self.url
        if self.board.options.cortex_only:
            return {"backend": "cortex", "cortex": {"base_url": url}}
        return {"url": url}


@contextmanager
def serving(data_dir, **options):
    app = create_app(ServerOptions(data_dir, **{"models": AnyModel(), "max_jobs": 64} | options))
    server = uvicorn.Server(
        uvicorn.Config(app, port=0, log_level="warning", timeout_graceful_shutdown=1, ws="none")
    )
    thread = threading.Thread(target=server.run)
    thread.start()
    wait_until(lambda: server.started)
    url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    try:
        with httpx.Client(base_url=url, trust_env=False, timeout=30) as api:
            yield Server(url, app.state.board, api)
    finally:
        server.should_exit = True
        thread.join()


def status_for_another_user(url, headers=None):
    """Needs root, which may give a socket away."""
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.connect()
        os.fchown(connection.sock.fileno(), 65534, 65534)
        connection.request("GET", parts.path, headers=headers or {})
        return connection.getresponse().status


@dataclass
class Reply:
    status: int = 200
    body: bytes = b"{}"
    headers: dict = field(default_factory=dict)
    sent_bytes: int | None = None

    @classmethod
    def of(cls, value, status=200, **headers):
        return cls(status, json.dumps(value).encode(), headers)


RESET = "reset"


@dataclass
class Call:
    method: str
    path: str
    headers: dict
    body: bytes
    target: str

    @property
    def route(self):
        return urlsplit(self.path).path.rpartition("/")[2]

    def forward(self):
        connection = http.client.HTTPConnection(urlsplit(self.target).netloc, timeout=60)
        try:
            connection.request(
                self.method, self.path, self.body, self.headers | {"Content-Length": len(self.body)}
            )
            response = connection.getresponse()
            kept = {name: value for name, value in response.getheaders() if name.startswith("x-snowflake")}
            return Reply(response.status, response.read(), kept)
        finally:
            connection.close()


@dataclass
class Proxy:
    url: str
    handle: object
    """Maps a `Call` to a `Reply`, to None to hang up, or to `RESET`."""
    calls: list = field(default_factory=list)

    def count(self, route):
        return sum(call.route == route for call in self.calls)


@contextmanager
def proxying(target, handle=Call.forward, tls=None):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            headers = {name.title(): value for name, value in self.headers.items()}
            call = Call(
                self.command,
                self.path,
                headers,
                self.rfile.read(int(headers.get("Content-Length", 0))),
                target,
            )
            proxy.calls.append(call)
            reply = proxy.handle(call)
            self.close_connection = not isinstance(reply, Reply) or reply.sent_bytes is not None
            if reply == RESET:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.connection.close()
            elif reply is not None:
                self.send_response(reply.status)
                for name, value in (reply.headers | {"Content-Length": len(reply.body)}).items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(reply.body[: reply.sent_bytes])

        do_GET = do_POST = do_DELETE = relay

        def log_message(self, *_):
            pass

    class Listener(ThreadingHTTPServer):
        def handle_error(self, *_):
            """Clients hang up on purpose in these tests."""

    with Listener(("127.0.0.1", 0), Handler) as listener:
        if tls:
            listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        proxy = Proxy(f"{'https' if tls else 'http'}://127.0.0.1:{listener.server_port}", handle)
        threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            listener.shutdown()
