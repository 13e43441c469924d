"""The old asynchronous client, over the new one."""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from arctic_core import (
    ArcticRLClient,
    Feature,
    InputError,
    OpFuture,
    Role,
    SamplingParams,
    ServerState,
    UnsupportedError,
    create_arctic_rl_client,
)
from arctic_plugins.adapter import verl_loss_names, vllm_settings
from arctic_plugins.legacy import upstream
from arctic_plugins.legacy.config import LegacyConfig

if TYPE_CHECKING:
    from arctic_plugins.legacy.batches import PaddedBatch

Reply = dict[str, Any]


def create_client(
    config: LegacyConfig,
    arctic_rl_server_state: ServerState | None = None,
    *,
    server_state: ServerState | None = None,
) -> "LegacyClient":
    if not isinstance(config, LegacyConfig):
        raise InputError("Give arctic_platform.rl's config, or use arctic_core.create_arctic_rl_client.")
    state = arctic_rl_server_state or server_state
    cfg, experiment = upstream.find_integration()
    if config.attachment is None and state is None:
        config.check_new_jobs()
    elif cfg is not None and experiment is None:
        raise upstream.unrecognised("it attaches to the jobs outside its experiment")
    if cfg is None:
        return LegacyClient(config, create_arctic_rl_client(config.attachment or config.translate(), state))
    from arctic_plugins.legacy import skyrl_integration  # which imports SkyRL

    client = create_arctic_rl_client(config.attachment or skyrl_integration.client_config(cfg, config), state)
    if experiment is not None:
        upstream.replace_trainer(experiment, partial(skyrl_integration.build_trainer, client))
    return LegacyClient(config, client, for_integration=True)


