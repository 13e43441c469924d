"""A Snowflake account on loopback: its sign-in routes, its certificate and a company proxy."""

import gzip
import json
import socket
import socketserver
import ssl
import subprocess
import threading
import uuid
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from tests.support.servers import Reply

PASSWORD = "s3cr3t-passw0rd"
HIDDEN_HOST = "account.invalid"


def _failure(code, message, status=200):
    return Reply.of({"success": False, "code": code, "message": message, "data": None}, status)


class Account:
    """A handler for `proxying`. It lets a request through to the service if its session token is live."""

    def __init__(self):
        self.logins, self.num_renewals = [], 0
        self.tokens, self.master_tokens = set(), set()
        self.takes_logins = self.is_up = True
        self.expiry_status = 401

    def _issue(self, token_key, master_token=None):
        token, master_token = f"session-{uuid.uuid4()}", master_token or f"master-{uuid.uuid4()}"
        self.tokens.add(token)
        self.master_tokens.add(master_token)
        data = {token_key: token, "masterToken": master_token, "sessionId": 1, "sessionInfo": {}}
        data |= {"validityInSeconds": 3600, "validityInSecondsST": 3600, "masterValidityInSeconds": 14400}
        wanted = self.logins[-1]["SESSION_PARAMETERS"].get("CLIENT_TELEMETRY_ENABLED") not in (False, "false")
        data["parameters"] = [{"name": "CLIENT_TELEMETRY_ENABLED", "value": wanted}]
        return Reply.of({"success": True, "data": data, "code": None, "message": None})

    def __call__(self, call):
        token = call.headers.get("Authorization", "").removeprefix('Snowflake Token="').rstrip('"')
        is_service = call.path.startswith("/api/")
        if call.path.startswith("/files/") or (is_service and token in self.tokens):
            return call.forward() if call.target else Reply.of({"size": len(call.body)})
        if is_service:
            return _failure("390112", f"{token} has expired.", self.expiry_status)
        if not self.is_up:
            return None
        body = gzip.decompress(call.body) if call.headers.get("Content-Encoding") == "gzip" else call.body
        if call.route == "login-request":
            self.logins.append(json.loads(body)["data"] | {"query": urlsplit(call.path).query})
            if self.takes_logins:
                return self._issue("token")
            return _failure("390100", f"Incorrect username or password: {PASSWORD}")
        if call.route == "authenticator-request":
            port = json.loads(body)["data"]["BROWSER_MODE_REDIRECT_PORT"]
            data = {"ssoUrl": f"https://127.0.0.1:{port}/?token=from-the-browser", "proofKey": "proof"}
            return Reply.of({"success": True, "data": data})
        if call.route == "token-request":
            if token not in self.master_tokens:
                return _failure("390114", "Authentication token has expired.")
            self.num_renewals += 1
            return self._issue("sessionToken", token)
        if token not in self.tokens:
            return _failure("390112", "Your session has expired.")
        if call.route == "session":
            self.tokens.discard(token)
        return Reply.of({"success": True})


def private_certificate(folder):
    """A company's own authority, as a PEM file, and a server's context with a certificate that it signed."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    for arguments in (
        "-subj /CN=company -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=account -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key "
        f"-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:{HIDDEN_HOST}",
    ):
        subprocess.run(f"{new} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert.pem", folder / "key.pem")
    return str(folder / "ca.pem"), context


@contextmanager
def company_proxy(target_port):
    """Joins every CONNECT to one loopback port. Yields its own port, and the heads of the requests."""
    heads = []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            heads.append(b"".join(iter(lambda: self.rfile.readline().strip(), b"")).decode())
            with socket.create_connection(("127.0.0.1", target_port)) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=pump, args=(self.connection, far), daemon=True).start()
                pump(far, self.connection)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1], heads
        finally:
            server.shutdown()
