"""One of the processes that `processes.py` starts. Every call into vLLM is made here."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.images import Image, distinct
from arctic_core.api.samples import Ints
from arctic_core.api.vllm_options import VLLM_TUNING
from arctic_core.engine.distributed.shared_buffer import Handle, finish_copies, open_buffer
from arctic_core.engine.vllm.adapter import Adapter, refusal
from arctic_core.engine.vllm.checkpoint import Checkpoint
from arctic_core.engine.vllm.images import ImageInputs, image_prompt, refuse_bidirectional_images
from arctic_core.engine.vllm.processes import Owner
from arctic_core.engine.vllm.readback import Readings, read_weights
from arctic_core.engine.vllm.stream import Assembly, Layout
from arctic_core.errors import BackendError, UnsupportedError

logger = logging.getLogger(__name__)

# The owner hears nothing, and can add nothing, for this many tokens.
STEPS_PER_CALL = 8
# vLLM queues a few steps ahead of the one that it reports.
STEPS_TO_DRAIN = 8
ADAPTER_ID = 1
MEMORY = ("weights", "kv_cache")

Progress = list[tuple[str, list[int], list[dict[int, float]], bool]]
"""For each request that got on: its new tokens, their log-probs by token id, and whether it has ended."""


class Engine:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._rank = int(os.environ["RANK"])
        self._asleep: tuple[str, ...] = ()

    def start(self, config: ArcticRLClientConfig, device_type: str, arguments: dict[str, Any]) -> Layout:
        # Before vLLM is imported, because it replaces some of transformers' config classes.
        self._checkpoint = checkpoint = Checkpoint(config)
        dtype = getattr(torch, arguments["dtype"])
        self._adapter = Adapter(config, config.lora, checkpoint, dtype) if config.lora else None
        self._layout = self._adapter.layout if self._adapter else checkpoint.layout(dtype)
        on_gpu = device_type == "cuda"
        if self._adapter and on_gpu and dtype == torch.float32:
            raise refusal('its kernels have no float32, so it needs dtype="bfloat16"')
        self._device = torch.device("cuda", self._rank) if on_gpu else torch.device("cpu")
        arguments |= {"model": str(checkpoint.source.folder), "enable_sleep_mode": on_gpu}
        if self._adapter:
            arguments |= {"enable_lora": True, "max_lora_rank": self._adapter.rank}
        self._start_vllm(arguments)
        self._images = ImageInputs(self._engine.model_config) if config.images else None
        self._lora_request = None
        if self._adapter:
            self._load_adapter(self._adapter)
            if ignored := self._engine.apply_model(self._adapter.not_held)[0]:
                raise refusal(f"it would leave out {ignored[0]}")
        return self._layout

    def _start_vllm(self, arguments: dict[str, Any]) -> None:
        from vllm import EngineArgs, LLMEngine, __version__
        from vllm.platforms import current_platform

        if current_platform.device_type != self._device.type:
            raise UnsupportedError(
                f"This build of vLLM {__version__} does not run on the device {self._device.type!r}. Use "
                'sampler="arctic".'
            )
        known = {field.name for field in dataclasses.fields(EngineArgs)}
        if "mm_device_do_normalize" in known:  # our pixels are normalised already
            arguments["mm_device_do_normalize"] = False
        for key in arguments.keys() & VLLM_TUNING - known:
            logger.warning("vLLM %s has no %s, so that option has no effect.", __version__, key)
            del arguments[key]
        if not arguments["language_model_only"]:
            refuse_bidirectional_images(EngineArgs(**arguments).create_model_config())
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        # vLLM keeps a group that it finds. Its own would meet at a port that is open on every address.
        dist.init_process_group(
            current_platform.dist_backend,
            init_method=f"file://{self._owner.folder / 'store'}",
            rank=self._rank,
            world_size=arguments["tensor_parallel_size"],
        )
        try:
            self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        except Exception as error:
            raise BackendError(
                f'vLLM {__version__} did not start. Change sampler_options, or use sampler="arctic". It '
                f"said: {type(error).__name__}: {error!s:.2000}"
            ) from error

    def add(self, requests: list[tuple[str, Ints, tuple[Image, ...], dict[str, Any]]]) -> str | None:
        """All of them, or none and the reason."""
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        self.wake(MEMORY)
        try:
            every = distinct(image for _, _, images, _ in requests for image in images)
            items = {image.key: self._images.item(image) for image in every} if self._images else {}
            for name, row, images, values in requests:
                prompt = image_prompt(row, images, items) if images else tokens_input(row.tolist())
                params = SamplingParams(**values, detokenize=False, output_kind=RequestOutputKind.DELTA)
                self._engine.add_request(name, prompt, params, lora_request=self._lora_request)
        except Exception as error:
            self.abort([name for name, *_ in requests])
            return str(error)
        return None

    def abort(self, names: list[str]) -> None:
        self._engine.abort_request(names)

    def step(self) -> Progress:
        progress: Progress = []
        for _ in range(STEPS_PER_CALL):
            progress += (latest := self._step())
            if any(has_ended for *_, has_ended in latest):
                break
        return progress

    def _step(self) -> Progress:
        return [
            (
                output.request_id,
                list(reply.token_ids),
                [{token: entry.logprob for token, entry in found.items()} for found in reply.logprobs or ()],
                output.finished,
            )
            for output in self._engine.step()
            for reply in output.outputs
        ]

    def drain(self) -> Progress:
        """Collects the steps that are under way, so that no later token is of the present weights."""
        if self._asleep:
            return []
        self._engine.sleep(level=0, mode="keep")
        progress = [entry for _ in range(STEPS_TO_DRAIN) for entry in self._step()]
        self._engine.wake_up(["scheduling"])
        return progress

    def clear_cache(self) -> None:
        """Running requests go back to the queue, and their keys and values are computed again."""
        if not self._engine.reset_prefix_cache(reset_running_requests=True):
            raise BackendError("vLLM did not clear its prefix cache.")
        if self._images:
            self._engine.reset_encoder_cache()

    def load_weights(self, handle: Handle, size: int) -> None:
        self.clear_cache()
        tensors = self._incoming(handle, size)
        if self._adapter:
            self._adapter.tensors.update((name, tensor.cpu()) for name, tensor in tensors)
            self._load_adapter(self._adapter)
        else:
            weights = self._checkpoint.completed(tensors)
            with torch.no_grad():
                self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if next(tensors, None) is not None:
            raise BackendError("vLLM stopped reading before the last tensor.")
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _incoming(self, handle: Handle, size: int) -> Iterator[tuple[str, Tensor]]:
        """The first rank reads the owner's buffer, which is on its device, and passes it to the others."""
        buffer = (
            torch.empty(size, dtype=torch.uint8, device=self._device)
            if self._rank
            else open_buffer(handle, self._device)
        )
        assembly = Assembly(self._layout)
        self._owner.answer(None)
        while parts := self._owner.receive()[1]:
            if dist.get_world_size() > 1:
                dist.broadcast(buffer, 0)
            complete = assembly.add(buffer, parts)
            finish_copies(self._device)
            self._owner.answer(None)
            yield from complete

    def _load_adapter(self, adapter: Adapter) -> None:
        from vllm.lora.request import LoRARequest

        adapter.write(folder := self._owner.folder / f"adapter-{self._rank}")
        self._engine.add_lora(LoRARequest("policy", ADAPTER_ID, str(folder), load_inplace=True))
        self._lora_request = LoRARequest("policy", ADAPTER_ID, str(folder))

    def read(self) -> Readings:
        def read_model(model: Any) -> Readings:
            if self._adapter:
                return self._adapter.read(model)
            return read_weights(model, self._checkpoint, self._layout)

        readings: Readings = self._engine.apply_model(read_model)[0]
        return readings

    def sleep(self) -> None:
        """The weights move to the host, and the cache is dropped."""
        if self._asleep != MEMORY:
            self.wake(MEMORY)  # vLLM does not go back to sleep when it is half awake
            self.drain()
            self._engine.sleep(level=1)
            self._asleep = MEMORY

    def wake(self, parts: tuple[str, ...]) -> None:
        if tags := [part for part in self._asleep if part in parts]:
            self._engine.wake_up(tags)
            self._asleep = tuple(part for part in self._asleep if part not in parts)


def main() -> None:
    owner = Owner()
    engine = Engine(owner)
    while True:
        method, *arguments = owner.receive()
        try:
            owner.answer(getattr(engine, method)(*arguments))
        except Exception as error:
            owner.report(error)


if __name__ == "__main__":
    main()
