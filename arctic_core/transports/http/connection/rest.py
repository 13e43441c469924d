"""One HTTP exchange with the service: its retries, its errors, and keeping the token out of both."""

import asyncio
import logging
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import httpx

from arctic_core import errors
from arctic_core.errors import ArcticError, BackendError, WireError
from arctic_core.terminal import as_text
from arctic_core.transports.http.connection import retries
from arctic_core.transports.http.connection.clients import Connection
from arctic_core.transports.http.connection.endpoint import Endpoint
from arctic_core.wire.frames import parse_json

logger = logging.getLogger(__name__)

# How long failures are retried: briefly until the service has answered once, as the address may be wrong.
# A job raises the second to as long as it can live.
FIRST_CONTACT_PATIENCE_S, PATIENCE_S = 4.0, 120.0
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.05, 4.0
# As in Snowflake's SDK. They apply once the service has answered.
CONNECT_TIMEOUT_S, READ_TIMEOUT_S = 30.0, 600.0
WARNING_INTERVAL_S = 60.0
PIECE_BYTES = 1 << 20
REMEDIES = {
    401: "Check the token, and that its user has a network policy.",
    403: "Check that the token's role has the USE CORTEX TRAINING privilege.",
    404: "Check the address, database, schema and endpoint.",
}


class RefusedError(BackendError):
    """The service answered, and did not do it."""

    status = 0
    detail = ""
    reply: Mapping[str, Any] = {}


class LostReplyError(BackendError):
    """The request may or may not have been carried out."""


async def _stream(parts: Sequence[memoryview]) -> AsyncIterator[bytes]:
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            yield bytes(part[start : start + PIECE_BYTES])


class RestClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.connection = Connection(endpoint)
        self._http = self.connection.http
        self._has_answered = False
        self._warned_at = -math.inf
        self._created_at: dict[str, float] = {}
        self.patience_s, self.read_timeout_s = PATIENCE_S, READ_TIMEOUT_S

    def clean(self, text: object) -> str:
        """A server's words, without the token that it may echo or any terminal control code."""
        return self.connection.redact(as_text(text))[:2000]

    def typed_error(self, reply: Mapping[str, Any], message: object) -> ArcticError | None:
        """Our own server names the class of its errors, so that callers see the same on every backend."""
        kind = getattr(errors, str(reply.get("arctic_error")), None)
        return kind(self.clean(message)) if isinstance(kind, type) and issubclass(kind, ArcticError) else None

    async def call(
        self,
        method: str,
        path: str,
        *,
        body: Mapping[str, Any] | Sequence[memoryview] | None = None,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        resend: bool = True,
        check: Callable[[dict[str, Any]], object] | None = None,
    ) -> dict[str, Any]:
        """The reply's JSON. Without `resend`, a request that may have arrived is never sent again.

        `path` is under the endpoint, unless it starts with `/api/`.
        `check` raises `WireError` for a reply that was damaged on the way.
        """
        started, backoff = time.monotonic(), FIRST_BACKOFF_S
        refused_since = None
        while True:
            wait_s, patience_s = 0.0, self.patience_s
            try:
                response = await self._http.send(self._request(method, path, body, params, headers))
                if response.is_success:
                    reply = self._parse(response, check)
                    if (method, path) == ("POST", ""):
                        self._created_at[str(reply.get("job_id"))] = time.monotonic()
                    return reply
                problem: ArcticError = self._refusal(response)
                if not isinstance(problem, RefusedError):
                    raise problem
                verdict = await self._judge(method, path, problem)
                if verdict is retries.Verdict.FINAL:
                    raise problem
                wait_s, may_have_arrived = retries.retry_after(response), problem.status in retries.AMBIGUOUS
                is_outage = verdict is retries.Verdict.OUTAGE
            except (httpx.RequestError, WireError) as error:
                may_have_arrived = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                problem, is_outage = self._failure(method, path, error), True
                if retries.is_untrusted(error):
                    raise problem from None
            if may_have_arrived and not resend:
                raise LostReplyError(str(problem))
            refused_since = None if is_outage else refused_since or time.monotonic()
            if not self._has_answered:
                patience_s = FIRST_CONTACT_PATIENCE_S
            elif refused_since:
                patience_s = refused_since - started + retries.REFUSAL_PATIENCE_S
            wait_s = max(wait_s, random.uniform(backoff / 2, backoff))
            if time.monotonic() + wait_s - started > patience_s:
                # The job has not outlived this outage, so later calls need not wait for it again.
                self._has_answered &= not is_outage
                raise BackendError(str(problem)) if may_have_arrived else problem
            if time.monotonic() - max(started, self._warned_at) > WARNING_INTERVAL_S:
                self._warned_at = time.monotonic()
                logger.warning("Waiting up to %.0f s in all for the service: %s", patience_s, problem)
            logger.info("Trying again in %.1f s: %s", wait_s, problem)
            await asyncio.sleep(wait_s)
            backoff = min(2 * backoff, MAX_BACKOFF_S)

    async def _judge(self, method: str, path: str, refusal: RefusedError) -> retries.Verdict:
        job_id = retries.job_in(path)
        age_s = time.monotonic() - self._created_at.get(unquote(job_id), -math.inf)
        verdict = retries.judge(method, path, refusal.status, refusal.reply, refusal.detail, age_s)
        if verdict is not retries.Verdict.ASK_THE_JOB:
            return verdict
        with suppress(httpx.RequestError, WireError):
            response = await self._http.send(self._request("GET", f"/{job_id}", None, None, None))
            if response.is_success:
                has_ended = retries.state_of(self._parse(response, None)) in retries.JOB_ENDED
                return retries.Verdict.FINAL if has_ended else retries.Verdict.REFUSAL
        return retries.Verdict.OUTAGE

    def _failure(self, method: str, path: str, error: Exception) -> BackendError:
        remedy = "Check the network." if self._has_answered else "Check the address."
        remedy = "" if retries.is_untrusted(error) else remedy  # the connection has given its own
        reason = self.clean(f"{type(error).__name__}: {error}")
        return BackendError(f"{method} {self.endpoint.url}{path} failed ({reason}). {remedy}".strip())

    def _request(self, method: str, path: str, body: Any, params: Any, headers: Any) -> httpx.Request:
        options: dict[str, Any] = {"params": params or None, "headers": dict(headers or {})}
        if self._has_answered:
            options["timeout"] = httpx.Timeout(self.read_timeout_s, connect=CONNECT_TIMEOUT_S, pool=None)
        if isinstance(body, Sequence):
            size = sum(map(len, body))
            options["headers"] |= {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
            options["content"] = b"".join(body) if size <= PIECE_BYTES else _stream(body)
        else:
            options["json"] = body
        base = self.endpoint.url.rpartition("/api/v2/databases/")[0] if path.startswith("/api/") else None
        return self._http.build_request(method, (base or self.endpoint.url) + path, **options)

    def _parse(
        self, response: httpx.Response, check: Callable[[dict[str, Any]], object] | None
    ) -> dict[str, Any]:
        reply = parse_json(response.content or b"{}")
        if not isinstance(reply, dict):
            raise WireError("The reply is not a JSON object.")
        self._has_answered = True
        reply["snowflake_request_id"] = response.headers.get("x-snowflake-request-id")
        if check is not None:
            check(reply)
        return reply

    def _refusal(self, response: httpx.Response) -> ArcticError:
        reply: Any = {}
        with suppress(WireError):
            reply = parse_json(response.content)
        reply = reply if isinstance(reply, dict) else {}
        said = reply.get("message") or reply.get("detail") or response.text[:300] or response.reason_phrase
        if response.status_code in (400, 500) and (typed := self.typed_error(reply, said)):
            return typed
        self._has_answered |= response.status_code == 429
        remedy = (
            "Redirects are not followed." if response.is_redirect else REMEDIES.get(response.status_code, "")
        )
        request = response.request
        refusal = RefusedError(
            self.clean(
                f"{request.method} {request.url} got HTTP {response.status_code}: {said} "
                f"(request id {response.headers.get('x-snowflake-request-id', 'unknown')}). {remedy}".strip()
            )
        )
        refusal.status, refusal.detail = response.status_code, self.clean(response.text)
        refusal.reply = reply
        return refusal

    async def close(self) -> None:
        await self.connection.close()
