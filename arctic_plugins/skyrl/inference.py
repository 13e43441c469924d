"""Replaces SkyRL's vLLM client."""

import asyncio
from contextvars import ContextVar
from typing import Any

from skyrl.train.utils.callbacks import TrainingCallback

from arctic_core import ArcticRLClient, Generation, InputError, Prompt
from arctic_plugins.adapter import remote_backend, vllm_settings
from arctic_plugins.adapter.seeds import Seeds
from arctic_plugins.skyrl import images
from arctic_plugins.skyrl.upstream import GeneratorHooks

SERVER_METHODS = ("chat_completion", "completion", "get_endpoint_url", "render_chat_completion")
# Each trajectory runs in a task of its own.
_last_reply: ContextVar[Generation | None] = ContextVar("last_reply", default=None)


class WithoutServer:
    """Refuses, by name, what only SkyRL's HTTP servers offer."""

    def __getattr__(self, name: str) -> Any:
        if name in SERVER_METHODS:
            remote_backend.refuse([f"the inference client's {name} (the backend samples by generate alone)"])
        raise AttributeError(name)


class ArcticInference(WithoutServer, TrainingCallback):
    """As a callback it follows the run, for the sake of its seeds."""

    def __init__(
        self, client: ArcticRLClient, default_params: dict[str, Any], renderer: images.Renderer | None = None
    ) -> None:
        self.model_name = client.config.model_name
        if renderer:
            self.render_chat_completion = renderer.render_chat_completion
        self._client = client
        self._default_params = default_params
        self._stage = ("start", 0)
        self._seeds = Seeds(client.config.seed)

    def on_step_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._enter("train", callback_input.global_step)

    def on_eval_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._enter("eval", callback_input.global_step)

    def _enter(self, phase: str, step: int) -> None:
        if step != self._stage[1]:
            self._seeds.forget()
        self._stage = phase, step

    async def generate(self, input_batch: dict[str, Any], model: str | None = None) -> dict[str, Any]:
        if (rows := input_batch.get("prompt_token_ids")) is None:
            raise InputError("The Arctic backend samples from prompt_token_ids.")
        features = input_batch.get("mm_features") or [None] * len(rows)
        prompts = list(map(Prompt, rows, map(images.of_features, features)))
        given = input_batch.get("sampling_params") or self._default_params
        sessions, calls = input_batch.get("session_ids") or [None] * len(prompts), []
        for prompt, session in zip(prompts, sessions, strict=True):
            seed = self._seeds.draw((self._stage, session), prompt.keyed_ids)
            seeded = {"seed": seed + (given.get("seed") or 0)}
            tokens_left = self._client.capabilities.max_seq_len - len(prompt)
            params = vllm_settings.sampling_params(given | seeded, tokens_left)
            calls.append(self._client.generate([prompt], params))
        replies = [reply for (reply,) in await asyncio.gather(*calls)]
        _last_reply.set(replies[-1] if replies else None)
        wants_logprobs = given.get("logprobs") is not None
        return {
            "responses": [reply.text for reply in replies],
            "response_ids": [list(reply.token_ids) for reply in replies],
            "stop_reasons": [reply.finish_reason for reply in replies],
            "response_logprobs": [list(reply.logprobs) for reply in replies] if wants_logprobs else None,
        }

    async def finish_session(self, session_id: str) -> None:
        """The backend keeps nothing for a session."""


class ArcticGenerator(GeneratorHooks):
    async def generate(self, input_batch: Any, *arguments: Any, **keywords: Any) -> Any:
        images.refuse_unseen(input_batch["prompts"])
        return await super().generate(input_batch, *arguments, **keywords)

    def get_obs_ids_from_obs(self, new_obs: Any, *arguments: Any, **keywords: Any) -> Any:
        images.refuse_unseen([new_obs])
        return super().get_obs_ids_from_obs(new_obs, *arguments, **keywords)

    def repair_last_token(self, output: Any) -> None:
        """Without conversation turns, SkyRL drops the last EOS and then trains on one of log-prob 0."""
        reply, eos = _last_reply.get(), self.tokenizer.eos_token_id
        if reply and not self.use_conversation_multi_turn and output.response_ids[-1:] == [eos]:
            if reply.token_ids[-1] != eos:
                output.loss_mask[-1] = 0
            elif output.rollout_logprobs is not None:
                output.rollout_logprobs[-1] = reply.logprobs[-1]
