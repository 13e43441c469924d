"""The client: checks each op's input, then lowers it to requests."""

import asyncio
import atexit
import logging
import os
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from numpy.typing import ArrayLike

from arctic_core.api.batch import Batch
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, Feature, JobHandles, Role, ServerState, scoring_features
from arctic_core.api.linearize import LossFunction, linearize
from arctic_core.api.losses import Loss
from arctic_core.api.results import (
    CheckpointResult,
    ForwardResult,
    Generation,
    LossResult,
    StepResult,
    SyncResult,
    WeightNorms,
)
from arctic_core.api.samples import (
    Floats,
    Sample,
    checked_learning_rate,
    checked_samples,
    checked_temperature,
)
from arctic_core.api.sampling_params import SamplingParams, sequence_requests
from arctic_core.api.transport import Op, Transport
from arctic_core.client.arguments import PathLike, checked_path, completion_samples, score_columns
from arctic_core.client.ordering import Dispatcher
from arctic_core.errors import ArcticError, BackendError, DeadlineError, InputError, StateError
from arctic_core.futures import OpFuture, spawn
from arctic_core.plugins import find_loss

logger = logging.getLogger(__name__)


class ArcticRLClient:
    """Made by `create_arctic_rl_client`.

    Bad input raises at the call and changes nothing. Otherwise every op returns an `OpFuture` at once,
    and ops take effect in the order submitted.
    """

    def __init__(
        self,
        config: ArcticRLClientConfig,
        transport: Transport,
        state: ServerState,
        *,
        owns_jobs: bool = True,
    ) -> None:
        self._owns_jobs = owns_jobs
        self.config = config
        self.jobs: JobHandles = state.jobs
        self.capabilities: Capabilities = state.capabilities
        self._state = state
        self._transport = transport
        self._dispatcher = Dispatcher(transport)
        self._gradient_fault: Exception | None = None
        self._step_is_in_doubt = False
        self._unsaved_step: StepResult | None = None
        self._process_id = os.getpid()
        atexit.register(self._abandon)

    def generate(
        self, prompts: Iterable[ArrayLike], sampling_params: SamplingParams | Mapping[str, Any] | None = None
    ) -> OpFuture[list[Generation]]:
        """Sample `n` replies to each prompt from the last synced weights, in prompt order."""
        job_id = self.jobs.require(Role.SAMPLING, "generate")
        params = SamplingParams.parse(sampling_params)
        self.capabilities.require(params.features)
        sequences = sequence_requests(prompts, params, self.capabilities)
        return self._dispatcher.generate(job_id, sequences)

    def fwd_no_grad(
        self,
        samples: Iterable[Sample],
        temperature: float = 1.0,
        reference_model: bool = False,
        *,
        entropy: bool = False,
    ) -> OpFuture[ForwardResult]:
        """Log-probs of the unmasked tokens, under the policy or the frozen reference model."""
        role = Role.LOG_PROB if reference_model else Role.TRAINING
        job_id = self.jobs.require(role, f"fwd_no_grad(reference_model={reference_model})")
        batch = Batch.of(checked_samples(samples, self.capabilities))
        temperature = checked_temperature(temperature)
        self.capabilities.require(scoring_features(temperature, reference=reference_model, entropy=entropy))
        return self._dispatcher.ordered(lambda: self._forward(job_id, batch, temperature, entropy))

    def log_probs(
        self, prompts: Iterable[ArrayLike], completions: Iterable[ArrayLike], temperature: float = 1.0
    ) -> OpFuture[list[Floats]]:
        """The reference model's log-prob of each token of each completion, given its prompt."""
        job_id = self.jobs.require(Role.LOG_PROB, "log_probs")
        samples = checked_samples(completion_samples(prompts, completions), self.capabilities)
        temperature = checked_temperature(temperature)
        self.capabilities.require(scoring_features(temperature, reference=True))

        async def run() -> list[Floats]:
            scored = await self._forward(job_id, Batch.of(samples), temperature)
            return [row[sample.loss_mask] for row, sample in zip(scored.logprobs, samples, strict=True)]

        return self._dispatcher.ordered(run)

    async def _forward(
        self, job_id: str, batch: Batch, temperature: float, entropy: bool = False
    ) -> ForwardResult:
        logprobs, entropies = await self._dispatcher.send(
            Op.FORWARD, job_id, batch=batch, temperature=temperature, entropy=entropy
        )
        return ForwardResult(batch.spread(logprobs), batch.spread(entropies) if entropy else None)

    def fwd_bwd(
        self,
        samples: Iterable[Sample],
        loss: str | Loss | LossFunction = "ppo",
        temperature: float = 1.0,
        *,
        entropy: bool = False,
        scores: ForwardResult | None = None,
    ) -> OpFuture[LossResult]:
        """Add the loss's gradient to what the next `step` applies.

        The last two are for a function. `entropy` gives it the entropies as a third argument. `scores`
        saves its forward pass: it is `fwd_no_grad`'s result for the same samples, temperature and weights.
        """
        job_id = self.jobs.require(Role.TRAINING, "fwd_bwd")
        rows = checked_samples(samples, self.capabilities)
        temperature = checked_temperature(temperature)
        chosen = find_loss(loss)() if isinstance(loss, str) else loss
        if isinstance(chosen, Loss):
            if entropy or scores:
                raise InputError(f"entropy= and scores= are for a loss function, not for {chosen!r}.")
            entropy = chosen.needs_entropy
        self.capabilities.require(scoring_features(temperature, entropy=entropy) - {Feature.SCORING})

        def backward(batch: Batch, loss: Loss) -> Awaitable[LossResult]:
            body = {"batch": batch, "loss": loss, "temperature": temperature}
            return self._dispatcher.send(Op.FORWARD_BACKWARD, job_id, **body)

        if isinstance(chosen, Loss):
            batch = chosen.batch(rows)
            return self._accumulate(lambda: backward(batch, chosen))
        if isinstance(chosen, type) or not callable(chosen):
            raise InputError(f"loss={loss!r} must be a name, a Loss object such as PPOLoss(), or a function.")

        if scores is not None:
            score_columns(scores, rows, entropy)

        async def through_function() -> LossResult:
            scored = scores or await self._forward(job_id, Batch.of(rows), temperature, entropy)
            columns = score_columns(scored, rows, entropy)
            result, batch, linear = await asyncio.to_thread(linearize, chosen, rows, columns)
            await backward(batch, linear)
            return result

        return self._accumulate(through_function)

    def _accumulate(self, work: Callable[[], Awaitable[LossResult]]) -> OpFuture[LossResult]:
        async def run() -> LossResult:
            try:
                if self._step_is_in_doubt:  # if it was not taken, its gradient must not join this one
                    await self._dispatcher.send(Op.DISCARD_GRADIENTS, self.jobs.require(Role.TRAINING))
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
        job_id = self.jobs.require(Role.TRAINING, "step")
        body: dict[str, Any] = {"learning_rate": checked_learning_rate(learning_rate)}
        if optimizer and (changed := self.config.optimizer.replace(**optimizer)) != self.config.optimizer:
            self.capabilities.require({Feature.STEP_OPTIMIZER})
            body["optimizer"] = changed

        async def run() -> StepResult:
            if (fault := self._gradient_fault) is not None:
                await self._dispatcher.send(Op.DISCARD_GRADIENTS, job_id)
                self._gradient_fault = None
                raise StateError(
                    f"No step was taken, because an earlier fwd_bwd failed: {fault} "
                    "The partial gradient is dropped; submit the whole batch again."
                ) from fault
            try:
                result: StepResult = await self._dispatcher.send(Op.STEP, job_id, **body)
            except (BackendError, DeadlineError):
                self._step_is_in_doubt = True
                raise
            self._step_is_in_doubt, self._unsaved_step = False, result
            return result

        return self._dispatcher.ordered(run)

    def sync_weights(self) -> OpFuture[SyncResult]:
        """Give the sampler the trainer's weights. Running generations finish on the old ones first."""
        self.jobs.require(Role.SAMPLING, "sync_weights")
        return self._submit(Op.SYNC_WEIGHTS, Role.TRAINING, barrier=True)

    def weight_norm(self) -> OpFuture[WeightNorms]:
        """Compare the sampler's weights with the trainer's, tensor by tensor."""
        self.jobs.require(Role.SAMPLING, "weight_norm")
        return self._submit(Op.WEIGHT_NORM, Role.TRAINING)

    def save_checkpoint(self, path: PathLike | None = None) -> OpFuture[CheckpointResult]:
        """Save into the folder `path`, or else into a new folder under `config.checkpoint_path`."""
        folder = None if path is None else checked_path(path)
        job_id = self.jobs.require(Role.TRAINING, Op.SAVE_CHECKPOINT)
        return self._dispatcher.ordered(lambda: self._save(job_id, folder), barrier=True)

    async def _save(self, job_id: str, folder: str | None) -> CheckpointResult:
        result: CheckpointResult = await self._dispatcher.send(Op.SAVE_CHECKPOINT, job_id, path=folder)
        self._unsaved_step = None
        return result

    def load_checkpoint(
        self, path: PathLike | None = None, *, weights_only: bool = False
    ) -> OpFuture[CheckpointResult]:
        """Restore trainer and sampler from a checkpoint, or from the latest one in a folder of them."""
        job_id = self.jobs.require(Role.TRAINING, "load_checkpoint")
        folder = None if path is None else checked_path(path)

        async def run() -> CheckpointResult:
            result: CheckpointResult = await self._dispatcher.send(
                Op.LOAD_CHECKPOINT, job_id, path=folder, weights_only=weights_only
            )
            self._gradient_fault, self._step_is_in_doubt, self._unsaved_step = None, False, None
            return result

        return self._dispatcher.ordered(run, barrier=True)

    def delete_checkpoint(self, path: PathLike) -> OpFuture[None]:
        """Delete the checkpoint at `path`, wherever the backend keeps it. Other files in its folder stay."""
        return self._submit(Op.DELETE_CHECKPOINT, Role.TRAINING, path=checked_path(path))

    def export_hf(self, path: PathLike, *, adapter_only: bool = False) -> OpFuture[CheckpointResult]:
        """Write the model and tokenizer, or the LoRA adapter alone, to a new or empty folder."""
        if adapter_only and not self.config.lora:
            raise InputError("adapter_only=True needs a client with lora= set.")
        options: dict[str, Any] = {"adapter_only": adapter_only} if self.config.lora else {}
        return self._submit(Op.EXPORT_HF, Role.TRAINING, path=checked_path(path), **options)

    def reset_prefix_cache(self) -> OpFuture[None]:
        """Wait for running generations, then free the sampler's cache."""
        return self._submit(Op.EMPTY_CACHE, Role.SAMPLING, barrier=True)

    def empty_training_cache(self) -> OpFuture[None]:
        """Return the trainer's unused memory. Accumulated gradients stay."""
        return self._submit(Op.EMPTY_CACHE, Role.TRAINING)

    def sleep_inference(self) -> OpFuture[None]:
        """Move the sampler off its GPU. Like every role, it wakes by itself when it is next needed."""
        return self._submit(Op.SLEEP, Role.SAMPLING, barrier=True)

    def wake_inference(self) -> OpFuture[None]:
        return self._submit(Op.WAKE, Role.SAMPLING, barrier=True)

    def sleep_training(self) -> OpFuture[None]:
        return self._submit(Op.SLEEP, Role.TRAINING)

    def wake_training(self) -> OpFuture[None]:
        return self._submit(Op.WAKE, Role.TRAINING)

    def sleep_log_prob(self) -> OpFuture[None]:
        return self._submit(Op.SLEEP, Role.LOG_PROB)

    def wake_log_prob(self) -> OpFuture[None]:
        return self._submit(Op.WAKE, Role.LOG_PROB)

    def _submit(self, op: Op, role: Role, *, barrier: bool = False, **body: Any) -> OpFuture[Any]:
        job_id = self.jobs.require(role, op)
        return self._dispatcher.ordered(lambda: self._dispatcher.send(op, job_id, **body), barrier=barrier)

    def get_server_state(self) -> ServerState:
        """A picklable description of the jobs, for `create_arctic_rl_client` in another process."""
        self._dispatcher.check_open()
        spawn(self._transport.allow_attach()).result()
        return self._state

    def reconnect_config(self) -> ArcticRLClientConfig:
        """A picklable config that attaches to this client's jobs instead of creating new ones."""
        return self.config.replace(attach_to=self.get_server_state())

    def shutdown(self) -> None:
        """Let submitted ops finish, then release the jobs if this client created them."""
        self._dispatcher.close().result()
        atexit.unregister(self._abandon)

    def _abandon(self) -> None:
        if os.getpid() == self._process_id:  # a forked child does not own the jobs
            spawn(self._dispatcher.abort())
            self.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._abandon()
            return
        try:
            if isinstance(error, Exception) and self._owns_jobs and os.getpid() == self._process_id:
                with suppress(StateError):  # it was shut down inside the block
                    self._dispatcher.ordered(self._save_unsaved_steps, barrier=True).result()
        except KeyboardInterrupt:
            self._abandon()
            raise
        self.shutdown()

    async def _save_unsaved_steps(self) -> None:
        if self._unsaved_step is None:
            return
        step = self._unsaved_step.global_step
        # A save to a named folder prunes nothing, so it cannot cost the checkpoint from before a fault.
        root = self.config.checkpoint_path or "checkpoints"
        folder = checked_path(os.path.join(root, f"step_{step}-rescued-{uuid.uuid4().hex[:8]}"))
        try:
            saved = await self._save(self.jobs.require(Role.TRAINING), folder)
            logger.warning(
                "The run ends with an error. Step %d is saved in %s.", saved.global_step, saved.path
            )
        except ArcticError as error:
            logger.warning("The run ends with an error, and step %d could not be saved: %s", step, error)

    def __reduce__(self) -> Any:
        raise StateError("A client cannot be pickled. Send reconnect_config() and create a client from it.")
