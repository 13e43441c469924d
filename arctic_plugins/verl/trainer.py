"""verl's synchronous trainer on the Arctic backend. Its loop runs unchanged."""

import asyncio
import statistics
import time
import uuid
from collections.abc import Callable
from typing import Any

import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.v1 import register_trainer
from verl.utils import tensordict_utils as tu

from arctic_core import BackendError
from arctic_core.adapter_kit import report_config
from arctic_plugins.adapter.reporter import RunReporter
from arctic_plugins.verl import estimators, upstream
from arctic_plugins.verl.agent_loops import ArcticLoopManager, Failures
from arctic_plugins.verl.checkpoints import CheckpointingTrainer
from arctic_plugins.verl.settings import NAME

TRAINER_MODE = NAME
# Only an agent loop manager of the user's own is polled. verl would wait two seconds.
POLL_INTERVAL_S = 0.02
FIGURES = {
    "reward": ("critic/score/mean",),
    "kl": ("actor/kl_loss", "actor/reward_kl_penalty"),
    **{name: (f"actor/{name}",) for name in ("grad_norm", "logprob_gap", "shared_tokens")},
}
PHASES = {
    "sampling": ("gen",),
    "scoring": ("old_log_prob", "ref"),
    "training": ("update_actor",),
    "sync": ("update_weights",),
    "saving": ("save_checkpoint",),
    "validation": ("testing",),
}


@register_trainer(TRAINER_MODE)
class ArcticTrainer(CheckpointingTrainer):
    def init(self) -> None:
        try:
            super().init()
        except BaseException:
            self._release()
            raise

    def fit(self, agent_loop_manager: Any) -> None:
        self._reporter = reporter = RunReporter(self.global_steps, FIGURES, PHASES)
        self._greedy_rewards: dict[str, float] = {}
        report_config(OmegaConf.to_yaml(self.config))
        try:
            super().on_init_end()
            self._announce_weights()
            super().fit(agent_loop_manager)
        except Exception:
            self.save_after_error()
            raise
        finally:
            self._release()
        last_step = max(reporter.first_step, self.global_steps - 1)
        reporter.report_end(last_step, self.run_checkpoints.last_checkpoint)

    def _release(self) -> None:
        if self.backend is not None:
            asyncio.run(self.backend.destroy())

    def on_init_end(self) -> None:
        """Left to `fit`. It waits for the forwarder, and verl's other helpers can start meanwhile."""

    def on_step_end(self) -> None:
        super().on_step_end()
        self._announce_weights()

    def _announce_weights(self) -> None:
        for replica in self.llm_server_manager.get_replicas():
            asyncio.run(replica.set_global_steps(self.global_steps))

    @property
    def _loops(self) -> ArcticLoopManager | None:
        manager = self.agent_loop_manager
        return manager if isinstance(manager, ArcticLoopManager) else None

    def wait_for_rollouts(self, partition: str) -> None:
        if not (self._loops and self._loops.wait()):
            time.sleep(POLL_INTERVAL_S)
        # Under sync_refill_failed_groups, verl would replace failed prompts for ever.
        batch_rollouts = self.config.data.train_batch_size * self.config.actor_rollout_ref.rollout.n
        if self._loops and len(self._loops.failures.causes) > batch_rollouts:
            self._stop_for(partition, self._loops.failures)

    def _stop_for(self, partition: str, failures: Failures) -> None:
        cause = failures.causes[0] if failures.causes else 'See the log above, after "Error in _run_prompt".'
        raise BackendError(
            f"Rollouts of {partition} step {self.global_steps} keep failing. The cause: {cause}"
        )

    def _check_rollouts(self, partition: str, prefix: str) -> dict[str, float]:
        """verl would carry on with whichever rollouts happened to succeed."""
        failures = Failures()
        if self._loops:
            self._loops.wait(for_all=True)
            failures, self._loops.failures = self._loops.failures, failures
        refills = partition == "train" and self.config.trainer.v1.sampler.get("sync_refill_failed_groups")
        if not refills and (failures.causes or self.replay_buffer.failure_keys[partition]):
            self._stop_for(partition, failures)
        return {
            f"{prefix}/rollout_failure/retries": failures.num_retries,
            f"{prefix}/rollout_failure/lost": len(failures.causes),
        }

    def on_sample_end(self) -> None:
        super().on_sample_end()
        self._failure_counts = self._check_rollouts("train", "training")

    def compute_advantage(self, compute: Callable[..., Any], batch: Any, metrics: dict[str, Any]) -> Any:
        metrics |= self._failure_counts
        with estimators.with_inputs(batch, self.config, self.backend.client, self._greedy_rewards):
            return compute(batch, metrics)

    def validation_metrics(self, compute: Callable[[], Any], rewards: list[float]) -> dict[str, float]:
        metrics = self._check_rollouts("val", "validation") | dict(compute())
        self._reporter.held_out_rewards[self.global_steps] = statistics.fmean(rewards)
        if self.global_steps == self._reporter.first_step:
            self.on_step_metrics(metrics, {})
        return metrics

    def on_step_metrics(self, metrics: dict[str, Any], timings: dict[str, float]) -> None:
        self._reporter.report_step(self.global_steps, self.total_training_steps, metrics, timings)

    def submit_prompts(self, submit: Callable[[TensorDict], Any], batch: TensorDict) -> Any:
        if self.config.algorithm.adv_estimator == "remax":
            self._greedy_rewards = self._run_greedily(submit, batch)
        return submit(batch)

    def _run_greedily(self, submit: Callable[[TensorDict], Any], batch: TensorDict) -> dict[str, float]:
        """Each prompt's reward for one greedy rollout, by its uid."""
        greedy, original_uids = batch.copy(), {str(uuid.uuid4()): uid for uid in batch["uid"]}
        tu.assign_non_tensor_stack(greedy, "uid", list(original_uids))
        tu.assign_non_tensor(greedy, **upstream.GREEDY)
        submit(greedy)
        rollouts, _ = self.replay_buffer.sample(
            global_steps=self.global_steps, partition_id="train", batch_size=len(batch)
        )
        data = estimators.read(rollouts, "uid", "rm_scores")
        tq.kv_clear(keys=rollouts.keys, partition_id="train")
        pairs = zip(data["uid"], data["rm_scores"].unbind(), strict=True)
        return {original_uids[uid]: float(scores.sum()) for uid, scores in pairs}
