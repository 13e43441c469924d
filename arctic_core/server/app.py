"""The routes of Cortex Training's REST API, and those of our extensions."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from arctic_core.plugins import losses
from arctic_core.server import operations
from arctic_core.server.guard import SIGNED_PREFIX, Guard
from arctic_core.server.incoming import Handler, answering, parsing, query_number, read_body, read_json
from arctic_core.server.job_registry import Job, JobRegistry
from arctic_core.server.options import MAX_CORTEX_RESULT_BYTES, HttpError, ServerOptions
from arctic_core.server.request_table import DEFAULT_EVENTS, Work
from arctic_core.server.storage import LINK_LIFETIME_S, timestamp
from arctic_core.wire import chunks, frames
from arctic_core.wire.cortex import MAX_POST_BYTES
from arctic_core.wire.native import EXTENSIONS

PREFIX = "/api/v2/databases/{database}/schemas/{schema}/cortex-training"
MODELS_ROUTE = "/api/v2/cortex-training/models"
MAX_WAIT_S = 30

FrameOperation = Callable[[Job, Any, str | None], Awaitable[operations.Run]]


class Api:
    def __init__(self, options: ServerOptions) -> None:
        self.board = JobRegistry(options)
        self._extended = not options.cortex_only

    def routes(self) -> list[Route]:
        table: list[tuple[str, str, Handler]] = [
            ("POST", "", self.create),
            ("GET", "", self.list_jobs),
            ("GET", "/capacity", self.capacity),
            ("POST", "/{job}:cancel", self.cancel),
            ("GET", "/{job}", self.describe),
            ("GET", "/{job}/experiment-run", self.experiment_run),
            (
                "POST",
                "/{job}/forward-backward",
                partial(self.submit_frame, "fwd-bwd", operations.forward_backward),
            ),
            ("POST", "/{job}/generate", partial(self.submit_frame, "generate", operations.generate)),
            ("POST", "/{job}/generate-stream", self.generate_stream),
            ("POST", "/{job}/step", partial(self.submit_json, "step", operations.step)),
            ("POST", "/{job}/save", partial(self.submit_json, "save", operations.save)),
            ("POST", "/{job}/load", partial(self.submit_json, "load", operations.load)),
            ("POST", "/{job}/operation", self.operation),
            ("GET", "/{job}/requests/{request}", self.poll),
            ("GET", "/{job}/checkpoints", self.checkpoints),
            ("POST", "/{job}/checkpoints/{checkpoint}:export", self.export),
            ("DELETE", "/{job}/checkpoints/{checkpoint}", self.delete_checkpoint),
        ]
        if self._extended:
            table.append(("POST", "/{job}/arctic", partial(self.submit_frame, "arctic", operations.arctic)))
            table.append(("POST", "/{job}/keep-alive", self.keep_alive))
            table.append(("GET", "/{job}/finished", self.finished))
            table.append(("GET", "/{job}/progress", self.progress))
        table = [(method, PREFIX + path, handler) for method, path, handler in table]
        table += [("GET", MODELS_ROUTE, self.models), ("GET", SIGNED_PREFIX + "{path:path}", self.download)]
        return [
            Route(path, answering(handler, typed_errors=self._extended), methods=[method])
            for method, path, handler in table
        ]

    def _job(self, request: Request) -> Job:
        return self.board.get(request.path_params["job"])

    async def _long_poll(self, request: Request, until: Callable[[], Awaitable[Any]]) -> None:
        with parsing():
            wait_s = float(request.query_params.get("wait", 0)) if self._extended else 0
        if wait_s > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(until(), min(wait_s, MAX_WAIT_S))

    async def create(self, request: Request) -> dict[str, Any]:
        body = await read_json(request)
        with parsing():
            return {"job_id": self.board.create(body).id}

    async def list_jobs(self, request: Request) -> dict[str, Any]:
        wanted = request.query_params.get("status", "").lower()
        records = [job.record for job in self.board.jobs.values() if wanted in ("", job.status)]
        return {"jobs": sorted(records, key=lambda record: record["created_at"])}

    async def models(self, request: Request) -> dict[str, Any]:
        """Empty if any model on the hub is allowed."""
        return {"models": [{"name": name} for name in self.board.options.model_names]}

    async def capacity(self, request: Request) -> dict[str, Any]:
        blocks = [
            each.get("training_config") or each["inference_config"]
            for job in self.board.active
            for each in job.record["sub_jobs"]
        ]
        reply = {
            "has_reservation": False,
            "max_total_gpus": -1,
            "in_use_gpus": sum(block["n_gpus"] for block in blocks),
        }
        return (
            {**reply, "arctic_extensions": EXTENSIONS, "arctic_losses": list(losses())}
            if self._extended
            else reply
        )

    async def describe(self, request: Request) -> dict[str, Any]:
        job = self._job(request)
        await self._long_poll(request, job.started.wait)
        return job.record

    async def cancel(self, request: Request) -> dict[str, Any]:
        job = self._job(request)
        if job.status in ("failed", "terminated"):
            raise HttpError(409, f"Job {job.id} is {job.status} already.")
        job.end("cancelled", reason="cancelled_by_client", reason_details="its owner released it")
        return {}

    async def keep_alive(self, request: Request) -> dict[str, Any]:
        self._job(request).work.last_active = time.monotonic()
        return {}

    async def experiment_run(self, request: Request) -> dict[str, Any]:
        job = self._job(request)
        return {"experiment_name": job.record["experiment_name"], "experiment_run_name": job.id}

    async def submit_frame(self, name: str, prepare: FrameOperation, request: Request) -> dict[str, Any]:
        job = self._job(request)
        body = await read_body(request, MAX_POST_BYTES)
        job.require_running()
        info, payload = chunks.unwrap(body, "request_chunk")
        if name != "generate" and info is None:
            raise HttpError(
                400, "This route takes a frame only in request chunks, whose group id is its key."
            )
        # Cortex runs a repeated chunk group once only for forward-backward.
        key, digest = (info.chunk_group_id, info.frame_sha256) if info and name != "generate" else (None, "")
        work = job.work.repeat_of(key, digest)
        if info is not None and work is not None and info.chunk_idx < info.total_chunks - 1:
            return {"job_id": job.id}
        if work is None:
            frame = payload if info is None else job.work.add_chunk(info, payload)
            if frame is None:
                return {"job_id": job.id}
            # For a keyed request nothing here yields, so a repeat cannot slip in before `start`.
            value, _ = frames.decode(frame, bounded=True)
            with parsing():
                run = await prepare(job, value, request.query_params.get("sub_job_id"))
            name = value["op"] if name == "arctic" else name
            work = job.work.start(name, run, key, digest, self._turn(request))
        if "wait" in request.query_params and self._extended:
            return await self._report(request, job, work)
        return self._receipt(job, work)

    def _turn(self, request: Request) -> int | None:
        return query_number(request, "turn") if self._extended else None

    def _receipt(self, job: Job, work: Work) -> dict[str, Any]:
        counts = {"turn": job.work.turns.count, "num_finished": job.work.num_finished}
        return {"request_id": work.id, "job_id": job.id, **(counts if self._extended else {})}

    def _start_once(
        self, request: Request, job: Job, name: str, run: operations.Run, body: Any
    ) -> dict[str, Any]:
        key = request.headers.get("idempotency-key", "")[:128] if self._extended else ""
        digest = hashlib.sha256(repr((name, body)).encode()).hexdigest() if key else ""
        work = job.work.repeat_of(key or None, digest)
        return self._receipt(job, work or job.work.start(name, run, key or None, digest, self._turn(request)))

    async def submit_json(
        self, name: str, prepare: Callable[[Job, Any], operations.Run], request: Request
    ) -> dict[str, Any]:
        job, body = self._job(request), await read_json(request)
        with parsing():
            run = prepare(job, body)
        return self._start_once(request, job, name, run, body)

    async def operation(self, request: Request) -> dict[str, Any]:
        job, body = self._job(request), await read_json(request)
        with parsing():
            outcome = await operations.operation(job, body)
        return (
            outcome
            if isinstance(outcome, dict)
            else self._start_once(request, job, body["operation_type"], outcome, body)
        )

    async def generate_stream(self, request: Request) -> dict[str, Any]:
        job, body = self._job(request), await read_body(request, MAX_POST_BYTES)
        # The released SDK sends JSON, and later ones a frame, whose eighth byte is 0.
        is_frame = body[7:8] == b"\0"
        payload = frames.decode(body, bounded=True)[0] if is_frame else frames.parse_json(body, bounded=True)
        with parsing():
            run, count = await operations.generate_stream(
                job, payload, request.query_params.get("sub_job_id")
            )
        return self._start_once(request, job, "generate-stream", run, payload) | {"count": count}

    async def poll(self, request: Request) -> dict[str, Any]:
        job = self._job(request)
        job.require_running()
        return await self._report(request, job, job.work.get(request.path_params["request"]))

    async def _report(self, request: Request, job: Job, work: Work) -> dict[str, Any]:
        await self._long_poll(request, lambda: asyncio.wait([work.task]))
        job.require_running()
        if not self._extended and work.size > MAX_CORTEX_RESULT_BYTES:
            raise HttpError(
                429, f"The result is over {MAX_CORTEX_RESULT_BYTES} bytes. Send smaller requests."
            )
        cursor, max_events = (query_number(request, key) or 0 for key in ("cursor", "max_events"))
        report = work.report(cursor, max_events or DEFAULT_EVENTS, typed_errors=self._extended)
        if not report["next_cursor"]:
            job.work.mark_read(work)
        return report | self._receipt(job, work) if self._extended else report

    async def finished(self, request: Request) -> dict[str, Any]:
        job, after = self._job(request), query_number(request, "after") or 0
        job.require_running()
        await self._long_poll(request, lambda: job.work.until_more_than(after))
        job.require_running()
        return {"request_ids": job.work.finished_since(after), "num_finished": job.work.num_finished}

    async def progress(self, request: Request) -> dict[str, Any]:
        job = self._job(request)
        return {"stalled_s": stalled_s} if (stalled_s := await job.stalled_s()) < math.inf else {}

    async def checkpoints(self, request: Request) -> dict[str, Any]:
        return {"checkpoints": self.board.storage.checkpoints(self._job(request).id)}

    async def delete_checkpoint(self, request: Request) -> dict[str, Any]:
        storage, job_id = self.board.storage, self._job(request).id
        await asyncio.to_thread(storage.delete_checkpoint, job_id, request.path_params["checkpoint"])
        return {}

    async def export(self, request: Request) -> dict[str, Any]:
        storage, job_id, checkpoint_id = (
            self.board.storage,
            self._job(request).id,
            request.path_params["checkpoint"],
        )
        storage.checkpoint(job_id, checkpoint_id)
        folder, expires = storage.checkpoint_files(job_id, checkpoint_id), int(time.time()) + LINK_LIFETIME_S
        files = []
        for file in sorted(file for file in folder.rglob("*") if file.is_file()):
            name = file.relative_to(folder).as_posix()
            path = f"{job_id}/{checkpoint_id}/{name}"
            url = request.url.replace(
                path=SIGNED_PREFIX + quote(path),
                query=f"expires={expires}&signature={storage.sign(path, expires)}",
            )
            files.append({"filename": name, "url": str(url), "size_bytes": file.stat().st_size})
        return {"checkpoint_id": checkpoint_id, "files": files, "expires_at": timestamp(expires)}

    async def download(self, request: Request) -> Response:
        expires, signature = query_number(request, "expires") or 0, request.query_params.get("signature", "")
        file = self.board.storage.signed_file(request.path_params["path"], expires, signature)
        return FileResponse(file, media_type="application/octet-stream")


def create_app(options: ServerOptions) -> Starlette:
    api = Api(options)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await api.board.close()

    app = Starlette(
        routes=api.routes(), middleware=[Middleware(Guard, token=options.token)], lifespan=lifespan
    )
    app.router.redirect_slashes = False
    app.state.board = api.board
    return app
