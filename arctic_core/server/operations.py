"""What each data route does. A function here checks its input, then returns the work to run."""

import asyncio
import base64
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from arctic_core.api.batch import Batch
from arctic_core.api.jobs import Feature, Role
from arctic_core.api.outputs import checked_outputs
from arctic_core.api.samples import checked_learning_rate
from arctic_core.errors import InputError
from arctic_core.ops import definitions as ops
from arctic_core.ops.definitions import Op
from arctic_core.server import cortex_sampling, cortex_training
from arctic_core.server.job_registry import ACTIVE, Job, RunningSubJob
from arctic_core.server.options import HttpError
from arctic_core.server.request_table import Framed, Work
from arctic_core.server.separate_calls import separate_calls
from arctic_core.wire import frames, native

Run = Callable[[Work], Awaitable[Any]]

MAX_LABEL_LENGTH = 128
# Any other op that has begun cannot be stopped, and must not be reported as if it had been.
STOPPABLE = {"generate-stream", Op.GENERATE, Op.FORWARD, Op.FORWARD_BACKWARD}


def _finite(value: float) -> float | str:
    """JSON has no such numbers, so they go as text, as in the service's protobuf JSON."""
    return value if math.isfinite(value) else "NaN" if math.isnan(value) else "Infinity"


def _rows(payload: Mapping[str, Any], trainer: RunningSubJob) -> cortex_training.Rows:
    block = trainer.spec.block
    limits = trainer.capabilities.replace(max_seq_len=block.max_seq_len)
    return cortex_training.Rows.of(payload["kwargs"], limits, block.n_gpus)


async def forward_backward(job: Job, payload: Mapping[str, Any], sub_job_id: str | None) -> Run:
    trainer = job.target("training", sub_job_id)
    rows = _rows(payload, trainer)
    batch, loss = cortex_training.training_batch(payload, rows, trainer.spec.block.n_gpus)

    async def run(_: Work) -> Framed:
        result = await trainer.send(ops.ForwardBackward(batch, loss, rows.temperature))
        job.last_loss = result.loss if math.isfinite(result.loss) else None
        metrics = {name: value for name, value in result.metrics.items() if not name.startswith("num_")}
        return Framed(
            {"job_id": job.id, "avg_loss": result.loss, "metrics": metrics, "post_process_outputs": {}}
        )

    return run


async def forward(job: Job, payload: Mapping[str, Any], sub_job_id: str | None) -> Run:
    trainer = job.target("training", sub_job_id)
    rows = _rows(payload, trainer)
    batch = Batch.of(rows.samples(rows.labelled, {}))

    async def run(_: Work) -> Framed:
        scores = await trainer.send(ops.Forward(batch, rows.temperature, ("logprobs",)))
        return Framed({"job_id": job.id, "logprobs": rows.pad(scores["logprobs"])})

    return run


async def generate(job: Job, payload: Mapping[str, Any], sub_job_id: str | None) -> Run:
    sampler = job.target("sampling", sub_job_id)
    prompts = await cortex_sampling.read_prompts(payload, sampler)

    async def run(_: Work) -> Framed:
        return Framed({"job_id": job.id, "results": await cortex_sampling.generate(prompts, sampler)})

    return run


async def generate_stream(job: Job, payload: Mapping[str, Any], sub_job_id: str | None) -> tuple[Run, int]:
    sampler = job.target("sampling", sub_job_id)
    prompts = await cortex_sampling.read_prompts(payload, sampler)

    async def run(work: Work) -> dict[str, Any]:
        async def one(index: int) -> None:
            (result,) = await cortex_sampling.generate([prompts[index]], sampler)
            result = {
                key: each.build() if isinstance(each, frames.Lazy) else each for key, each in result.items()
            }
            work.stream.append({"type": "result", "index": index, "result": result})

        await asyncio.gather(*map(one, range(len(prompts))))
        work.stream.append({"type": "done", "completed": len(prompts), "failed": 0})
        return {}

    return run, len(prompts)


async def arctic(job: Job, payload: Mapping[str, Any], _: str | None) -> Run:
    target, op = job.target(None, str(payload["sub_job_id"])), Op(payload["op"])
    if target.role not in ops.OPERATIONS[op].roles:
        raise InputError(f"A {target.role} job does not take {op} on this route.")
    if op in (Op.SYNC_WEIGHTS, Op.WEIGHT_NORM):
        target.engine.jobs.require(Role.SAMPLING, op)
    operation = native.unpack_body(op, payload["body"], target.capabilities)
    if isinstance(operation, ops.Forward | ops.ForwardBackward):
        wanted = operation.outputs if isinstance(operation, ops.Forward) else operation.loss.required_outputs
        checked_outputs(wanted, target.engine.config.head)
    if (
        isinstance(operation, ops.Forward)
        and operation.batch.num_targets * operation.top_k > native.MAX_REQUEST_TOKENS
    ):
        raise InputError(f"A request may ask for {native.MAX_REQUEST_TOKENS} top-k log-probs.")
    if isinstance(operation, ops.Generate):
        for params in {row.params for row in operation.sequences}:
            target.capabilities.require(params.features)
        return separate_calls(job, target, operation, payload["call_sizes"])
    if isinstance(operation, ops.SyncWeights) and operation.in_flight:
        target.capabilities.require({Feature.IN_FLIGHT_SYNC})

    async def run(_: Work) -> Framed:
        return Framed({"value": native.pack_result(op, await target.send(operation))})

    return run


