"""Creates a job, and sees to it that the job ends with its owner.

The service chooses a job's id, so a job whose reply was lost has an id that we never saw. Each owner
therefore puts a comment of its own on its job, by which the job can be found in the service's list.
"""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from typing import Any

from arctic_core.errors import ArcticError, BackendError
from arctic_core.transports.http.connection.rest import LostReplyError, RestClient
from arctic_core.transports.http.job.remote_job import JOB_ENDED, RemoteJob, state_of
from arctic_core.transports.http.job.watchdog import Watchdog

logger = logging.getLogger(__name__)

MAX_CREATE_ATTEMPTS = 5
CANCEL_TIMEOUT_S = 5
# How long a lost job is looked for before another is asked for, and how long it may take to appear at all.
SEARCH_S, APPEARS_WITHIN_S = 10.0, 120.0
SEARCH_INTERVAL_S = 1.0


class Ownership:
    def __init__(self, rest: RestClient, *, extended: bool) -> None:
        self._rest = rest
        self._extended = extended
        self._comment = f"arctic-rl {uuid.uuid4()}"
        self._watchdog = Watchdog(rest.endpoint, rest.connection)
        self._job: RemoteJob | None = None
        self._may_have_stray = False
        self._searching: asyncio.Task[None] | None = None

    def _update_watchdog(self) -> None:
        job_id = self._job.id if self._job else None
        self._watchdog.guard(job_id, self._comment if self._may_have_stray else None)

    async def create(self, body: dict[str, Any]) -> RemoteJob:
        for num_lost in range(MAX_CREATE_ATTEMPTS):
            self._may_have_stray = True
            self._update_watchdog()
            try:
                reply = await self._rest.call(
                    "POST", "", body=body | {"comment": self._comment}, resend=False
                )
            except LostReplyError:
                reply = {}
            except ArcticError:
                self._may_have_stray = num_lost > 0
                self._update_watchdog()
                raise
            if job_id := reply.get("job_id") or await self._search():
                self._job = RemoteJob(self._rest, str(job_id), extended=self._extended)
                self._may_have_stray = num_lost > 0
                self._update_watchdog()
                if self._may_have_stray:
                    self._searching = asyncio.create_task(self._cancel_strays())
                return self._job
        raise BackendError(f"{MAX_CREATE_ATTEMPTS} requests to create a job got no reply. Check the network.")

    async def _with_our_comment(self) -> list[str]:
        found = []
        for job in (await self._rest.call("GET", "")).get("jobs") or ():
            if state_of(job) not in JOB_ENDED:
                listed = RemoteJob(self._rest, str(job.get("job_id")), extended=self._extended)
                # The reference promises the comment only in a job's own record.
                record = job if "comment" in job else await self._rest.call("GET", listed.path)
                found += [listed.id] if record.get("comment") == self._comment else []
        return found

    async def _search(self) -> str | None:
        deadline = time.monotonic() + SEARCH_S
        while not (found := await self._with_our_comment()) and time.monotonic() < deadline:
            await asyncio.sleep(SEARCH_INTERVAL_S)
        return found[0] if found else None

    async def _cancel_strays(self) -> None:
        """An earlier request may yet arrive, and make a second job."""
        deadline = time.monotonic() + APPEARS_WITHIN_S
        while self._may_have_stray:
            await asyncio.sleep(5 * SEARCH_INTERVAL_S)
            is_late = time.monotonic() > deadline
            with suppress(ArcticError):
                await self._cancel_others()
                self._may_have_stray = not is_late
        self._update_watchdog()

    async def _cancel_others(self) -> None:
        for job_id in await self._with_our_comment():
            if self._job is None or job_id != self._job.id:
                await self._cancel(RemoteJob(self._rest, job_id, extended=self._extended))

    async def _cancel(self, job: RemoteJob) -> None:
        await self._rest.call("POST", f"{job.path}:cancel")

    async def release(self) -> None:
        """Whatever goes wrong here, the watchdog keeps trying after this process has moved on."""
        if self._searching is not None:
            self._searching.cancel()
        try:
            if self._job is not None:
                # A proxy may have repeated the request for it, of which we would not have heard.
                may_yet_arrive, self._may_have_stray = self._may_have_stray, True
                self._update_watchdog()
                async with asyncio.timeout(CANCEL_TIMEOUT_S):
                    await self._cancel(self._job)
                    await self._cancel_others()
                self._job, self._may_have_stray = None, may_yet_arrive
                self._update_watchdog()
        except Exception as error:
            logger.info("Left the cancelling of a job to the watchdog: %s", error)
        finally:
            self._watchdog.release()