class LegacyClient:
    """No method is bound to an event loop, so each may be awaited on a new one."""

    def __init__(
        self, config: LegacyConfig, client: ArcticRLClient, *, for_integration: bool = False
    ) -> None:
        self.config = config
        self._client = client
        self._for_integration = for_integration

    @property
    def training_job_id(self) -> str:
        return self._client.jobs.require(Role.TRAINING)

    @property
    def sampling_job_id(self) -> str:
        return self._client.jobs.require(Role.SAMPLING)

    @property
    def log_prob_job_id(self) -> str | None:
        return self._client.jobs.log_prob

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._client.config.model_name)

    def _token_ids(self, prompts: Sequence[Any]) -> list[Any]:
        """Without added special tokens, as the callers encode the prompts that they then train on."""
        if isinstance(prompts, str):
            raise InputError("prompts must be a list of texts or of token-id lists.")
        return [
            self._tokenizer.encode(each, add_special_tokens=False) if isinstance(each, str) else each
            for each in prompts
        ]

    def _padded(
        self, payload: Mapping[str, Any], processing: Mapping[str, Any] | None = None
    ) -> "PaddedBatch":
        from arctic_plugins.legacy.batches import PaddedBatch  # which needs torch, as its callers have

        if self._for_integration:  # our trainer has a client of its own
            raise upstream.unrecognised("its own trainer is running")
        padded = PaddedBatch(payload, processing)
        flag = "zorro_train_enable"
        if (self.config.ds_worker_config or {}).get(flag) and flag not in padded.meta:
            raise InputError(
                f"ds_worker_config has {flag} and meta does not, so the log-probs' alignment is unclear. "
                f"Set meta[{flag!r}]."
            )
        return padded

    async def generate(
        self,
        prompts: Sequence[Any],
        sampling_params: Mapping[str, Any] | None = None,
        routing_key: Any = None,
    ) -> list[Reply]:
        rows, limit = self._token_ids(prompts), self._client.capabilities.max_seq_len
        by_params: dict[SamplingParams, list[int]] = {}
        for index, row in enumerate(rows):
            params = vllm_settings.sampling_params(sampling_params or {}, limit - len(row))
            by_params.setdefault(params, []).append(index)
        calls = [
            self._client.generate([rows[i] for i in indices], params) for params, indices in by_params.items()
        ]
        replies: list[tuple[Any, Any]] = []
        for (params, indices), found in zip(by_params.items(), await asyncio.gather(*calls), strict=True):
            replies += zip(np.repeat(indices, params.n), found, strict=True)
        keys = ("text", "token_ids", "finish_reason", "logprobs")
        replies.sort(key=lambda pair: pair[0])
        return [{key: getattr(reply, key) for key in keys} for _, reply in replies]

    async def log_probs(
        self, prompts: Sequence[Any], completions: Sequence[Any] | None = None, top_k: int = 1
    ) -> Reply:
        if top_k > 1:
            raise UnsupportedError(f"top_k={top_k}, but only each token's own log-prob is known. Use 1.")
        rows = self._token_ids(prompts)
        if completions is not None:
            rows = [[*head, *tail] for head, tail in zip(rows, self._token_ids(completions), strict=True)]
        scored = await self._client.log_probs([row[:1] for row in rows], [row[1:] for row in rows])
        results = []
        for row, values in zip(rows, scored, strict=True):
            pairs = zip(row[1:], values.tolist(), strict=True)
            results.append({"prompt_logprobs": [None, *({token: {"logprob": p}} for token, p in pairs)]})
        return {"job_id": self.log_prob_job_id, "results": results}

    async def fwd_no_grad(self, batch: Mapping[str, Any], reference_model: bool = False) -> Reply:
        padded = self._padded(batch)
        wants_entropy = bool(padded.meta.get("calculate_entropy"))
        entropy = wants_entropy and Feature.ENTROPY in self._client.capabilities.features
        scores = await self._client.fwd_no_grad(
            padded.scoring_samples(), padded.temperature, reference_model, entropy=entropy
        )
        columns = {"logprobs": padded.pad_logprobs(scores.logprobs)}
        if wants_entropy:
            from arctic_plugins.adapter.policy import entropy_for_logging

            columns["entropy"] = padded.pad(entropy_for_logging(scores))
        job_id = self.log_prob_job_id if reference_model else self.training_job_id
        return {"job_id": job_id, "batch": columns, "metrics": {}}

    async def fwd_bwd(self, batch: Mapping[str, Any], processing: Mapping[str, Any] | None = None) -> Reply:
        padded = self._padded(batch, processing)
        samples, loss = padded.training()
        scores = await self.fwd_no_grad(batch) if padded.meta.get("return_fwd_batch") else {}
        result = await self._client.fwd_bwd(samples, loss, padded.temperature)
        metrics = verl_loss_names.metrics(result, loss)
        return scores | {"job_id": self.training_job_id, "avg_loss": result.loss, "metrics": metrics}

    async def step(self, learning_rate: float | None = None) -> Reply:
        result = await self._client.step(learning_rate)
        metrics = {"last_lr": result.learning_rate, "grad_norm": result.grad_norm}
        return {"job_id": self.training_job_id, "metrics": metrics, "batch": {}}

    async def save_checkpoint(self, stage_info: Any = None, path: str | None = None) -> Reply:
        if stage_info is not None:
            raise UnsupportedError("Checkpoints cannot be saved to a stage. Leave stage_info out.")
        saved = await self._client.save_checkpoint(path)
        fields = {"path": saved.path, "hf_path": None, "global_step": saved.global_step}
        return {"job_id": self.training_job_id} | fields

    async def save_weights(self, path: str) -> Reply:
        return {"job_id": self.training_job_id, "path": (await self._client.export_hf(path)).path}

    async def sync_weights(self, cuda_ipc: bool | None = None, low_memory: bool | None = None) -> Reply:
        synced = await self._client.sync_weights()
        return {"job_id": self.training_job_id, "status": "ok", "weight_version": synced.weight_version}

    async def weight_norm(self) -> Reply:
        norms = await self._client.weight_norm()
        return {"training_norm": norms.training_norm, "sampling_norm": norms.sampling_norm}

    async def _done(self, role: Role, op: OpFuture[None]) -> Reply:
        await op
        return {"job_id": self._client.jobs.get(role), "status": "ok", "workers": []}

    async def sleep_inference(self, level: int = 1) -> Reply:
        return await self._done(Role.SAMPLING, self._client.sleep_inference())

    async def wake_inference(self, tags: Sequence[str] | None = None) -> Reply:
        return await self._done(Role.SAMPLING, self._client.wake_inference())

    async def reset_prefix_cache(self) -> Reply:
        return await self._done(Role.SAMPLING, self._client.reset_prefix_cache())

    async def sleep_training(self, mode: str = "all") -> Reply:
        return await self._done(Role.TRAINING, self._client.sleep_training())

    async def wake_training(self) -> Reply:
        return await self._done(Role.TRAINING, self._client.wake_training())

    async def empty_training_cache(self) -> Reply:
        return await self._done(Role.TRAINING, self._client.empty_training_cache())

    async def sleep_log_prob(self) -> Reply:
        if self.log_prob_job_id is None:
            return {"status": "no_log_prob_job"}
        return await self._done(Role.LOG_PROB, self._client.sleep_log_prob())

    async def wake_log_prob(self) -> Reply:
        if self.log_prob_job_id is None:
            return {"status": "no_log_prob_job"}
        return await self._done(Role.LOG_PROB, self._client.wake_log_prob())

    def get_server_state(self) -> ServerState:
        return self._client.get_server_state()

    def reconnect_config(self) -> LegacyConfig:
        ids = {f"{role}_job_id": self._client.jobs.get(role) for role in Role}
        return self.config.model_copy(update=ids | {"attachment": self._client.reconnect_config()})

    def shutdown(self) -> Coroutine[Any, Any, None] | None:
        """To be awaited if `comm_protocol` is `ray`, and not otherwise, as before."""
        if self.config.comm_protocol == "ray":
            return asyncio.to_thread(self._client.shutdown)
        self._client.shutdown()
        return None
