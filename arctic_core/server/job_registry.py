"""Jobs: their engines, their life from creation to the end, and their checkpoints."""

import asyncio
import logging
import math
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arctic_core.api.call import Reply
from arctic_core.api.jobs import Capabilities, Role
from arctic_core.errors import CheckpointError
from arctic_core.folders import ADAPTER_CONFIG
from arctic_core.ops import definitions as ops
from arctic_core.server.job_config import ROLES, EnginePlan, JobSpec, SubJob, TrainingBlock, plan_engines
from arctic_core.server.options import HttpError, ServerOptions
from arctic_core.server.request_table import RequestTable, error_fields
from arctic_core.server.storage import Storage, timestamp
from arctic_core.transports.inprocess.transport import InProcessTransport
from arctic_core.transports.onprem import OnPremTransport
from arctic_core.transports.ray.transport import RayTransport
from arctic_core.wire.cortex import NO_SUCH_JOB

logger = logging.getLogger(__name__)

ACTIVE = ("initializing", "running")
IDLE_CHECK_INTERVAL_S = 1.0


@dataclass(frozen=True)
class RunningSubJob:
    """A running sub-job."""

    id: str
    spec: SubJob
    engine: OnPremTransport
    capabilities: Capabilities

    @property
    def role(self) -> Role:
        return ROLES[self.spec.job_type]

    async def send(self, op: ops.Operation[Reply]) -> Reply:
        return await self.engine.deliver(self.engine.jobs.require(self.role), op)


def _nest_adapter(export: Path) -> None:
    """Where Cortex puts it. Cortex also puts the base model's weights beside that folder."""
    for file in list(export.glob("adapter_*")):
        (export / "default").mkdir(exist_ok=True)
        file.rename(export / "default" / file.name)


