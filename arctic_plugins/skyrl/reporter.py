"""Tells `arctic-rl run` about each step, and about the whole run."""

import time
from pathlib import Path
from typing import Any

from skyrl.train.utils.callbacks import TrainingCallback

from arctic_core.adapter_kit import RunSummary, StepReport
from arctic_plugins.adapter.policy import seconds_by_phase

PHASES = {
    "sampling": ("generate", "wait_for_generation_buffer"),
    "scoring": ("fwd_logprobs_values_reward",),
    "training": ("train_critic_and_policy",),
    "sync": ("sync_weights",),
    "saving": ("save_checkpoints", "save_hf_model"),
    "validation": ("eval",),
}


class Reporter(TrainingCallback):
    def on_train_start(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._first_step, self._started = callback_input.global_step, time.monotonic()
        self._rewards: dict[int, float] = {}
        self._checkpoint: str | None = trainer.cfg.trainer.resume_path

    def on_eval_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._rewards[callback_input.global_step] = callback_input.metrics["eval/all/avg_score"]

    def on_log(self, trainer: Any, callback_input: Any, control: Any) -> None:
        logs, step = callback_input.logs, callback_input.global_step
        timings = {name.removeprefix("timing/"): value for name, value in logs.items()}
        StepReport(
            step=step,
            total_steps=callback_input.total_steps,
            reward=logs.get("reward/avg_raw_reward"),
            held_out_reward=self._rewards.get(step),
            kl=logs.get("policy/policy_kl", logs.get("loss/avg_kl")),
            grad_norm=logs.get("policy/grad_norm"),
            logprob_gap=logs.get("policy/minibatch_rollout_logprobs_abs_diff_mean"),
            shared_tokens=logs.get("policy/shared_tokens"),
            seconds=seconds_by_phase(timings, PHASES) if step > self._first_step else {},
        ).publish(logs)

    def on_save(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._checkpoint = str(Path(callback_input.ckpt_path).absolute())

    def on_train_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        RunSummary(
            first_step=self._first_step,
            last_step=callback_input.global_step,
            duration_s=time.monotonic() - self._started,
            reward_before=self._rewards.get(self._first_step),
            reward_after=self._rewards.get(callback_input.global_step),
            checkpoint=self._checkpoint,
        ).publish()
