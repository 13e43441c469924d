"""The ops of one model: the policy, the reference, or another that `config.models` names."""

import asyncio
import logging
import os
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from arctic_core.api.batch import Batch
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, Feature, JobHandles, Role, scoring_features
from arctic_core.api.linearize import LossFunction, linearize
from arctic_core.api.losses import Loss
from arctic_core.api.outputs import CANDIDATE_LOGPROBS, HEADS, TOP_K_OUTPUTS, checked_outputs, checked_top_k
from arctic_core.api.results import CheckpointResult, ForwardResult, LossResult, StepResult
from arctic_core.api.samples import Sample, checked_learning_rate, checked_samples, checked_temperature
from arctic_core.client.arguments import PathLike, checked_path, given_outputs
from arctic_core.client.ordering import Dispatcher
from arctic_core.errors import ArcticError, BackendError, DeadlineError, InputError, StateError
from arctic_core.futures import OpFuture
from arctic_core.ops import definitions as ops
from arctic_core.plugins import find_loss

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Model:
    """From `client.model(name)`. Its ops take their place in the client's one order."""

    def __init__(
        self,
        job: str,
        config: ArcticRLClientConfig,
        capabilities: Capabilities,
        jobs: JobHandles,
        dispatcher: Dispatcher,
        *,
        trained: bool,
    ) -> None:
        self.config = config
        self.capabilities = capabilities
        self.jobs = jobs
        self._job = job
        self._is_trained = trained
        self._dispatcher = dispatcher
        self._gradient_fault: Exception | None = None
        self._step_is_in_doubt = False
        self._unsaved_step: StepResult | None = None

    def _trainer(self, purpose: str) -> str:
        if not self._is_trained:
            raise StateError(f"{purpose} needs a model with trained=True, and {self._job!r} is frozen.")
        return self.jobs.require(self._job, purpose)

    def _outputs(self, names: Iterable[str] | None, entropy: bool) -> tuple[str, ...]:
        chosen = list(HEADS[self.config.head].outputs[:1] if names is None else names)
        return checked_outputs(chosen + ["entropy"] * entropy, self.config.head)

    def _features(self, temperature: float, outputs: tuple[str, ...], top_k: int = 0) -> set[Feature]:
        if (temperature != 1 or top_k) and self.config.head != "lm":
            raise InputError(
                f"A model with head={self.config.head!r} has no temperature or top_k. Leave them out."
            )
        return scoring_features(
            temperature,
            reference=not self._is_trained,
            entropy="entropy" in outputs,
            top_k=top_k,
            candidates=CANDIDATE_LOGPROBS in outputs,
        )

    def _scoring(
        self, rows: list[Sample], temperature: float, outputs: tuple[str, ...], top_k: int = 0
    ) -> ops.Forward:
        batch = Batch.for_outputs(rows, outputs)
        batch.check_candidates(self.capabilities.vocab_size)
        return ops.Forward(batch, temperature, outputs, top_k)

    def fwd_no_grad(
        self,
        samples: Iterable[Sample],
        temperature: float = 1.0,
        *,
        entropy: bool = False,
        outputs: Iterable[str] | None = None,
        top_k: int = 0,
    ) -> OpFuture[ForwardResult]:
        """The `outputs` at the unmasked tokens, by default the head's first.

        `entropy` adds that one, and `top_k` adds `top_token_ids` and `top_logprobs`.
        """
        job_id = self.jobs.require(self._job, f"fwd_no_grad(reference_model={not self._is_trained})")
        rows = checked_samples(samples, self.capabilities)
        top_k = checked_top_k("top_k", top_k, self.capabilities.vocab_size)
        op = self._scoring(rows, checked_temperature(temperature), self._outputs(outputs, entropy), top_k)
        self.capabilities.require(self._features(op.temperature, op.outputs, top_k))
        return self._dispatcher.ordered(lambda: self._forward(job_id, op))

    async def _forward(self, job_id: str, op: ops.Forward) -> ForwardResult:
        reply: Any = await self._dispatcher.send(job_id, op)
        # A transport may also answer with a pair of log-probs and entropies.
        columns = (
            dict(zip(("logprobs", "entropy"), reply, strict=True)) if isinstance(reply, tuple) else reply
        )
        names = (*op.outputs, *(TOP_K_OUTPUTS if op.top_k else ()))
        return ForwardResult({name: op.batch.spread(np.asarray(columns[name])) for name in names})

    def fwd_bwd(
        self,
        samples: Iterable[Sample],
        loss: str | Loss | LossFunction = "ppo",
        temperature: float = 1.0,
        *,
        entropy: bool = False,
        outputs: Iterable[str] | None = None,
        scores: ForwardResult | None = None,
    ) -> OpFuture[LossResult]:
        """Add the loss's gradient to what the next `step` applies.

        The last three are for a function. It gets the `outputs` after the samples, by default the head's
        first, and `entropy` adds that one. `scores` saves its forward pass: it is `fwd_no_grad`'s result
        for the same samples, temperature and weights.
        """
        job_id = self._trainer("fwd_bwd")
        rows = checked_samples(samples, self.capabilities)
        temperature = checked_temperature(temperature)
        chosen = find_loss(loss)() if isinstance(loss, str) else loss
        if isinstance(chosen, Loss):
            if entropy or scores or outputs is not None:
                raise InputError(
                    f"outputs=, entropy= and scores= are for a loss function, not for {chosen!r}."
                )
            op = ops.ForwardBackward(chosen.batch(rows), chosen, temperature)
            op.batch.check_candidates(self.capabilities.vocab_size)
            names = checked_outputs(chosen.required_outputs, self.config.head)
            self.capabilities.require(self._features(temperature, names) - {Feature.SCORING})
            return self._accumulate(job_id, lambda: self._dispatcher.send(job_id, op))
        if isinstance(chosen, type) or not callable(chosen):
            raise InputError(f"loss={loss!r} must be a name, a Loss object such as PPOLoss(), or a function.")

        scoring = self._scoring(rows, temperature, self._outputs(outputs, entropy))
        self.capabilities.require(self._features(temperature, scoring.outputs) - {Feature.SCORING})
        given = scores and given_outputs(scores, rows, scoring.outputs)

        async def through_function() -> LossResult:
            scored = given or await self._forward(job_id, scoring)
            result, batch, linear = await asyncio.to_thread(linearize, chosen, rows, scored.outputs)
            await self._dispatcher.send(job_id, ops.ForwardBackward(batch, linear, temperature))
            return result

        return self._accumulate(job_id, through_function)

    def _accumulate(self, job_id: str, work: Callable[[], Awaitable[LossResult]]) -> OpFuture[LossResult]:
        async def run() -> LossResult:
            try:
                if self._step_is_in_doubt:  # if it was not taken, its gradient must not join this one
                    await self._dispatcher.send(job_id, ops.DiscardGradients())
                    self._step_is_in_doubt = False
                return await work()
            except Exception as error:
                self._gradient_fault = error
                raise

        return self._dispatcher.ordered(run)

    def step(
        self, learning_rate: float | None = None, *, optimizer: Mapping[str, Any] | None = None
    ) -> OpFuture[StepResult]:
        """Clip and apply the gradient. For this step, the arguments replace the config's settings."""
        job_id = self._trainer("step")
        op = ops.Step(checked_learning_rate(learning_rate))
        if optimizer and (changed := self.config.optimizer.replace(**optimizer)) != self.config.optimizer:
            self.capabilities.require({Feature.STEP_OPTIMIZER})
            op = ops.Step(op.learning_rate, changed)

        async def run() -> StepResult:
            if (fault := self._gradient_fault) is not None:
                await self._dispatcher.send(job_id, ops.DiscardGradients())
                self._gradient_fault = None
                raise StateError(
                    f"No step was taken, because an earlier fwd_bwd failed: {fault} "
                    "The partial gradient is dropped; submit the whole batch again."
                ) from fault
            try:
                result = await self._dispatcher.send(job_id, op)
            except (BackendError, DeadlineError):
                self._step_is_in_doubt = True
                raise
            self._step_is_in_doubt, self._unsaved_step = False, result
            return result

        return self._dispatcher.ordered(run)

    def save_checkpoint(self, path: PathLike | None = None) -> OpFuture[CheckpointResult]:
        """Save into the folder `path`, or else into a new folder under `config.checkpoint_path`."""
        folder = None if path is None else checked_path(path)
        job_id = self._trainer("save_checkpoint")
        return self._dispatcher.ordered(lambda: self._save(job_id, folder), barrier=self._has_sampler)

    @property
    def _has_sampler(self) -> bool:
        return self._job == Role.TRAINING

    async def _save(self, job_id: str, folder: str | None) -> CheckpointResult:
        result = await self._dispatcher.send(job_id, ops.SaveCheckpoint(folder))
        self._unsaved_step = None
        return result

    async def _save_unsaved_steps(self) -> None:
        if self._unsaved_step is None:
            return
        step = self._unsaved_step.global_step
        # A save to a named folder prunes nothing, so it cannot cost the checkpoint from before a fault.
        root = self.config.checkpoint_path or "checkpoints"
        folder = checked_path(os.path.join(root, f"step_{step}-rescued-{uuid.uuid4().hex[:8]}"))
        try:
            saved = await self._save(self._trainer("save_checkpoint"), folder)
            logger.warning(
                "The run ends with an error. Step %d is saved in %s.", saved.global_step, saved.path
            )
        except ArcticError as error:
            logger.warning("The run ends with an error, and step %d could not be saved: %s", step, error)

    def load_checkpoint(
        self, path: PathLike | None = None, *, weights_only: bool = False
    ) -> OpFuture[CheckpointResult]:
        """Restore the model and its sampler from a checkpoint, or from the latest in a folder of them."""
        job_id = self._trainer("load_checkpoint")
        op = ops.LoadCheckpoint(None if path is None else checked_path(path), weights_only)

        async def run() -> CheckpointResult:
            result = await self._dispatcher.send(job_id, op)
            self._gradient_fault, self._step_is_in_doubt, self._unsaved_step = None, False, None
            return result

        return self._dispatcher.ordered(run, barrier=self._has_sampler)

    def delete_checkpoint(self, path: PathLike) -> OpFuture[None]:
        """Delete the checkpoint at `path`, wherever the backend keeps it. Other files in its folder stay."""
        self._trainer("delete_checkpoint")
        return self._submit(self._job, ops.DeleteCheckpoint(checked_path(path)))

    def export_hf(self, path: PathLike, *, adapter_only: bool = False) -> OpFuture[CheckpointResult]:
        """Write the model and tokenizer, or the LoRA adapter alone, to a new or empty folder."""
        if adapter_only and not self.config.lora:
            raise InputError("adapter_only=True needs a client with lora= set.")
        if adapter_only and self.config.head != "lm":
            raise InputError(
                f"An adapter alone would lack the {self.config.head} head. Export the whole model."
            )
        self._trainer("export_hf")
        return self._submit(
            self._job, ops.ExportHf(checked_path(path), adapter_only if self.config.lora else None)
        )

    def sleep(self) -> OpFuture[None]:
        """Move the model off its GPU. Like every job, it wakes by itself when it is next needed."""
        return self._submit(self._job, ops.Sleep())

    def wake(self) -> OpFuture[None]:
        return self._submit(self._job, ops.Wake())

    def _submit(self, job: str, op: ops.Operation[T], *, barrier: bool = False) -> OpFuture[T]:
        job_id = self.jobs.require(job, op.name)
        return self._dispatcher.ordered(lambda: self._dispatcher.send(job_id, op), barrier=barrier)

    def __reduce__(self) -> Any:
        raise StateError("A client cannot be pickled. Send reconnect_config() and create a client from it.")