class Job:
    def __init__(self, record: dict[str, Any], storage: Storage, options: ServerOptions) -> None:
        self.id: str = record["job_id"]
        self.record = record
        self.storage = storage
        self.options = options
        self.work = RequestTable(self.log)
        self.started = asyncio.Event()
        self.life: asyncio.Task[None] | None = None
        self.last_loss: float | None = None
        self._targets: dict[str, RunningSubJob] = {}

    @property
    def status(self) -> str:
        return str(self.record["status"])

    def log(self, line: str) -> None:
        self.storage.log(self.id, line)

    def set_status(self, status: str, **fields: Any) -> None:
        self.record |= {"status": status, "updated_at": timestamp(), **fields}
        for sub_job in self.record["sub_jobs"]:
            sub_job["status"] = status
        try:
            self.storage.save_job(self.record)
        except CheckpointError as error:
            if status == "initializing":  # without a record, a restart would lose the job's checkpoints
                raise
            logger.warning("Job %s is %s. %s", self.id, status, error)
        self.log(f"job {status} {fields.get('reason_details', '')}")

    def end(self, status: str, **fields: Any) -> None:
        if self.status in ACTIVE:
            self.set_status(status, **fields)
            if self.life is not None and self.life is not asyncio.current_task():
                self.life.cancel()
        self.started.set()

    async def live(self, plans: list[EnginePlan], idle_timeout_s: float) -> None:
        engines: list[OnPremTransport] = []
        try:
            for plan in plans:
                await self._start(plan, engines)
            extra = {
                "arctic_capabilities": next(iter(self._targets.values())).capabilities.model_dump(mode="json")
            }
            self.set_status("running", **({} if self.options.cortex_only else extra))
            self.started.set()
            self.work.last_active = time.monotonic()
            while self.work.pending or not 0 < idle_timeout_s < time.monotonic() - self.work.last_active:
                await asyncio.sleep(IDLE_CHECK_INTERVAL_S)
                self.work.drop_idle_uploads()
            self.end(
                "terminated", reason="idle_timeout", reason_details=f"idle for {idle_timeout_s:g} seconds"
            )
        except Exception as error:
            details = error_fields(error, "reason_details", typed=not self.options.cortex_only)
            self.end("failed", reason="sub_job_failed", **details)
        finally:
            self.work.close()
            self._targets.clear()
            for engine in engines:
                await engine.close()

    async def _start(self, plan: EnginePlan, engines: list[OnPremTransport]) -> None:
        config, sources = plan.config, {}
        for sub_job_id, sub_job in plan.sub_jobs.items():
            if (source := sub_job.source_checkpoint_info) and sub_job.job_type == "training":
                sources[sub_job_id] = source
            elif source:
                folder = self._checkpoint_path(source.source_job_id, source.checkpoint_id, "weights-only")
                adapter = next((file.parent for file in Path(folder).rglob(ADAPTER_CONFIG)), None)
                if adapter is None:
                    config = config.replace(model_name=folder)
                elif config.lora:
                    config = config.replace(lora=config.lora.replace(adapter_path=adapter))
                else:
                    raise CheckpointError(
                        "That checkpoint is a LoRA adapter, so the sampler needs a peft_config."
                    )
        engines.append(
            engine := (RayTransport if config.comm_protocol == "ray" else InProcessTransport)(config)
        )
        state = await engine.create_jobs()
        for sub_job_id, sub_job in plan.sub_jobs.items():
            self._targets[sub_job_id] = RunningSubJob(sub_job_id, sub_job, engine, state.capabilities)
        for sub_job_id, source in sources.items():
            await self.load(self._targets[sub_job_id], source.source_job_id, source.checkpoint_id, None)

    async def stalled_s(self) -> float:
        targets = list(self._targets.values()) if self.work.pending else []
        return min([await each.engine.stalled_s(each.id) for each in targets], default=math.inf)

    def require_running(self) -> None:
        if self.status != "running":
            raise HttpError(
                409, f"Job {self.id} is {self.status}. {self.record.get('reason_details', '')}".strip()
            )

    def target(self, job_type: str | None, sub_job_id: str | None = None) -> RunningSubJob:
        self.require_running()
        found = [
            target
            for target in self._targets.values()
            if job_type in (None, target.spec.job_type) and sub_job_id in (None, target.id)
        ]
        if len(found) != 1:
            raise HttpError(
                400, f"Name one {job_type or 'running'} sub-job by sub_job_id, among {list(self._targets)}."
            )
        return found[0]

    async def save(self, trainer: RunningSubJob, kind: str, label: str | None) -> dict[str, Any]:
        checkpoint_id = f"cp_{uuid.uuid4()}"
        folder = str(self.storage.checkpoint_files(self.id, checkpoint_id))
        op = ops.SaveCheckpoint(folder) if kind == "resumable" else ops.ExportHf(folder, adapter_only=True)
        writing = asyncio.ensure_future(trainer.send(op))
        try:
            saved = await asyncio.shield(writing)
            if self.options.cortex_only:
                _nest_adapter(Path(folder))
            record = {
                "checkpoint_id": checkpoint_id,
                "global_steps": saved.global_step,
                "checkpoint_type": kind,
            }
            record |= {
                "avg_loss": self.last_loss,
                "created_at": timestamp(),
                "n_gpus": trainer.spec.block.n_gpus,
            }
            self.storage.add_checkpoint(self.id, record | ({"label": label} if label else {}))
        except BaseException:
            # The trainer writes on when its job is cancelled, so its files can go only once it is done.
            await asyncio.gather(writing, return_exceptions=True)
            await asyncio.to_thread(self.storage.remove_files, self.id, checkpoint_id)
            raise
        place, tag = f"{self.id}/checkpoints/{checkpoint_id}/", f"global_step{saved.global_step}"
        return {
            "job_id": self.id,
            **({} if self.options.cortex_only else {"checkpoint_id": checkpoint_id}),
            "stage_path": place,
            "checkpoint_path": place,
            "checkpoint_tag": tag,
        }

    def _checkpoint_path(self, job_id: str, checkpoint_id: str, kind: str) -> str:
        try:
            found = self.storage.checkpoint(job_id, checkpoint_id)["checkpoint_type"]
        except HttpError as error:
            raise CheckpointError(f"{error} It was deleted, or is on another server.") from None
        if found != kind:
            raise CheckpointError(f"The checkpoint {checkpoint_id} is {found}, and this needs a {kind} one.")
        return str(self.storage.checkpoint_files(job_id, checkpoint_id))

    async def load(
        self, trainer: RunningSubJob, job_id: str, checkpoint_id: str, own_options: Any
    ) -> dict[str, Any]:
        """`own_options` come from our own client, which expects the sampler to follow."""
        path = self._checkpoint_path(job_id, checkpoint_id, "resumable")
        if own_options is None:
            block = trainer.spec.block
            assert isinstance(block, TrainingBlock)
            saved_on = self.storage.checkpoint(job_id, checkpoint_id).get("n_gpus", block.n_gpus)
            if self.options.cortex_only and block.load_optimizer_states and saved_on != block.n_gpus:
                raise CheckpointError(
                    f"The checkpoint is of {saved_on} GPUs. On {block.n_gpus}, it needs a job that was "
                    "created with load_optimizer_states false."
                )
            loaded = await trainer.engine.load_trainer_only(
                ops.LoadCheckpoint(path, not block.load_optimizer_states)
            )
        else:
            loaded = await trainer.send(ops.LoadCheckpoint(path, bool(own_options["weights_only"])))
        return {"job_id": self.id, "checkpoint_id": checkpoint_id, "global_steps": loaded.global_step}


