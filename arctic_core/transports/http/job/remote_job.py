"""A job on the service: submitting work to it, and collecting the results."""

import asyncio
import base64
import binascii
import hashlib
import time
import uuid
from collections.abc import Awaitable, Hashable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, Protocol
from urllib.parse import quote

from arctic_core.errors import ArcticError, BackendError, StateError, WireError
from arctic_core.run_events import report_activity
from arctic_core.transports.http.connection.rest import RefusedError, RestClient
from arctic_core.transports.http.connection.retries import JOB_ENDED as JOB_ENDED
from arctic_core.transports.http.connection.retries import is_about_request
from arctic_core.transports.http.connection.retries import state_of as state_of
from arctic_core.transports.http.job.polling import FinishWatcher, PollSchedule
from arctic_core.wire import chunks, frames
from arctic_core.wire.cortex import MAX_POST_BYTES
from arctic_core.wire.native import OUT_OF_TURN

RESPONSE_OPTIONS = {"response_options": {"format": "dssst1", "delivery": "chunked"}}
LONG_POLL_S = 5
# Our own server answers every request within a long poll, so a silent connection is a dead one.
OWN_READ_TIMEOUT_S = 60.0
DEFAULT_IDLE_TIMEOUT_S = 1800
# Generation takes at most this many connections, so that other ops always find one.
MAX_GENERATION_EXCHANGES = 8
CANCEL_TIMEOUT_S = 60.0
JOB_CHECK_INTERVAL_S = 5.0
MAX_GROUP_RESTARTS = 3
# Every copy of a request gets these answers, if one does.
MALFORMED = (400, 413, 422)
STARTING_STATES = dict.fromkeys(("pending", "placing"), "Waiting for GPUs") | {
    "initializing": "Loading the model"
}
SUCCEEDED, FAILED = {"done", "completed", "succeeded"}, {"failed", "cancelled", "canceled"}


class WorkFailedError(BackendError):
    """The service took the request, and reports that it failed."""


