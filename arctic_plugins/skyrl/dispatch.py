"""Replaces SkyRL's `WorkerDispatch`. It holds no model, and passes each call to the backend."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from skyrl.backends.skyrl_train.distributed.dispatch import WorkerOutput
from skyrl.train.generators.utils import get_custom_chat_template
from torch import Tensor

from arctic_core import ArcticRLClient, Feature
from arctic_plugins.adapter.critic import CRITIC, critic_of
from arctic_plugins.adapter.policy import Policy, TrainedModel
from arctic_plugins.skyrl.loss import PolicyLoss, ValueLoss
from arctic_plugins.skyrl.tensors import response_samples, to_columns

# Where an export shares the checkpoint's folder, vLLM would take the checkpoint's files for weights too.
UNDER_AN_EXPORT = "checkpoint"


class ArcticDispatch:
    def __init__(
        self, cfg: Any, policy: Policy, reference: ArcticRLClient, lr_schedule: Callable[[int], float]
    ) -> None:
        self.policy = policy
        self._reference = reference
        self._trained: dict[str, TrainedModel] = {"policy": policy}
        self._lr_schedules = {"policy": lr_schedule}
        self._trainer = cfg.trainer
        self._temperature = cfg.trainer.algorithm.temperature
        self._loss, self._value_loss = PolicyLoss(cfg.trainer), ValueLoss(cfg.trainer)
        generator = cfg.generator
        # SkyRL applies a custom template only to conversations.
        custom = generator.use_conversation_multi_turn and not generator.batched
        self._chat_template = generator.chat_template_kwargs.get("chat_template") or (
            get_custom_chat_template(generator.chat_template) if custom else None
        )

    def add_critic(self, lr_schedule: Callable[[int], float]) -> None:
        self._trained[CRITIC], self._lr_schedules[CRITIC] = critic_of(self.policy.client), lr_schedule

    def log_probs(self, model: str, batch: Any) -> Tensor:
        samples = response_samples(batch)
        if model == "ref":  # SkyRL's FSDP worker for it scores at temperature 1
            temperature = self._temperature if self._trainer.strategy == "megatron" else 1.0
            scores = self._reference.fwd_no_grad(samples, temperature, reference_model=True).result()
        else:
            scores = self.policy.score(samples, self._temperature)
        return to_columns(scores.logprobs, batch["response_mask"].shape[1])

    def values(self, batch: Any) -> Tensor:
        scores = self._trained[CRITIC].score(response_samples(batch))
        return to_columns(scores.outputs["values"], batch["response_mask"].shape[1])

    def stage_data(
        self, model: str, data: Any, mini_batch_boundaries: Sequence[tuple[int, int]]
    ) -> list[Any]:
        return [data[start:end] for start, end in mini_batch_boundaries]

    def forward_backward_from_staged(self, model: str, chunk_refs: Any) -> WorkerOutput:
        if model == CRITIC:
            metrics = self._value_loss.backward(self._trained[model], chunk_refs)
        else:
            metrics = self._loss.backward(self.policy, chunk_refs)
        metrics["shared_tokens"] = self._trained[model].shared_token_fraction(response_samples(chunk_refs))
        return WorkerOutput(metrics=metrics | {f"{model}_lr": self._learning_rate(model)})

    def _learning_rate(self, model: str) -> float:
        return self._lr_schedules[model](self._trained[model].num_steps)

    def optim_step(self, model: str) -> float:
        return self._trained[model].step(self._learning_rate(model)).grad_norm

    async def save_weights_for_sampler(self) -> None:
        client, is_async = self.policy.client, self._trainer.fully_async.enabled
        await client.sync_weights(
            in_flight=is_async and Feature.IN_FLIGHT_SYNC in client.capabilities.features
        )

    def save_checkpoint(self, model: str, ckpt_dir: str, tokenizer: Any = None) -> None:
        folder, trainer = Path(ckpt_dir).absolute(), self._trainer
        is_shared = Path(trainer.export_path).resolve() == Path(trainer.ckpt_path).resolve()
        if trainer.hf_save_interval > 0 and is_shared:
            folder /= UNDER_AN_EXPORT
        self._trained[model].client.save_checkpoint(folder).result()

    def load_checkpoint(
        self,
        model: str,
        ckpt_dir: str,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
    ) -> None:
        self._trained[model].load(Path(ckpt_dir).absolute(), weights_only=not load_optimizer_states)

    def save_hf_model(self, model: str, export_dir: str, tokenizer: Any) -> None:
        own = (tokenizer, self._chat_template) if self._chat_template else ()
        self._trained[model].export(Path(export_dir).absolute(), *own)

    def get_lcm_dp_size(self) -> int:
        return 1

    def get_timing_metrics(self) -> dict[str, float]:
        return {}

    def init_weight_sync_state(self, inference_engine_client: Any) -> None:
        """The backend has connected its own trainer and sampler."""

    def finalize_pending_saves(self, model: str) -> None:
        """A save is whole when it returns."""

    def empty_cache(self, model: str | None = None) -> None:
        """SkyRL calls this to make room for its own engines."""
