"""Passes SkyRL's metrics to the `RunReporter`."""

from typing import Any

from skyrl.train.utils.callbacks import TrainingCallback

from arctic_plugins.adapter.reporter import RunReporter

FIGURES = {
    "reward": ("reward/avg_raw_reward",),
    "kl": ("policy/policy_kl", "loss/avg_kl"),
    "grad_norm": ("policy/grad_norm",),
    "logprob_gap": ("policy/minibatch_rollout_logprobs_abs_diff_mean",),
    "shared_tokens": ("policy/shared_tokens",),
}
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
        self._reporter = RunReporter(callback_input.global_step, FIGURES, PHASES)

    def on_eval_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        reward = callback_input.metrics["eval/all/avg_score"]
        self._reporter.held_out_rewards[callback_input.global_step] = reward

    def on_log(self, trainer: Any, callback_input: Any, control: Any) -> None:
        logs, step = callback_input.logs, callback_input.global_step
        timings = {name.removeprefix("timing/"): value for name, value in logs.items()}
        self._reporter.report_step(step, callback_input.total_steps, logs, timings)

    def on_train_end(self, trainer: Any, callback_input: Any, control: Any) -> None:
        self._reporter.report_end(callback_input.global_step, trainer.run_checkpoints.last_checkpoint)
