"""The HTTP clients: whom they trust, which proxy they use, and how they sign in."""

import asyncio
import functools
import os
import ssl
from collections.abc import Mapping
from typing import Any

import anyio
import httpx

from arctic_core.errors import ConfigError
from arctic_core.transports.http.connection.endpoint import Endpoint
from arctic_core.transports.http.connection.session import SessionAuth
from arctic_core.transports.http.connection.sign_in import CERTIFICATE_REMEDY

TIMEOUT = httpx.Timeout(60, connect=4, pool=None)


@functools.cache
def _tls_context(cert_file: str | None, bundle: str | None) -> ssl.SSLContext:
    """httpx reads SSL_CERT_FILE itself. Snowflake's guides tell users to set REQUESTS_CA_BUNDLE."""
    setting = f"SSL_CERT_FILE={cert_file}"
    try:
        context = httpx.create_ssl_context()
        if bundle:
            setting = f"REQUESTS_CA_BUNDLE={bundle}"
            context.load_verify_locations(**{"capath" if os.path.isdir(bundle) else "cafile": bundle})
    except OSError as error:
        raise ConfigError(f"{setting} must name a PEM file of certificates: {error}.") from None
    return context


class _Client(httpx.AsyncClient):
    """httpx loses sockets that it is opening or closing if asyncio cancels it, or if it is closed meanwhile.

    It cleans up only under anyio's cancellation, so each exchange gets a task and a scope of its own.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._exchanges: dict[asyncio.Task[httpx.Response | None], anyio.CancelScope] = {}

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        async def exchange() -> httpx.Response | None:
            with scope:
                return await self._send_explaining(request, **options)
            return None

        def forget(ended: asyncio.Task[httpx.Response | None]) -> None:
            del self._exchanges[ended]
            if not ended.cancelled():
                ended.exception()  # which nobody may be waiting for

        scope, task = anyio.CancelScope(), asyncio.create_task(exchange())
        self._exchanges[task] = scope
        task.add_done_callback(forget)
        try:
            await asyncio.wait([task])
        finally:
            scope.cancel()
        if (response := task.result()) is None:
            raise httpx.ReadError("The client was closed.", request=request)
        return response

    async def aclose(self) -> None:
        while self._exchanges:
            for scope in self._exchanges.values():
                scope.cancel()
            await asyncio.wait(self._exchanges)
        await super().aclose()

    async def _send_explaining(self, request: httpx.Request, **options: Any) -> httpx.Response:
        try:
            return await super().send(request, **options)
        except httpx.ConnectError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error) or CERTIFICATE_REMEDY in str(error):
                raise
            raise httpx.ConnectError(f"{error}. {CERTIFICATE_REMEDY}", request=request) from error


def http_client(url: str, *, local: bool, proxy: str | None = None) -> httpx.AsyncClient:
    """Follows no redirect, and uses no proxy for this machine. `proxy` beats the environment's."""
    verify: ssl.SSLContext | bool = False
    if url.startswith("https:"):  # reading the certificates takes a while
        verify = _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("REQUESTS_CA_BUNDLE"))
    proxy = None if local else proxy
    try:
        return _Client(
            timeout=TIMEOUT, verify=verify, proxy=proxy, trust_env=not local, follow_redirects=False
        )
    except ImportError:
        problem = "A SOCKS proxy needs httpx[socks]. Install that, or name an http proxy in HTTPS_PROXY."
    except (ValueError, httpx.InvalidURL):
        problem = (
            "Cannot use the proxy settings: HTTPS_PROXY, HTTP_PROXY, ALL_PROXY, NO_PROXY, or the Snowflake "
            "connection's. A proxy looks like http://proxy.example.com:8080, and NO_PROXY lists host names."
        )
    raise ConfigError(problem)  # out here, as the error may quote the proxy's password


class Connection:
    """A client that is signed in to the service, with another connection's `credentials` if given."""

    def __init__(self, endpoint: Endpoint, credentials: Mapping[str, str] | None = None) -> None:
        self.session = endpoint.session()
        self._token = credentials.get("token") if credentials else endpoint.token()
        self.http = http_client(endpoint.url, local=endpoint.is_local, proxy=self.proxy(endpoint.url))
        if self.session:
            if credentials:
                self.session.take_over(credentials)
            self.http.auth = SessionAuth(self.session)
        elif self._token:
            self.http.headers["Authorization"] = f"Bearer {self._token}"
            self.http.headers["X-Snowflake-Authorization-Token-Type"] = "PROGRAMMATIC_ACCESS_TOKEN"

    def proxy(self, url: str) -> str | None:
        """The one that the Snowflake profile names for that address."""
        return self.session.proxy(url) if self.session else None

    @property
    def credentials(self) -> dict[str, str]:
        if self.session:
            return self.session.credentials
        return {"token": self._token} if self._token else {}

    def redact(self, text: str) -> str:
        for token in filter(None, self.session.recent_tokens.copy() if self.session else [self._token]):
            text = text.replace(token, "[token]")
        return text

    async def close(self) -> None:
        await self.http.aclose()
