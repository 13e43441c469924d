"""A Snowflake session: one for each profile in a process, renewed when it has expired."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlencode

import httpx

from arctic_core.errors import ConfigError
from arctic_core.transports.http.connection import lending
from arctic_core.transports.http.connection.profiles import Profile, profile_proxy, read_profile
from arctic_core.transports.http.connection.sign_in import UnreachableError, sign_in

# The session is gone; its token has expired; its master token has. Cortex's SDK acts on the same three.
EXPIRY_CODES = ("390111", "390112", "390114")
MAX_ERROR_BYTES = 4096

# Both have the process id in their keys, as a forked child must not use its parent's sockets.
_own_sources: dict[tuple[int, str, str, str], str] = {}
_sessions: dict[tuple[int, str, str], "Session"] = {}


def session_source(origin: str, name: str, profile: Profile) -> str:
    """Text, with no secret in it, from which any process can get at this process's session."""
    source = {"name": name, "lender": lending.new_address()}
    if profile_proxy(profile, origin):  # so that a borrower imports the Connector only if it must
        source["proxy"] = "profile"
    return _own_sources.setdefault((os.getpid(), origin, name, repr(profile)), urlencode(source))


def find_session(origin: str, source: str) -> "Session":
    return _sessions.setdefault((os.getpid(), origin, source), Session(origin, source))


class Session:
    def __init__(self, origin: str, source: str) -> None:
        self._origin = origin
        self._source = dict(parse_qsl(source))
        self._is_lender = any(
            key[0] == os.getpid() and own == source for key, own in _own_sources.copy().items()
        )
        self._connection: Any = None
        self._lock = threading.Lock()
        self._renewal: Future[str] | None = None
        self.token = ""
        self.credentials: dict[str, str] = {}
        """What another process needs to `take_over`."""
        self.recent_tokens: deque[str] = deque(maxlen=8)
        self.listeners: set[Callable[[], None]] = set()
        """Called, on another thread, after each renewal."""

    @property
    def is_borrowed(self) -> bool:
        return self._connection is None

    def proxy(self, url: str) -> str | None:
        return profile_proxy(read_profile(self._source["name"]), url) if "proxy" in self._source else None

    def take_over(self, credentials: Mapping[str, str]) -> None:
        self.credentials, self.token = dict(credentials), credentials.get("session_token", "")

    def token_after(self, stale: str) -> Future[str]:
        """All who find one token stale share one attempt, lest a wrong password lock the account."""
        with self._lock:
            if self._renewal is not None and not self._renewal.done():
                return self._renewal
            future: Future[str] = Future()
            future.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for the rest
            if self.token not in ("", stale):
                future.set_result(self.token)
            else:
                self._renewal = future
                threading.Thread(
                    target=self._renew, args=(future,), name="arctic-sign-in", daemon=True
                ).start()
            return future

    def _renew(self, future: Future[str]) -> None:
        try:
            token = self._next_token()
            self.recent_tokens.append(token)
            self.token = token
            for listener in self.listeners.copy():
                listener()
            future.set_result(token)
        except Exception as error:
            future.set_exception(error)

    def _next_token(self) -> str:
        is_first = self._connection is None
        if is_first and not self._is_lender and (token := lending.borrow(self._source["lender"], self.token)):
            return token
        if is_first and self.credentials:
            with suppress(ConfigError):
                self._connection = sign_in(self._source["name"], self._origin, self.credentials)
        if not self._renew_by_heartbeat():
            self._sign_in_again()
        rest = self._connection.rest
        self.credentials = {"session_token": rest.token, "master_token": rest.master_token}
        if is_first and self._is_lender:
            lending.lend(self._source["lender"], lambda stale: self.token_after(stale).result())
        return self.credentials["session_token"]

    def _renew_by_heartbeat(self) -> bool:
        """A heartbeat makes the Connector swap an expired token for a new one, which needs no person."""
        connection = self._connection
        return connection is not None and connection.is_valid() and connection.rest.token != self.token

    def _sign_in_again(self) -> None:
        try:
            replaced, self._connection = self._connection, sign_in(self._source["name"], self._origin)
        except ConfigError:
            if not self._renew_by_heartbeat():  # the first heartbeat may only have been lost
                raise
        else:
            if replaced is not None:
                with suppress(Exception):
                    replaced.close()


class _ReplayableBody(httpx.AsyncByteStream):
    """A body that can be sent twice, and still in pieces."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self._pieces:
            yield piece


class SessionAuth(httpx.Auth):
    """Signs each request. One that was turned away as expired did not run, and is sent again."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        request.stream = _ReplayableBody([piece async for piece in request.stream])
        token = self._session.token or await self._token_after("", request)
        # A lender's newest token may have expired too, unknown to it.
        for renewals_left in reversed(range(3 if self._session.is_borrowed else 2)):
            request.headers["Authorization"] = f'Snowflake Token="{token}"'
            if not (await _says_expired((yield request)) and renewals_left):
                return
            token = await self._token_after(token, request)

    async def _token_after(self, stale: str, request: httpx.Request) -> str:
        try:
            return await asyncio.wrap_future(self._session.token_after(stale))
        except UnreachableError as error:
            if not stale:
                raise
            raise httpx.ConnectError(str(error), request=request) from None  # an outage like any other


async def _says_expired(response: httpx.Response) -> bool:
    if response.status_code == 401:
        return True
    if len(await response.aread()) <= MAX_ERROR_BYTES:
        with suppress(ValueError, AttributeError, RecursionError):
            reply = response.json()
            return str(reply.get("code") or reply.get("error_code")) in EXPIRY_CODES
    return False
