"""The actor that verl's agent loops call. It does not import verl, which would delay every launch."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from arctic_core import InputError, create_arctic_rl_client
from arctic_plugins.adapter import vllm_settings
from arctic_plugins.adapter.seeds import Seeds

# In the sampling parameters: where in the run a rollout is, and which attempt at it this is.
ROLLOUT_ID = "arctic_rollout_id"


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
        self._seeds = Seeds(self._client.config.seed)

    async def set_global_steps(self, global_steps: int) -> None:
        self._global_steps = global_steps
        self._seeds.forget()

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], **extras: Any) -> _Reply:
        if any(extras.get(kind) for kind in ("image_data", "video_data", "audio_data")):
            raise InputError(
                "The prompt has images, video or audio, and the Arctic backend samples text only."
            )
        given = self._defaults | sampling_params
        wants_logprobs = given.get("logprobs")
        asked = given.pop("max_new_tokens", None) or self._response_length
        given["max_tokens"] = given.get("max_tokens") or asked
        if ROLLOUT_ID in given:
            rollout_id, attempt = given.pop(ROLLOUT_ID)
            given.setdefault("seed", self._seeds.draw(rollout_id, prompt_ids, attempt))
        params = vllm_settings.sampling_params(given, self._max_length - len(prompt_ids))
        global_steps = self._global_steps
        (reply,) = await self._client.generate([prompt_ids], params)
        fields = {"token_ids": reply.token_ids, "log_probs": reply.logprobs if wants_logprobs else None}
        return _Reply(fields | {"stop_reason": "completed", "extra_fields": {"global_steps": global_steps}})
