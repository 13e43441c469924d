"""Who may talk to the server."""

import hmac
import uuid
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from arctic_core.server.socket_owner import OwnerCheck
from arctic_core.wire.cortex import SERVER_TOKEN_VARIABLE, is_loopback

SIGNED_PREFIX = "/files/"


class Guard:
    """Admits those who have the token or, if there is none, the user who runs the server.

    With `admit_owner`, that user never needs the token. `variable` is where the server reads it from.
    """

    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        *,
        variable: str = SERVER_TOKEN_VARIABLE,
        admit_owner: bool = False,
        signed_prefixes: tuple[str, ...] = (SIGNED_PREFIX,),
    ) -> None:
        self._app = app
        self._token = (token or "").encode()
        self._variable = variable
        self._admit_owner = admit_owner or not token
        self._signed_prefixes = signed_prefixes
        self._is_owner = OwnerCheck()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["x-snowflake-request-id"] = str(uuid.uuid4())
                headers["x-content-type-options"] = "nosniff"
            await send(message)

        refusal = None if scope["type"] == "lifespan" else await self._refusal(scope)
        handler = self._app if refusal is None else JSONResponse({"message": refusal[1]}, refusal[0])
        await handler(scope, receive, send_with_id)

    async def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        # Browsers mark what a page sends, and a page cannot remove the marks.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return 403, "Web pages may not use this server."
        if self._token and (self._has_token(headers) or scope["path"].startswith(self._signed_prefixes)):
            return None
        if not self._admit_owner:
            return 401, f"This server needs its token. Put it in {self._variable}."
        if not is_loopback(_host_name(headers.get("host", ""))):  # a page's own name, pointed at 127.0.0.1
            return 403, "Without a token, this server answers only to a loopback address."
        # A proxy speaks for someone else, and uvicorn replaces the client's address with the header's.
        if "x-forwarded-for" in headers or not await self._is_owner(scope.get("client"), scope.get("server")):
            return 403, (
                "Only the user who started this server may use it. Others need the secret that it was "
                f"started with, in {self._variable}."
            )
        return None

    def _has_token(self, headers: Headers) -> bool:
        forms = {"authorization": b"Bearer " + self._token, "x-api-key": self._token}
        return any(
            hmac.compare_digest(headers.get(name, "").encode("latin-1"), expected)
            for name, expected in forms.items()
        )


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