class JobRegistry:
    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.storage = Storage(options.data_dir)
        self.jobs = {record["job_id"]: Job(record, self.storage, options) for record in self.storage.jobs()}
        for job in self.jobs.values():
            job.end("terminated", reason="server_restarted", reason_details="the server was restarted")

    @property
    def active(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.status in ACTIVE]

    def get(self, job_id: str) -> Job:
        if job_id not in self.jobs:
            raise HttpError(404, f"There is no job {job_id!r:.80}.", NO_SUCH_JOB)
        return self.jobs[job_id]

    def create(self, body: dict[str, Any]) -> Job:
        if "job_id" in body:
            raise HttpError(400, "The service chooses a job's id. Leave job_id out.")
        spec, job_id = JobSpec.parse(body), str(uuid.uuid4())
        plans = plan_engines(job_id, spec, self.options)
        if len(self.active) >= self.options.max_jobs:
            raise HttpError(
                400,
                f"This server runs {self.options.max_jobs} jobs at once. Cancel one, or raise --max-jobs.",
            )
        sub_jobs = [
            {"sub_job_id": sub_job_id, **sub_job.model_dump(mode="json", exclude_none=True)}
            for plan in plans
            for sub_job_id, sub_job in plan.sub_jobs.items()
        ]
        record: dict[str, Any] = {
            "job_id": job_id,
            "reason": "",
            "reason_details": "",
            "comment": spec.comment,
            "created_at": timestamp(),
            "hardware": spec.hardware,
        }
        record |= {
            "experiment_name": spec.experiment_name or "arctic",
            "idle_timeout_seconds": spec.idle_timeout_seconds,
        }
        job = Job(record | {"sub_jobs": sub_jobs}, self.storage, self.options)
        job.set_status("initializing")
        self.jobs[job_id] = job
        job.life = asyncio.create_task(job.live(plans, spec.idle_timeout_seconds))
        return job

    async def close(self) -> None:
        lives = [job.life for job in self.jobs.values() if job.life is not None]
        for job in self.active:
            job.end("terminated", reason="server_stopped", reason_details="the server was stopped")
        await asyncio.gather(*lives, return_exceptions=True)
        self.storage.close()
