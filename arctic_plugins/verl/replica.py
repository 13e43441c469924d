"""The rollout replica, and the server actor that verl's agent loops call."""

from typing import Any

import ray
from omegaconf import DictConfig
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from arctic_core import InputError
from arctic_plugins import vllm
from arctic_plugins.seeds import Seeds
from arctic_plugins.verl.backend import ArcticBackend

MAX_CONCURRENT_CALLS = 100_000
# In the sampling parameters: where in the run a rollout is, and which attempt at it this is.
PLACE = "arctic_place"


class RolloutServer:
    def __init__(self, main_config: DictConfig, backend_handle: dict[str, Any]) -> None:
        self._client = ArcticBackend.from_config(main_config, handle=backend_handle).client
        rollout = main_config.actor_rollout_ref.rollout
        self._response_length = rollout.response_length
        self._max_length = min(
            rollout.prompt_length + rollout.response_length, self._client.capabilities.max_seq_len
        )
        self._ignore_eos = rollout.ignore_eos
        self._global_steps = 0
        self._seeds = Seeds(self._client.config.seed)

    async def set_global_steps(self, global_steps: int) -> None:
        self._global_steps = global_steps
        self._seeds.forget()

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], **extras: Any
    ) -> TokenOutput:
        if any(extras.get(kind) for kind in ("image_data", "video_data", "audio_data")):
            raise InputError(
                "The prompt has images, video or audio, and the Arctic backend samples text only."
            )
        given = {"ignore_eos": self._ignore_eos, **sampling_params}
        wants_logprobs = given.get("logprobs")
        asked = given.pop("max_new_tokens", None) or self._response_length
        given["max_tokens"] = given.get("max_tokens") or asked
        if PLACE in given:
            place, attempt = given.pop(PLACE)
            given.setdefault("seed", self._seeds.draw(place, prompt_ids, attempt))
        params = vllm.sampling_params(given, room=self._max_length - len(prompt_ids))
        global_steps = self._global_steps
        (reply,) = await self._client.generate([prompt_ids], params)
        return TokenOutput(
            token_ids=reply.token_ids,
            log_probs=reply.logprobs if wants_logprobs else None,
            stop_reason="completed",
            extra_fields={"global_steps": global_steps},
        )


class ArcticReplica(RolloutReplica):
    """`servers` stays empty, so verl's sleep and wake calls, which free a GPU for training, do nothing."""

    def __init__(
        self, *arguments: Any, main_config: DictConfig, backend_handle: dict[str, Any], **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._server_arguments = main_config, backend_handle

    async def launch_servers(self) -> None:
        server: Any = ray.remote(RolloutServer).options(num_cpus=0, max_concurrency=MAX_CONCURRENT_CALLS)
        self._server_handle = server.remote(*self._server_arguments)
        self._server_address = f"arctic-{self.replica_rank}"

    async def set_global_steps(self, global_steps: int) -> None:
        await self._server_handle.set_global_steps.remote(global_steps)
