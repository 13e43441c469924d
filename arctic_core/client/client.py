"""The client: the policy, its sampler, the further models, and the life of their jobs."""

import atexit
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from numpy.typing import ArrayLike

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Feature, Role, ServerState
from arctic_core.api.results import (
    ForwardResult,
    Generation,
    SyncResult,
    WeightNorms,
)
from arctic_core.api.samples import (
    Floats,
    Prompt,
    Sample,
)
from arctic_core.api.sampling_params import SamplingParams, sequence_requests
from arctic_core.client.arguments import completion_samples
from arctic_core.client.model import Model
from arctic_core.client.ordering import Dispatcher
from arctic_core.errors import InputError, StateError, suggest
from arctic_core.futures import OpFuture, spawn
from arctic_core.ops import definitions as ops
from arctic_core.ops.transport import Transport


class ArcticRLClient(Model):
    """Made by `create_arctic_rl_client`. As a `Model`, it is the policy.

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
        dispatcher = Dispatcher(transport)
        super().__init__(Role.TRAINING, config, state.capabilities, state.jobs, dispatcher, trained=True)
        reference = Model(Role.LOG_PROB, config, state.capabilities, state.jobs, dispatcher, trained=False)
        self._others = {"reference": reference}
        for name, own in config.models.items():
            limits = state.model_capabilities[name]
            self._others[name] = Model(
                name, config.for_model(name), limits, state.jobs, dispatcher, trained=own.trained
            )
        self._owns_jobs = owns_jobs
        self._state = state
        self._transport = transport
        self._process_id = os.getpid()
        atexit.register(self._abandon)

    def model(self, name: str) -> Model:
        """The policy, the reference, or a model of `config.models`."""
        known = {"policy": self, **self._others}
        if name not in known:
            raise InputError(f"This client has no model {name!r}. {suggest(str(name), known)}")
        return known[name]

    def generate(
        self,
        prompts: Iterable[Prompt | ArrayLike],
        sampling_params: SamplingParams | Mapping[str, Any] | None = None,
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
        outputs: Iterable[str] | None = None,
        top_k: int = 0,
    ) -> OpFuture[ForwardResult]:
        """Log-probs of the unmasked tokens, under the policy or the frozen reference model."""
        model = self.model("reference" if reference_model else "policy")
        return Model.fwd_no_grad(model, samples, temperature, entropy=entropy, outputs=outputs, top_k=top_k)

    def log_probs(
        self,
        prompts: Iterable[Prompt | ArrayLike],
        completions: Iterable[ArrayLike],
        temperature: float = 1.0,
    ) -> OpFuture[list[Floats]]:
        """The reference model's log-prob of each token of each completion, given its prompt."""
        samples = completion_samples(prompts, completions)
        scoring = self.model("reference").fwd_no_grad(samples, temperature)

        async def run() -> list[Floats]:
            rows = (await scoring).logprobs
            return [row[sample.loss_mask] for row, sample in zip(rows, samples, strict=True)]

        return self._dispatcher.ordered(run)

    def sync_weights(self, *, in_flight: bool = False) -> OpFuture[SyncResult]:
        """Give the sampler the trainer's weights.

        Running generations finish on the old ones first. With `in_flight`, they go on under the new ones.
        """
        self.jobs.require(Role.SAMPLING, "sync_weights")
        job_id, op = self.jobs.require(Role.TRAINING, "sync_weights"), ops.SyncWeights(bool(in_flight))
        self.capabilities.require({Feature.IN_FLIGHT_SYNC} if in_flight else set())
        return self._dispatcher.ordered(
            lambda: self._dispatcher.send(job_id, op), barrier=True, in_flight=in_flight
        )

    def weight_norm(self) -> OpFuture[WeightNorms]:
        """Compare the sampler's weights with the trainer's, tensor by tensor."""
        self.jobs.require(Role.SAMPLING, "weight_norm")
        return self._submit(Role.TRAINING, ops.WeightNorm())

    def reset_prefix_cache(self) -> OpFuture[None]:
        """Wait for running generations, then free the sampler's cache."""
        return self._submit(Role.SAMPLING, ops.EmptyCache(), barrier=True)

    def empty_training_cache(self) -> OpFuture[None]:
        """Return the trainer's unused memory. Accumulated gradients stay."""
        return self._submit(Role.TRAINING, ops.EmptyCache())

    def sleep_inference(self) -> OpFuture[None]:
        return self._submit(Role.SAMPLING, ops.Sleep(), barrier=True)

    def wake_inference(self) -> OpFuture[None]:
        return self._submit(Role.SAMPLING, ops.Wake(), barrier=True)

    def sleep_training(self) -> OpFuture[None]:
        return self.sleep()

    def wake_training(self) -> OpFuture[None]:
        return self.wake()

    def sleep_log_prob(self) -> OpFuture[None]:
        return self.model("reference").sleep()

    def wake_log_prob(self) -> OpFuture[None]:
        return self.model("reference").wake()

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
                    for model in (self, *self._others.values()):
                        self._dispatcher.ordered(model._save_unsaved_steps, barrier=True).result()
        except KeyboardInterrupt:
            self._abandon()
            raise
        self.shutdown()