def _from_base64(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise WireError("A result is not valid base64.") from None


def _decode_chunk_events(reply: dict[str, Any]) -> None:
    reply["chunks"] = []
    for event in reply.get("events") or ():
        if event.get("type") == "result_chunk":
            reply["chunks"].append(_from_base64(event.get("payload_b64")))
            if event.get("payload_sha256") not in (None, hashlib.sha256(reply["chunks"][-1]).hexdigest()):
                raise WireError("A result chunk does not match its SHA-256.")


def _result(reply: Mapping[str, Any], pieces: list[bytes]) -> Any:
    plain = reply.get("result") or {}
    if not pieces and "payload_b64" not in plain:
        return plain
    value, _ = frames.decode(chunks.join(pieces or [_from_base64(plain["payload_b64"])], "result_chunk"))
    if isinstance(plain.get("metrics"), dict):
        value["metrics"] = {**(value.get("metrics") or {}), **plain["metrics"]}
    return value


class Listener(Protocol):
    """Takes the result of work on our own server in several frames, each as it is ready."""

    def submitted(self, request_id: str) -> None: ...

    def received(self, frame: Any) -> None: ...


class RemoteJob:
    def __init__(self, rest: RestClient, job_id: str, *, extended: bool) -> None:
        self.rest = rest
        self.id = job_id
        self.path = f"/{quote(job_id, safe='')}"
        self.extended = extended
        self._long_poll = {"wait": LONG_POLL_S} if extended else {}
        # Generation has a schedule of its own, so that no other op waits behind its polls.
        self._schedule, self._generation_schedule = PollSchedule(), PollSchedule()
        self._generation_slots = asyncio.Semaphore(MAX_GENERATION_EXCHANGES)
        self._watcher = FinishWatcher(
            lambda after: self.call("GET", "/finished", params={"after": after, **self._long_poll})
        )
        self._checked_at = 0.0
        self._turn = 0
        self._unsettled: dict[int, list[list[memoryview]]] = {}
        self._cancelling: set[asyncio.Task[None]] = set()
        if extended:
            rest.read_timeout_s = OWN_READ_TIMEOUT_S

    async def describe(self, *, wait: bool = False) -> dict[str, Any]:
        """Raises if the job has ended."""
        job = await self.rest.call("GET", self.path, params=self._long_poll if wait else None)
        self.rest.patience_s = float(job.get("idle_timeout_seconds") or DEFAULT_IDLE_TIMEOUT_S)
        if state_of(job) in JOB_ENDED:
            reason = job.get("reason_details") or job.get("reason") or "no reason given"
            code = f" The reason's code is {job.get('reason')}." if job.get("reason_details") else ""
            raise self.rest.typed_error(job, reason) or BackendError(
                self.rest.clean(
                    f"Job {self.id} is gone: it is {state_of(job)} ({reason}; request id "
                    f"{job['snowflake_request_id']}).{code} Create a new client."
                )
            )
        return job

    async def until_running(self) -> dict[str, Any]:
        started, polled_s = time.monotonic(), 0.0
        report_activity(f"Created job {self.id}", is_startup=True)
        reported = None
        while (state := state_of(job := await self.describe(wait=True))) != "running":
            waiting = STARTING_STATES.get(state, f"The job is {state}")
            if details := job.get("reason_details"):
                waiting += f" ({self.rest.clean(details)})"
            if waiting != reported:
                report_activity(reported := waiting, is_startup=True)
            polled_s = await self._schedule.wait("start", started, polled_s)
        return job

    async def call(self, method: str, route: str, **options: Any) -> dict[str, Any]:
        try:
            return await self.rest.call(method, self.path + route, **options)
        except RefusedError as error:
            if error.status in (404, 409) and not is_about_request(error.reply, error.detail):
                await self.describe()  # which says why, if the job has ended
            raise

    async def _exchange(self, method: str, route: str, is_generation: bool, **options: Any) -> dict[str, Any]:
        async with self._generation_slots if is_generation else nullcontext():
            return await self.call(method, route, **options)

    async def _submit(
        self,
        route: str,
        bodies: list[Any],
        params: Mapping[str, Any],
        is_generation: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        """Sends a request's parts, and starts again if the service has lost some or we were a turn behind."""
        restarts_left = MAX_GROUP_RESTARTS
        while True:
            query = {**params, "turn": self._turn} if self.extended else params
            try:
                for number, body in enumerate(bodies, 1):
                    if len(bodies) > 1:
                        report_activity(f"Uploading part {number} of {len(bodies)}")
                    reply = await self._exchange(
                        "POST", route, is_generation, body=body, params=query, **options
                    )
            except RefusedError as error:
                if error.reply.get("code") == OUT_OF_TURN:
                    self._turn = max(self._turn, int(error.reply["turn"]))
                elif "chunk_group_restart_required" in error.detail and restarts_left:
                    restarts_left -= 1
                else:
                    raise
            else:
                self._turn = max(self._turn, int(reply.get("turn", 0)))
                return reply

    async def post(self, route: str, body: Mapping[str, Any], *, resend: bool = True) -> dict[str, Any]:
        headers = {"Idempotency-Key": str(uuid.uuid4())} if self.extended else None
        return await self._submit(route, [body], {}, headers=headers, resend=resend)

    async def run(self, route: str, body: Mapping[str, Any]) -> Any:
        """For work that does no harm if it is done twice."""
        return await self.collect(await self.post(route, body), (route, body.get("operation_type")))

    async def run_frame(
        self,
        route: str,
        value: Any,
        operation: str,
        kind: Hashable,
        params: Mapping[str, str] | None = None,
        *,
        is_generation: bool = False,
        listener: Listener | None = None,
    ) -> Any:
        """A chunk group's id lets the service run it at most once, however often it is sent."""

        def encode() -> list[list[memoryview]]:
            frame = frames.encode(value, RESPONSE_OPTIONS)
            if operation == "generate" and sum(map(len, frame)) <= MAX_POST_BYTES:
                return [frame]
            return chunks.split(frame, "request_chunk", MAX_POST_BYTES, operation)

        pieces = await asyncio.to_thread(encode)
        if operation == "fwd-bwd":
            return await self._add_to_gradient(pieces)
        wait = {"wait": 0} if is_generation and self.extended else self._long_poll
        query = {**(params or {}), **wait}
        submitting = asyncio.create_task(
            self._submit(route, pieces, query, is_generation, check=_decode_chunk_events)
        )
        del pieces
        try:
            # Generation can be stopped only by its id. Any other op must not be sent once it is abandoned.
            submitted = await (asyncio.shield(submitting) if is_generation else submitting)
            if listener is not None:
                return await self._follow(submitted, listener)
            return await self.collect(submitted, kind, is_generation=is_generation)
        except asyncio.CancelledError:
            self._cancel(submitting)
            raise

    def cancel_calls(self, request_id: str, calls: list[int]) -> None:
        submitted = asyncio.get_running_loop().create_future()
        submitted.set_result({"request_id": request_id})
        self._cancel(submitted, calls=calls)

    def _cancel(self, submitting: Awaitable[dict[str, Any]], **more: Any) -> None:
        async def send() -> None:
            with suppress(ArcticError, TimeoutError, RuntimeError):  # the last is from a closed connection
                async with asyncio.timeout(CANCEL_TIMEOUT_S):
                    payload = {"request_id": (await submitting).get("request_id"), **more}
                    body = {"operation_type": "cancel-request", "payload": payload}
                    await self._exchange("POST", "/operation", True, body=body)

        self._cancelling.add(task := asyncio.create_task(send()))
        task.add_done_callback(self._cancelling.discard)

    async def _follow(self, reply: dict[str, Any], listener: Listener) -> None:
        """The cursor counts the chunks that have arrived, so a lost reply loses none."""
        listener.submitted(request_id := str(reply["request_id"]))
        route, cursor = f"/requests/{quote(request_id, safe='')}", 0
        pieces: list[bytes] = []

        async def has_nothing_new() -> bool:
            status = await self._exchange("GET", route, True, params={"cursor": cursor, "max_events": 1})
            return not status.get("events") and state_of(status) not in SUCCEEDED | FAILED

        while True:
            for chunk in reply.get("chunks", ()):
                pieces.append(chunk)
                cursor += 1
                if (info := chunks.unwrap(chunk, "result_chunk")[0]) and len(pieces) == info.total_chunks:
                    listener.received(_result({}, pieces))
                    pieces = []
            if not reply.get("next_cursor"):
                if state_of(reply) in SUCCEEDED:
                    return
                if state_of(reply) in FAILED:
                    await self._raise_failure(reply, request_id)
                await self._watcher.wait(request_id, reply["num_finished"], has_nothing_new)
            reply = await self._exchange(
                "GET", route, True, params={"cursor": cursor}, check=_decode_chunk_events
            )

    async def _add_to_gradient(self, pieces: list[list[memoryview]]) -> Any:
        self._unsettled[key := id(pieces)] = pieces
        try:
            submitted = await self._submit("/forward-backward", pieces, {}, check=_decode_chunk_events)
            result = await self.collect(submitted, "fwd-bwd")
        except WorkFailedError:
            self._unsettled.pop(key, None)
            raise
        self._unsettled.pop(key, None)
        return result

    async def settle(self) -> None:
        """Sees every `forward-backward` whose end is unknown to its end, so that none can arrive later.

        Cortex cannot be told to ignore a request. But it runs a chunk group once, so the cure is to send it.
        """
        for key, pieces in list(self._unsettled.items()):
            try:
                submitted = await self._submit("/forward-backward", pieces, {})
                await self.collect(submitted, "fwd-bwd")
            except WorkFailedError:
                pass
            except BackendError as error:
                if not (isinstance(error, RefusedError) and error.status in MALFORMED):
                    raise StateError(
                        "No step can be taken, because a fwd_bwd that failed may yet arrive and add to the "
                        f"gradient. Try again when the service answers. ({error})"
                    ) from error
            self._unsettled.pop(key, None)

    async def collect(self, submitted: dict[str, Any], kind: Hashable, *, is_generation: bool = False) -> Any:
        """The result of submitted work. A reply without a request id is the result itself."""
        if not submitted.get("request_id"):
            return submitted
        request_id = str(submitted["request_id"])
        route = f"/requests/{quote(request_id, safe='')}"
        schedule = self._generation_schedule if is_generation else self._schedule
        reply, pieces, cursor = submitted, list(submitted.get("chunks", ())), None
        started, missed_s, polled_s = time.monotonic(), 0.0, 0.0

        while reply.get("next_cursor") or not (
            state_of(reply) in SUCCEEDED and (self.extended or reply is not submitted)
        ):
            if state_of(reply) in FAILED:
                await self._raise_failure(reply, request_id)
            if reply.get("next_cursor"):
                cursor = reply["next_cursor"]
            elif not self.extended:
                missed_s, polled_s = polled_s, await schedule.wait(kind, started, polled_s)
                if time.monotonic() - max(started, self._checked_at) > JOB_CHECK_INTERVAL_S:
                    self._checked_at = time.monotonic()
                    await self.describe()
            params = {**self._long_poll, **({"cursor": cursor} if cursor else {})}
            reply = await self._exchange(
                "GET", route, is_generation, params=params, check=_decode_chunk_events
            )
            pieces += reply["chunks"]
        schedule.record(kind, missed_s, polled_s)
        return _result(reply, list(dict.fromkeys(pieces)))

    async def _raise_failure(self, reply: Mapping[str, Any], request_id: str) -> None:
        said = reply.get("error") or "no reason given"
        if typed := self.rest.typed_error(reply, said):
            raise typed
        await self.describe()
        raise WorkFailedError(
            self.rest.clean(f"Request {request_id} of job {self.id} {state_of(reply)}: {said}")
        )
