"""Who may talk to the server, and how much they may send."""

import hmac
import uuid
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from arctic_core.server.options import MAX_JSON_BYTES, HttpError
from arctic_core.transports.http.endpoint import is_loopback
from arctic_core.wire.frames import MAX_DEPTH, parse_json

SIGNED_PREFIX = "/files/"


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._expected = token and f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["x-snowflake-request-id"] = str(uuid.uuid4())
                headers["x-content-type-options"] = "nosniff"
            await send(message)

        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        handler = self._app if refusal is None else JSONResponse({"message": refusal[1]}, refusal[0])
        await handler(scope, receive, send_with_id)

    def _refusal(self, headers: Headers, path: str) -> tuple[int, str] | None:
        # Browsers mark what a page sends, and a page cannot remove the marks.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return 403, "Web pages may not use this server."
        if self._expected:
            given = headers.get("authorization", "").encode("latin-1")
            if not path.startswith(SIGNED_PREFIX) and not hmac.compare_digest(given, self._expected):
                return 401, "This server needs its token. Put it in ARCTIC_RL_TOKEN."
        elif not is_loopback(_host_name(headers.get("host", ""))):  # a page's own name, pointed at 127.0.0.1
            return 403, "Without a token, this server answers only to a loopback address."
        return None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


async def read_body(request: Request, limit: int) -> bytearray:
    too_large = HttpError(413, f"The request's body is over {limit} bytes. Send it in chunks.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return body


async def read_json(request: Request) -> dict[str, Any]:
    value = parse_json(await read_body(request, MAX_JSON_BYTES) or b"{}")
    if not isinstance(value, dict):
        raise HttpError(400, "The request's body must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if isinstance(child, dict | list)]
    if level:
        raise HttpError(400, f"The request's JSON is nested over {MAX_DEPTH} deep.")
    return value
