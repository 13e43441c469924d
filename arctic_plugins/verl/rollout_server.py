"""The actor that verl's agent loops call. It does not import verl, which would delay every launch."""

import asyncio
import pkgutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from arctic_core import Generation, InputError, Prompt, SamplingParams, StateError, create_arctic_rl_client
from arctic_core.adapter_kit import refuse_other_media
from arctic_plugins.adapter import vllm_settings
from arctic_plugins.adapter.seeds import Seeds
from arctic_plugins.verl import images

# In the sampling parameters: where in the run a rollout is, and which attempt at it this is.
ROLLOUT_ID = "arctic_rollout_id"
MAX_CONCURRENT_CALLS = 100_000


def _token_output(fields: dict[str, Any]) -> Any:
    return pkgutil.resolve_name("verl.workers.rollout.replica:TokenOutput")(**fields)


@dataclass(frozen=True)
class _Reply:
    """Arrives as verl's `TokenOutput`."""

    fields: dict[str, Any]

    def __reduce__(self) -> Any:
        return _token_output, (self.fields,)


class RolloutServer:
    def __init__(self, main_config: DictConfig, backend_handle: dict[str, Any]) -> None:
        self._client = create_arctic_rl_client(backend_handle["config"])
        self._config = main_config
        rollout = main_config.actor_rollout_ref.rollout
        self._response_length = rollout.response_length
        self._max_length = min(
            rollout.prompt_length + rollout.response_length, self._client.capabilities.max_seq_len
        )
        self._defaults = {
            "ignore_eos": rollout.ignore_eos,
            "repetition_penalty": rollout.get("repetition_penalty"),
        }
        self._global_steps = 0
        self._seeds_by_step: defaultdict[int, Seeds] = defaultdict(lambda: Seeds(self._client.config.seed))
        # The backend counts optimizer steps, of which one of verl's steps may have any number.
        self._step_of_version: dict[int | None, int] = {}
        self._syncing = asyncio.Lock()
        self._running: set[Any] = set()
        self._is_cancelled = False

    async def set_global_steps(self, global_steps: int) -> None:
        self._global_steps = global_steps
        self._seeds_by_step.clear()

    async def sync_in_flight(self, global_steps: int, oldest_running_step: int) -> None:
        """From here rather than the forwarder, so that no reply is passed on before its version is known."""
        async with self._syncing:
            synced = await self._client.sync_weights(in_flight=True)
            self._step_of_version[synced.weight_version] = global_steps
        for step in [step for step in self._seeds_by_step if step < oldest_running_step]:
            del self._seeds_by_step[step]

    async def cancel_replies(self) -> None:
        """For good. Ray does not tell an actor when a caller has stopped waiting."""
        self._is_cancelled = True
        for call in self._running:
            call.cancel()

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **extras: Any) -> _Reply:
        prompt = await self._prompt(prompt_ids, extras)
        given = self._defaults | sampling_params
        wants_logprobs = given.get("logprobs")
        asked = given.pop("max_new_tokens", None) or self._response_length
        given["max_tokens"] = given.get("max_tokens") or asked
        if ROLLOUT_ID in given:
            rollout_id, attempt = given.pop(ROLLOUT_ID)
            step, *_ = rollout_id
            given.setdefault("seed", self._seeds_by_step[step].draw(rollout_id, prompt.keyed_ids, attempt))
        params = vllm_settings.sampling_params(given, self._max_length - len(prompt_ids))
        global_steps = self._global_steps
        reply = await self._sample(prompt, params)
        steps = await self._steps_behind(reply) if self._step_of_version else {"global_steps": global_steps}
        fields = {"token_ids": reply.token_ids, "log_probs": reply.logprobs if wants_logprobs else None}
        return _Reply(fields | {"stop_reason": "completed", "extra_fields": steps})

    async def _prompt(self, prompt_ids: list[int], extras: dict[str, Any]) -> Prompt:
        refuse_other_media(kind for kind in ("video_data", "audio_data") if extras.get(kind))
        if not (pictures := extras.get("image_data")):
            return Prompt(prompt_ids)
        if not self._client.config.images:
            raise InputError(
                f"A prompt has images, and the data showed none at the start. Add +{images.SWITCH}=true."
            )
        options = extras.get("mm_processor_kwargs")
        return Prompt(prompt_ids, await asyncio.to_thread(images.processed, self._config, pictures, options))

    async def _sample(self, prompt: Prompt, params: SamplingParams) -> Generation:
        if not self._is_cancelled:
            call = self._client.generate([prompt], params)
            self._running.add(call)
            try:
                return (await call)[0]
            except asyncio.CancelledError:
                if not self._is_cancelled:
                    raise
            finally:
                self._running.discard(call)
        raise StateError("The run has ended, so this reply is not needed.")

    async def _steps_behind(self, reply: Generation) -> dict[str, int]:
        """The steps whose weights drew its first and last tokens, under the names that verl reads."""
        versions: Sequence[int | None] = reply.weight_versions or [reply.weight_version]
        if versions[-1] not in self._step_of_version:
            async with self._syncing:  # the sync that brought them has yet to answer
                pass
        first, last = self._step_of_version[versions[0]], self._step_of_version[versions[-1]]
        return {"global_steps": last, "min_global_steps": first, "max_global_steps": last}
