"""What the transports to our own engine share: the life of the jobs, and the ops that span two of them."""

import asyncio
import importlib.util
import os
import uuid
from abc import abstractmethod
from contextlib import suppress
from typing import Any, ClassVar

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, JobHandles, Role, ServerState
from arctic_core.api.results import CheckpointResult, SyncResult, WeightNorms
from arctic_core.api.transport import Op, Request, Transport
from arctic_core.errors import CheckpointError, ConfigError, StateError, WorkerDiedError
from arctic_core.plugins import find_sampler
from arctic_core.run_events import report_activity


class OnPremTransport(Transport):
    ops = frozenset(Op)
    required_modules: ClassVar[tuple[str, ...]] = ("torch", "transformers", "psutil")

    def __init__(self, config: ArcticRLClientConfig) -> None:
        modules = (*self.required_modules, *(["peft"] if config.lora else []))
        if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
            raise ConfigError(f"backend='onprem' needs {', '.join(missing)}. Install arctic-plugins[onprem].")
        if config.backend_options:
            raise ConfigError(
                f"backend='onprem' takes no backend_options, got {sorted(config.backend_options)}."
            )
        self._sampler = find_sampler(config.sampler)
        # Workers do not share the caller's working directory.
        if config.lora and config.lora.adapter_path:
            config = config.replace(lora=config.lora.replace(adapter_path=_located(config.lora.adapter_path)))
        checkpoints = os.path.abspath(_local(config.checkpoint_path or "checkpoints"))
        super().__init__(config.replace(model_name=_located(config.model_name), checkpoint_path=checkpoints))
        self.jobs = JobHandles()
        self._owned: list[Role] = []
        # Held from the start to the end of each training op, so that a sync or save sees one version.
        self._training_lock = asyncio.Lock()

    @abstractmethod
    async def _prepare(self) -> dict[str, str]:
        """Get ready to start jobs, and return their address."""

    @abstractmethod
    async def _start(self, role: Role) -> None: ...

    @abstractmethod
    async def _stop(self, role: Role) -> None:
        """Also called for a job whose start failed."""

    @abstractmethod
    async def _call(self, role: Role, method: str, **arguments: Any) -> Any: ...

    @abstractmethod
    async def _transfer_weights(self) -> int:
        """Copy the trainer's weights to the sampler, and return their version."""

    @property
    def _hosted_roles(self) -> list[Role]:
        """The roles with a model of their own. LoRA's reference is the trainer with its adapter off."""
        borrows = self.config.lora and self.config.training_gpus
        return [role for role in self.config.roles if not (borrows and role is Role.LOG_PROB)]

    async def preflight(self) -> str:
        def check() -> str:
            from arctic_core.engine.devices import pick_device
            from arctic_core.engine.loading import pretrained

            pretrained.max_seq_len(self.config, pretrained.load_architecture(self.config).get_text_config())
            devices = {str(pick_device(self.config, slot)) for slot in range(len(self._hosted_roles))}
            return f"the model is there, and would run on {', '.join(sorted(devices))}"

        return await asyncio.to_thread(check)

    async def create_jobs(self) -> ServerState:
        suffix = uuid.uuid4().hex[:12]
        self.jobs = JobHandles(**{role: f"{role}-{suffix}" for role in self.config.roles})
        address = await self._prepare()
        report_activity(f"Loading {self.config.model_name}", is_startup=True)
        for role in self._hosted_roles:
            self._owned.append(role)
            await self._start(role)
        found = [await self._ready(role) for role in self._owned]
        capabilities = found[0].replace(
            shares_prompts=all(each.shares_prompts for each in found),
            features=frozenset.intersection(*(each.features for each in found)),
        )
        return ServerState(jobs=self.jobs, capabilities=capabilities, address=address)

    async def _ready(self, role: Role) -> Capabilities:
        """Wait for a job that `_start` left loading."""
        capabilities: Capabilities = await self._call(role, "capabilities")
        return capabilities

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

    async def send(self, request: Request) -> Any:
        role = next((role for role in Role if self.jobs.get(role) == request.job_id), None)
        if role is None:
            raise StateError(
                f"There is no job {request.job_id!r} here. Attach with a fresh reconnect_config()."
            )
        if role not in self._hosted_roles:
            if request.op is not Op.FORWARD:
                return None
            return await self._call(Role.TRAINING, "forward_without_adapter", **request.body)
        if role is not Role.TRAINING:
            return await self._call(role, request.op, **request.body)
        if path := request.body.get("path"):
            _local(path)
        async with self._training_lock:
            match request.op:
                case Op.SYNC_WEIGHTS:
                    return SyncResult(await self._transfer_weights())
                case Op.WEIGHT_NORM:
                    return await self._compare_weights()
                case Op.SAVE_CHECKPOINT:
                    state = await self._sampler_state()
                    return await self._call(role, request.op, sampler_state=state, **request.body)
                case Op.LOAD_CHECKPOINT:
                    return await self._load(request)
            return await self._call(role, request.op, **request.body)

    async def _sampler_state(self) -> Any:
        with suppress(WorkerDiedError):  # the weights can still be saved
            return await self._call(Role.SAMPLING, "random_state") if self.jobs.sampling else None
        return None

    async def tokenize(self, texts: list[str]) -> list[list[int]]:
        return list(await self._call(Role.SAMPLING, "tokenize", texts=texts))

    async def load_trainer_only(self, path: str, *, weights_only: bool) -> CheckpointResult:
        """A load as Cortex does it, which leaves the sampler behind."""
        async with self._training_lock:
            loaded: tuple[CheckpointResult, Any] = await self._call(
                Role.TRAINING, Op.LOAD_CHECKPOINT, path=path, weights_only=weights_only
            )
        return loaded[0]

    async def _compare_weights(self) -> WeightNorms:
        sampling_norm, sampled = await self._call(Role.SAMPLING, "fingerprint")
        dtypes = {name: dtype for name, (dtype, _) in sampled.items()}
        training_norm, trained = await self._call(Role.TRAINING, "fingerprint", dtypes=dtypes)
        mismatched = [name for name in trained | sampled if trained.get(name) != sampled.get(name)]
        return WeightNorms(training_norm, sampling_norm, mismatched)

    async def _load(self, request: Request) -> CheckpointResult:
        loaded: tuple[CheckpointResult, Any] = await self._call(Role.TRAINING, request.op, **request.body)
        result, sampler_state = loaded
        if self.jobs.sampling:
            await self._transfer_weights()
            if sampler_state is not None:
                await self._call(Role.SAMPLING, "set_random_state", state=sampler_state)
        return result


def _located(name: str) -> str:
    return os.path.abspath(name) if os.path.isdir(name) else name


def _local(path: str) -> str:
    if "://" in path:
        raise CheckpointError(f"The on-prem backend reads and writes folders, not URLs such as {path!r}.")
    return path
