"""What the transports to our own engine share: the life of the jobs, and the ops that span two of them."""

import asyncio
import importlib.util
import os
import uuid
from abc import abstractmethod
from collections import defaultdict
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from arctic_core.api.call import BetweenTicks, Call, Reply
from arctic_core.api.config import ArcticRLClientConfig, JobConfig, ModelConfig
from arctic_core.api.jobs import SAMPLER_FEATURES, Capabilities, Feature, JobHandles, Role, ServerState
from arctic_core.api.results import CheckpointResult, SyncResult, WeightNorms
from arctic_core.api.samples import Columns
from arctic_core.errors import CheckpointError, ConfigError, StateError, WorkerDiedError
from arctic_core.ops import definitions as ops
from arctic_core.ops import worker_calls as calls
from arctic_core.ops.transport import Transport
from arctic_core.plugins import find_sampler
from arctic_core.run_events import report_activity

WithModel = TypeVar("WithModel", ArcticRLClientConfig, ModelConfig)


class OnPremTransport(Transport):
    required_modules: ClassVar[tuple[str, ...]] = ("torch", "transformers", "psutil")

    def __init__(self, config: ArcticRLClientConfig) -> None:
        has_lora = any(job.config.lora for job in config.jobs.values())
        modules = (*self.required_modules, *["peft"] * has_lora)
        if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
            raise ConfigError(f"backend='onprem' needs {', '.join(missing)}. Install arctic-plugins[onprem].")
        if config.backend_options:
            raise ConfigError(
                f"backend='onprem' takes no backend_options, got {sorted(config.backend_options)}."
            )
        self._sampler = find_sampler(config.sampler)
        config = _located(config).replace(
            models={name: _located(model) for name, model in config.models.items()},
            checkpoint_path=os.path.abspath(_local(config.checkpoint_path or "checkpoints")),
        )
        super().__init__(config)
        self.hosted: dict[str, JobConfig] = config.jobs
        """The jobs with a model of their own. LoRA's reference is the trainer with its adapter off."""
        if config.lora and config.training_gpus:
            self.hosted.pop(Role.LOG_PROB, None)
        self.jobs = JobHandles()
        self._owned: list[str] = []
        # Held from the start to the end of each of a trainer's ops, so that a sync or save sees one version.
        self._training_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @abstractmethod
    async def _prepare(self) -> dict[str, str]:
        """Get ready to start jobs, and return their address."""

    @abstractmethod
    async def _start(self, job: str) -> None: ...

    @abstractmethod
    async def _stop(self, job: str) -> None:
        """Also called for a job whose start failed."""

    @abstractmethod
    async def _call(self, job: str, call: Call[Any, Reply]) -> Reply: ...

    @abstractmethod
    async def _transfer_weights(self, *, in_flight: bool = False) -> int:
        """Run a `WeightTransfer` from the policy's trainer to the sampler."""

    async def preflight(self) -> str:
        def check() -> str:
            from arctic_core.engine.devices import pick_device
            from arctic_core.engine.loading import pretrained

            for config in {job.config.model_name: job.config for job in self.hosted.values()}.values():
                pretrained.max_seq_len(config, pretrained.load_architecture(config).get_text_config())
            devices = {str(pick_device(self.config, slot)) for slot in range(len(self.hosted))}
            return f"the model is there, and would run on {', '.join(sorted(devices))}"

        return await asyncio.to_thread(check)

    async def create_jobs(self) -> ServerState:
        suffix = uuid.uuid4().hex[:12]
        self.jobs = JobHandles.of({job: f"{job}-{suffix}" for job in self.config.jobs})
        address = await self._prepare()
        report_activity(f"Loading {self.config.model_name}", is_startup=True)
        for job in self.hosted:
            self._owned.append(job)
            await self._start(job)
        found = {job: await self._ready(job) for job in self._owned}
        of_models = {name: found.pop(name) for name in self.config.models}
        # Our trainer has every feature, and a plugin's sampler speaks only for sampling.
        lacking = SAMPLER_FEATURES - found[Role.SAMPLING].features if Role.SAMPLING in found else set()
        capabilities = next(iter(found.values())).replace(
            shares_prompts=all(each.shares_prompts for each in found.values()),
            features=set(Feature) - lacking,
        )
        return ServerState(
            jobs=self.jobs, capabilities=capabilities, address=address, model_capabilities=of_models
        )

    async def _ready(self, job: str) -> Capabilities:
        """Wait for a job that `_start` left loading."""
        return await self._call(job, calls.GetCapabilities())

    def _address(self, state: ServerState, key: str) -> str:
        if key not in state.address:
            raise ConfigError(
                f"These jobs were not created with comm_protocol={self.config.comm_protocol!r}. "
                "Attach with their owner's reconnect_config()."
            )
        return state.address[key]

    async def close(self) -> None:
        while self._owned:
            await self._stop(self._owned.pop())

    def _job_of(self, job_id: str) -> str:
        for job, known in self.jobs.by_name.items():
            if known == job_id:
                return job
        raise StateError(f"There is no job {job_id!r} here. Attach with a fresh reconnect_config().")

    async def send(self, request: ops.Request) -> Any:
        job = self._job_of(request.job_id)
        if job not in self.hosted and request.op is not ops.Op.FORWARD:
            return None
        if job not in self.hosted or self.hosted[job].role is not Role.TRAINING:
            return await super().send(request)
        _local(request.body.get("path") or "")
        async with self._training_locks[job]:
            return await super().send(request)

    async def _on_workers(self, job_id: str, op: Call[Any, Reply]) -> Reply:
        return await self._call(self._job_of(job_id), op)

    generate = forward_backward = step = discard_gradients = _on_workers
    delete_checkpoint = export_hf = empty_cache = sleep = wake = _on_workers

    async def forward(self, job_id: str, op: ops.Forward) -> Columns:
        if self._job_of(job_id) in self.hosted:
            return await self._on_workers(job_id, op)
        return await self._call(Role.TRAINING, calls.ForwardWithoutAdapter(**vars(op)))

    async def sync_weights(self, job_id: str, op: ops.SyncWeights) -> SyncResult:
        return SyncResult(await self._transfer_weights(in_flight=op.in_flight))

    async def weight_norm(self, job_id: str, op: ops.WeightNorm) -> WeightNorms:
        sampling_norm, sampled = await self._call(Role.SAMPLING, calls.SamplerFingerprint())
        dtypes = {name: dtype for name, (dtype, _) in sampled.items()}
        training_norm, trained = await self._call(Role.TRAINING, calls.TrainerFingerprint(dtypes))
        mismatched = [name for name in trained | sampled if trained.get(name) != sampled.get(name)]
        return WeightNorms(training_norm, sampling_norm, mismatched)

    def _has_sampler(self, job_id: str) -> bool:
        return job_id == self.jobs.training and self.jobs.sampling is not None

    async def save_checkpoint(self, job_id: str, op: ops.SaveCheckpoint) -> CheckpointResult:
        sampler_state = None
        if self._has_sampler(job_id):
            with suppress(WorkerDiedError):  # the weights can still be saved
                sampler_state = await self._call(Role.SAMPLING, BetweenTicks(calls.GetRandomState()))
        return await self._on_workers(job_id, calls.WriteCheckpoint(op.path, sampler_state))

    async def load_checkpoint(self, job_id: str, op: ops.LoadCheckpoint) -> CheckpointResult:
        result, sampler_state = await self._on_workers(job_id, calls.ReadCheckpoint(op))
        if self._has_sampler(job_id):
            await self._transfer_weights()
            if sampler_state is not None:
                await self._call(Role.SAMPLING, calls.SetRandomState(sampler_state))
        return result

    async def load_trainer_only(self, op: ops.LoadCheckpoint) -> CheckpointResult:
        """A load as Cortex does it, which leaves the sampler behind."""
        async with self._training_locks[Role.TRAINING]:
            return (await self._call(Role.TRAINING, calls.ReadCheckpoint(op)))[0]

    async def tokenize(self, texts: list[str]) -> list[list[int]]:
        return await self._call(Role.SAMPLING, calls.Tokenize(texts))


def _located(settings: WithModel) -> WithModel:
    """With absolute folders, because workers do not share the caller's working directory."""

    def absolute(name: str | None) -> str | None:
        return os.path.abspath(name) if name and os.path.isdir(name) else name

    lora = settings.lora and settings.lora.replace(adapter_path=absolute(settings.lora.adapter_path))
    return settings.replace(model_name=absolute(settings.model_name), lora=lora)


def _local(path: str) -> str:
    if "://" in path:
        raise CheckpointError(f"The on-prem backend reads and writes folders, not URLs such as {path!r}.")
    return path
