"""Every op on the documented Cortex API alone, with the gradient that our own engine would give."""

import asyncio
import base64
import math
import time
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from arctic_core.api.batch import Batch
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, JobHandles, scoring_features
from arctic_core.api.linearize import LINEAR_LOSS
from arctic_core.api.losses import Loss
from arctic_core.api.results import (
    CheckpointResult,
    Generation,
    LossResult,
    StepResult,
    SyncResult,
    WeightNorms,
    combine_losses,
)
from arctic_core.api.samples import Columns, Floats, Sample
from arctic_core.api.sampling_params import SequenceRequest
from arctic_core.api.validated import Settings
from arctic_core.errors import (
    BackendError,
    CheckpointError,
    OutcomeUnknownError,
    StateError,
    UnsupportedError,
)
from arctic_core.ops import definitions as ops
from arctic_core.transports.http.connection.rest import LostReplyError, RefusedError
from arctic_core.transports.http.cortex import payloads
from arctic_core.transports.http.dialect import Dialect
from arctic_core.transports.http.gathering import OpenCall
from arctic_core.transports.http.job import polling
from arctic_core.transports.http.job.remote_job import RESPONSE_OPTIONS, RemoteJob, WorkFailedError
from arctic_core.wire import frames

# Padded cells per request. A forward goes as base64 in 16 MiB of JSON, at 48 bytes a cell. A
# forward-backward may return 4 bytes a cell, and results near 108 MiB have arrived cut short.
MAX_FORWARD_CELLS, MAX_BACKWARD_CELLS = 1 << 18, 1 << 23
# With images, a forward leaves three quarters of its room to them. They go in half as many bytes as this.
MAX_FORWARD_IMAGE_BYTES = 16 << 20
# Log-probs from a sampler come as JSON of about 70 bytes a token, in a header of at most 64 MiB.
MAX_SAMPLER_TOKENS, MAX_ROWS = 1 << 19, 1 << 14
MAX_STEP_ATTEMPTS = 5
# Each open request needs polls of its own. Beyond a few, a call waits for company for a share of the time
# that one poll of each takes. Open requests then grow only with the root of the time that calls keep coming.
FEW_REQUESTS, WAIT_SHARE = 8, 0.25
WITHOUT_OPTIMIZER = "To load with a fresh optimizer, set cortex.training_config.load_optimizer_states=false."

_FILLER = Sample([0, 0], weights=[0, 0])


class ServiceQuirks(Settings):
    """How this service behaves where its documents are silent or disagree. The probes fill it in."""

    num_ranks: int
    loss_scale: float = 1.0
    """The factor on the loss that it reports. It says nothing of the gradient."""
    has_forward: bool = True
    loads_optimizer: bool = True