def step(job: Job, body: Mapping[str, Any]) -> Run:
    trainer, rate = job.target("training"), checked_learning_rate(body.get("learning_rate"))

    async def run(_: Work) -> dict[str, Any]:
        result = await trainer.send(ops.Step(rate))
        metrics = {"grad_norm": _finite(result.grad_norm), "update_successful": not result.skipped}
        return {"global_steps": result.global_step, "last_lr": result.learning_rate, "metrics": metrics}

    return run


def save(job: Job, body: Mapping[str, Any]) -> Run:
    trainer, kind = job.target("training"), body.get("checkpoint_type") or "resumable"
    if kind not in ("resumable", "weights-only"):
        raise InputError(f"checkpoint_type={kind!r:.60} must be 'resumable' or 'weights-only'.")
    own_options = {} if job.options.cortex_only else body.get("arctic_options", {})
    label = str(own_options.get("label", ""))[:MAX_LABEL_LENGTH]
    return lambda _: job.save(trainer, kind, label)


def load(job: Job, body: Mapping[str, Any]) -> Run:
    named = body.get("target_sub_job_id")
    trainer = job.target(None if named else "training", named)
    if trainer.role is not Role.TRAINING:
        raise HttpError(501, "Only a training sub-job can load a checkpoint.")
    own_options = None if job.options.cortex_only else body.get("arctic_options")
    source, checkpoint_id = body.get("source_job_id") or job.id, body["checkpoint_id"]
    return lambda _: job.load(trainer, source, checkpoint_id, own_options)


def _weight_sync(job: Job, payload: Mapping[str, Any]) -> Run:
    trainer = job.target("training", payload["source_sub_job_id"])
    samplers = [job.target("sampling", name) for name in payload["target_sub_job_ids"]]
    if not samplers or any(sampler.engine is not trainer.engine for sampler in samplers):
        raise InputError(
            "This server syncs only to the first sampler with the trainer's model, dtype and peft_config."
        )
    formats = ("lora",) if trainer.engine.config.lora else ("vllm", "hf")
    if payload.get("weight_format", "vllm") not in formats:
        raise InputError(f"This trainer syncs with weight_format {' or '.join(map(repr, formats))}.")

    async def run(_: Work) -> dict[str, Any]:
        await trainer.send(ops.SyncWeights())
        return {"job_id": job.id, "status": "ok"}

    return run


def _check_log_request(job: Job, sub_job_id: str | None, job_type: str | None) -> None:
    if job.status not in ACTIVE:
        raise HttpError(410, f"Job {job.id} is {job.status}. Its log is log.txt in the server's data folder.")
    sub_jobs = job.record["sub_jobs"]
    if (
        sum(
            sub_job_id in (None, each["sub_job_id"]) and job_type in (None, each["job_type"])
            for each in sub_jobs
        )
        != 1
    ):
        raise HttpError(400, f"Name one sub-job among {[each['sub_job_id'] for each in sub_jobs]}.")


async def operation(job: Job, body: Mapping[str, Any]) -> Run | dict[str, Any]:
    """The work to run, or the answer itself for an operation that the service answers inline."""
    name, payload, sub_job_id = body["operation_type"], body.get("payload") or {}, body.get("sub_job_id")
    if name == "tail-logs":
        if job.options.cortex_only:
            _check_log_request(job, sub_job_id, body.get("sub_job_type"))
        offset, max_lines = int(payload.get("cursor") or 0), int(payload.get("max_lines") or 1000)
        return job.storage.tail_log(job.id, max(0, offset), max(1, max_lines))
    job.require_running()
    match name:
        case "forward":
            value, _ = frames.decode(base64.b64decode(payload["payload_b64"], validate=True), bounded=True)
            return await forward(job, value, sub_job_id)
        case "weight-sync":
            return _weight_sync(job, payload)
        case "reset-prefix-cache":
            job.target("sampling", sub_job_id)
            return {"status": "ok"}  # a sync drops it anyway, and until then it cannot change a result
        case "cancel-request":
            work = job.work.get(payload["request_id"])
            if "calls" in payload:
                for index in payload["calls"] if work.calls else ():
                    work.calls[index].cancel()
                return {"request_id": work.id}
            return {"request_id": work.id, "cancelled": work.name in STOPPABLE and work.task.cancel()}
    raise InputError(f"This server has no operation {name!r:.60}.")