class CortexDialect(Dialect):
    def __init__(
        self,
        job: RemoteJob,
        jobs: JobHandles,
        config: ArcticRLClientConfig,
        limits: Capabilities,
        quirks: ServiceQuirks,
    ) -> None:
        super().__init__(job, jobs, config)
        self.capabilities = limits
        self.quirks = quirks
        # The service reports neither, so each is None until this client has seen it.
        self.global_step: int | None = None
        self.weight_version: int | None = None
        self.shared = True
        """Whether another client may sync the sampler."""
        self._has_gradient = False
        self._step_may_be_pending = False
        self._count_is_confirmed = False
        self._answered_at = -math.inf

    @property
    def generate_limits(self) -> tuple[int, int]:
        return MAX_SAMPLER_TOKENS, MAX_ROWS

    async def sample(self, job_id: str, payload: dict[str, Any], *, is_generation: bool = False) -> Any:
        return await self.job.run_frame(
            "/generate", payload, "generate", job_id, {"sub_job_id": job_id}, is_generation=is_generation
        )

    def kind_of_call(self, op: ops.Generate) -> int:
        """A request comes back whole, so calls whose limits are four times apart do not share one."""
        return max(row.max_tokens for row in op.sequences).bit_length() // 2

    def gathering_s(self, num_open_requests: int) -> float:
        return max(0, num_open_requests - FEW_REQUESTS) * polling.MIN_INTERVAL_S * WAIT_SHARE

    async def answer_calls(self, job_id: str, calls: list[OpenCall]) -> None:
        replies = iter(await self.generate_part(job_id, [row for call in calls for row in call.sequences]))
        self._answered_at = time.monotonic()
        for call in calls:
            own = list(islice(replies, len(call.sequences)))
            if not call.replies.done():
                call.replies.set_result(own)

    async def stalled_s(self) -> float:
        """The service shows nothing of a request before its end."""
        return time.monotonic() - self._answered_at

    async def generate_part(self, job_id: str, sequences: list[SequenceRequest]) -> list[Generation]:
        version = None if self.shared else self.weight_version
        result = await self.sample(job_id, payloads.generate_payload(sequences), is_generation=True)
        return payloads.generations(result, sequences, version)

    async def forward(self, job_id: str, op: ops.Forward) -> Columns:
        scored = []
        if job_id == self.jobs.training:
            self.capabilities.require(scoring_features(1, top_k=op.top_k))
            max_cells = MAX_FORWARD_CELLS // (4 if op.batch.images else 1)
            parts = op.batch.parts(max_cells, MAX_ROWS, padded=True, max_image_bytes=MAX_FORWARD_IMAGE_BYTES)
            for part, targets in parts:
                scored.append(({"logprobs": await self._score(part, op.temperature)}, targets))
        else:
            for part, targets in op.batch.parts(MAX_SAMPLER_TOKENS // (1 + op.top_k), MAX_ROWS, padded=False):
                result = await self.sample(job_id, payloads.scoring_payload(part, op.top_k))
                scored.append((payloads.prompt_outputs(result, part, op.top_k), targets))
        return op.gather(scored)

    async def _score(self, batch: Batch, temperature: float) -> Floats:
        padded = payloads.Padded(batch, self.quirks.num_ranks)
        if not self.quirks.has_forward:
            # Zero weights add nothing to the gradient, and some versions return the log-probs.
            unweighted = replace(batch, fields={"weights": np.zeros(batch.num_targets, np.float32)})
            result = await self.grpo(unweighted, LINEAR_LOSS, temperature)
            return padded.read_targets((result.get("post_process_outputs") or {}).get("logprobs", ()))
        frame = b"".join(frames.encode(padded.forward_payload(temperature), RESPONSE_OPTIONS))
        payload = {
            "payload_b64": base64.b64encode(frame).decode(),
            "content_type": "application/octet-stream",
        }
        result = await self._operation("forward", self.jobs.training, payload)
        return padded.read_targets(result.get("logprobs", ()))

    async def _operation(self, name: str, job_id: str | None, payload: dict[str, Any]) -> Any:
        job_type = "training" if job_id == self.jobs.training else "sampling"
        body = {"operation_type": name, "sub_job_id": job_id, "sub_job_type": job_type, "payload": payload}
        return await self.job.run("/operation", body)

    async def grpo(self, batch: Batch, loss: Loss, temperature: float) -> Any:
        ranks = self.quirks.num_ranks
        payload = await asyncio.to_thread(payloads.grpo_payload, batch, loss, temperature, ranks)
        return await self.job.run_frame("/forward-backward", payload, "fwd-bwd", "fwd-bwd")

    def runs_there(self, loss: Loss, batch: Batch) -> bool:
        return payloads.fits_grpo(loss, batch)

    async def backward(self, job_id: str, op: ops.ForwardBackward) -> LossResult:
        self._has_gradient = True
        parts = [part for part, _ in op.batch.parts(MAX_BACKWARD_CELLS, MAX_ROWS, padded=True)]
        if not parts:
            await self._add_zero_gradient()
            return LossResult(0.0, {"num_targets": 0.0})
        results = [await self.grpo(part, op.loss, op.temperature) for part in parts]
        scale = self.quirks.loss_scale
        return combine_losses(
            [
                payloads.loss_result(result, op.loss, part, scale)
                for result, part in zip(results, parts, strict=True)
            ]
        )

    async def _add_zero_gradient(self) -> None:
        await self.grpo(LINEAR_LOSS.batch([_FILLER]), LINEAR_LOSS, 1.0)

    async def weight_norm(self, job_id: str, op: ops.WeightNorm) -> WeightNorms:
        raise UnsupportedError(
            "Cortex Training does not show its weights. To check a sync, compare the log-probs of "
            "generate with those of fwd_no_grad."
        )

    async def sleep(self, job_id: str, op: ops.Sleep | ops.Wake) -> None:
        """Each job has GPUs of its own, so there is nothing to free."""

    wake = sleep

    async def empty_cache(self, job_id: str, op: ops.EmptyCache) -> None:
        if job_id == self.jobs.sampling:
            await self._reset_prefix_cache()

    async def _reset_prefix_cache(self) -> None:
        await self._operation("reset-prefix-cache", self.jobs.sampling, {"drain": True, "timeout_s": 30.0})

    async def sync_weights(self, job_id: str, op: ops.SyncWeights) -> SyncResult:
        route = {"source_sub_job_id": self.jobs.training, "target_sub_job_ids": [self.jobs.sampling]}
        adapter_only = {"weight_format": "lora"} if self.config.lora else {}
        await self._operation("weight-sync", self.jobs.training, route | adapter_only)
        await self._reset_prefix_cache()  # older servers keep keys that the old weights made
        self.weight_version = self.global_step
        return SyncResult(self.weight_version)

    async def _count_steps(self) -> int:
        """Only a checkpoint tells. It waits its turn behind any step that the service has taken in."""
        evidence = await self.checkpoints.create()
        await self.checkpoints.discard(evidence)
        return evidence.global_step

    async def step(self, job_id: str, op: ops.Step) -> StepResult:
        if not (self._has_gradient or self.shared):
            raise StateError("There is no gradient to apply. Call fwd_bwd before each step.")
        if self._step_may_be_pending and self.global_step is None:
            raise OutcomeUnknownError(
                "An earlier step may or may not have been taken. Load a checkpoint before training on."
            )
        await self.job.settle()
        schedule, rate = self.config.optimizer, op.learning_rate
        if rate is None:
            if self.global_step is None and (schedule.warmup_steps or schedule.schedule != "constant"):
                self.global_step = await self._count_steps()
            rate = schedule.learning_rate(self.global_step or 0)
        before, self.global_step = self.global_step, None
        try:
            result = await self._step_once(rate, before)
        except (WorkFailedError, RefusedError):
            self.global_step = before
            raise
        except BaseException:
            self._step_may_be_pending = True
            raise
        skipped = payloads.number(result, "update_successful") == 0
        after = int(payloads.number(result, "global_steps") or 0) + self.checkpoints.step_offset
        # Another client may have stepped, so on a shared job only a lost step makes the count suspect.
        is_checked = self._step_may_be_pending or (self._count_is_confirmed and not self.shared)
        if is_checked and before is not None and after not in (before + 1, before + 1 - skipped):
            self._step_may_be_pending = True
            raise OutcomeUnknownError(
                f"The service went from step {before} to {after}: an earlier step or load seems to have "
                "arrived late. Load a checkpoint before training on."
            )
        self.global_step, self._has_gradient, self._count_is_confirmed = after, False, True
        norm = payloads.number(result, "grad_norm")
        return StepResult(math.nan if norm is None else norm, after, rate, skipped)

    async def _step_once(self, rate: float, before: int | None) -> Any:
        """`/step` has no request key, so it is sent again only once its count shows that it was not taken."""
        for _ in range(MAX_STEP_ATTEMPTS):
            try:
                submitted = await self.job.post("/step", {"learning_rate": rate}, resend=False)
            except LostReplyError as error:
                cause = str(error)
            else:
                try:
                    return await self.job.collect(submitted, "step")
                except WorkFailedError:
                    raise
                except BackendError as error:  # it was taken in, but its end was never seen
                    cause = str(error)
                    break
            try:
                found = None if before is None else await self._count_steps()
            except BackendError as error:
                found, cause = None, str(error)
            if before is not None and found == before + 1:
                return {"global_steps": found - self.checkpoints.step_offset}
            if before is None or found != before:
                break
            self._step_may_be_pending = True
        raise OutcomeUnknownError(
            f"Outcome unknown: the reply to a step on job {self.job.id} was lost, and its count does not "
            f"show whether it was taken. Load a checkpoint before training on. ({cause})"
        )

    async def _flush_gradient(self) -> None:
        """The API can drop a gradient only by stepping, which disturbs Adam, so a load must follow."""
        await self._add_zero_gradient()
        was_pending, self._step_may_be_pending = self._step_may_be_pending, True
        with suppress(WorkFailedError):  # as when the service itself refuses a partial gradient
            await self.job.collect(await self.job.post("/step", {"learning_rate": 0.0}, resend=False), "step")
        self._step_may_be_pending = was_pending

    async def discard_gradients(self, job_id: str, op: ops.DiscardGradients) -> None:
        if self._has_gradient or self.shared:
            if not self.quirks.loads_optimizer:
                raise StateError(
                    "A fwd_bwd has failed, and this job cannot drop its partial gradient without losing the "
                    "optimizer's state. Load a checkpoint before training on."
                )
            await self.job.settle()
            before = await self.checkpoints.create()
            try:
                await self._flush_gradient()
            finally:
                await self.checkpoints.restore(before)
            await self.checkpoints.discard(before)
            self.global_step, self._has_gradient, self._count_is_confirmed = before.global_step, False, True

    async def load_checkpoint(self, job_id: str, op: ops.LoadCheckpoint) -> CheckpointResult:
        if op.weights_only and self.quirks.loads_optimizer:
            raise UnsupportedError(
                f"This job on Cortex Training cannot load weights alone. {WITHOUT_OPTIMIZER}"
            )
        entry = self.checkpoints.find(op.path)
        pointer, num_gpus = entry.record, self.config.training_gpus
        if self.quirks.loads_optimizer and pointer.num_training_gpus not in (None, num_gpus):
            raise CheckpointError(
                f"The checkpoint in {entry.folder} was saved on {pointer.num_training_gpus} training GPUs, "
                f"and Cortex Training cannot load its optimizer on {num_gpus}. Use as many as it did. "
                + WITHOUT_OPTIMIZER
            )
        await self.job.settle()
        await self.checkpoints.load(entry, weights_only=op.weights_only)
        if self._has_gradient:  # whether a load clears it is not documented
            await self._flush_gradient()
            await self.checkpoints.restore(pointer)
            self._has_gradient = False
        self.global_step = 0 if op.weights_only else pointer.global_step
        self.checkpoints.step_offset = pointer.step_offset
        if not self.quirks.loads_optimizer:  # nor is where the service then counts from
            self.checkpoints.step_offset += self.global_step - await self._count_steps()
        if self.jobs.sampling:
            await self.sync_weights(job_id, ops.SyncWeights())
        return CheckpointResult(str(entry.folder), self.global_step)

    async def keep_alive(self) -> None:
        # What the service counts as activity is not documented, so this is real work.
        job_id = self.jobs.log_prob or self.jobs.sampling
        if job_id is not None:
            await self.sample(job_id, {"prompts": [[0]], "sampling_params": {"max_tokens": 1, "seed": 0}})
        elif self.quirks.has_forward:
            await self._score(Batch.of([_FILLER]), 1.0)
        else:
            await self._add_zero_gradient()
