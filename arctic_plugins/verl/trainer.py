"""verl's trainer on the Arctic backend, and its synchronous mode. Its loop runs unchanged."""

import asyncio
import statistics
import time
import uuid
from abc import abstractmethod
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
from arctic_plugins.verl import estimators, modes, upstream
from arctic_plugins.verl.agent_loops import ArcticLoopManager, Failures
from arctic_plugins.verl.checkpoints import CheckpointingTrainer
from arctic_plugins.verl.placement import SyncBase

# Only an agent loop manager of the user's own is polled. verl would wait two seconds.
POLL_INTERVAL_S = 0.02
FIGURES = {
    "reward": ("critic/score/mean",),
    "kl": ("actor/distillation/loss", "actor/kl_loss", "actor/reward_kl_penalty"),
    **{name: (f"actor/{name}",) for name in ("grad_norm", "logprob_gap", "shared_tokens")},
}
PHASES = {
    "sampling": ("gen",),
    "scoring": ("reward", "old_log_prob", "ref", "values"),
    "training": ("update_actor", "update_critic"),
    "sync": ("update_weights",),
    "saving": ("save_checkpoint",),
    "validation": ("testing",),
}


class ArcticTrainer(CheckpointingTrainer):
    """What all modes share."""

    @abstractmethod
    def sync_weights(self) -> None: ...

    @abstractmethod
    def _await_progress(self, loops: ArcticLoopManager) -> bool:
        """False if no prompts are running."""

    def stop_rollouts(self) -> None:
        """For a mode in which some outlast their step."""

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
            self._run_loop(agent_loop_manager)
        except Exception:
            self.save_after_error()
            raise
        finally:
            self._release()
        last_step = max(reporter.first_step, self.global_steps - 1)
        reporter.report_end(last_step, self.run_checkpoints.last_checkpoint)

    def _run_loop(self, agent_loop_manager: Any) -> None:
        self.agent_loop_manager = agent_loop_manager
        try:
            self.sync_weights()
            super().fit(agent_loop_manager)
        finally:
            self.stop_rollouts()

    def _release(self) -> None:
        if self.backend is not None:
            asyncio.run(self.backend.destroy())

    def on_init_end(self) -> None:
        """Left to `fit`. It waits for the forwarder, and verl's other helpers can start meanwhile."""

    @property
    def _replica(self) -> Any:
        (replica,) = self.llm_server_manager.get_replicas()
        return replica

    @property
    def _loops(self) -> ArcticLoopManager | None:
        manager = self.agent_loop_manager
        return manager if isinstance(manager, ArcticLoopManager) else None

    def wait_for_rollouts(self, partition: str) -> None:
        if not (self._loops and self._await_progress(self._loops)):
            time.sleep(POLL_INTERVAL_S)
        # Where verl replaces failed prompts, it would do so for ever.
        batch_rollouts = self.config.data.train_batch_size * self.config.actor_rollout_ref.rollout.n
        if self._loops and len(self._loops.failures[partition].causes) > batch_rollouts:
            self._stop_for(partition, self._loops.failures[partition])

    def _stop_for(self, partition: str, failures: Failures) -> None:
        cause = failures.causes[0] if failures.causes else 'See the log above, after "Error in _run_prompt".'
        raise BackendError(
            f"Rollouts of {partition} step {self.global_steps} keep failing. The cause: {cause}"
        )

    def _take_failures(self, partition: str) -> Failures:
        return self._loops.failures.pop(partition, Failures()) if self._loops else Failures()

    def _check_rollouts(self, partition: str, *, refills: bool = False) -> Failures:
        """verl would carry on with whichever rollouts happened to succeed."""
        if self._loops:
            self._loops.wait_for_all(partition)
        failures = self._take_failures(partition)
        if not refills and (failures.causes or self.replay_buffer.failure_keys[partition]):
            self._stop_for(partition, failures)
        return failures

    def compute_advantage(self, compute: Callable[..., Any], batch: Any, metrics: dict[str, Any]) -> Any:
        with estimators.with_inputs(batch, self.config, self.backend.client, self._greedy_rewards):
            return compute(batch, metrics)

    def validation_metrics(self, compute: Callable[[], Any], rewards: list[float]) -> dict[str, float]:
        metrics = self._check_rollouts("val").as_metrics("validation") | dict(compute())
        self._reporter.held_out_rewards[self.global_steps] = statistics.fmean(rewards)
        if self.global_steps == self._reporter.first_step:
            self.on_step_metrics(metrics, {})
        return metrics

    def on_step_metrics(self, metrics: dict[str, Any], timings: dict[str, float]) -> None:
        self._reporter.report_step(self.global_steps, self.total_training_steps, metrics, timings)


@register_trainer(modes.registered_name(modes.SYNC))
class SyncTrainer(ArcticTrainer, SyncBase):
    def sync_weights(self) -> None:
        SyncBase.on_init_end(self)
        self._announce_weights()

    def on_step_end(self) -> None:
        super().on_step_end()
        self._announce_weights()

    def _announce_weights(self) -> None:
        asyncio.run(self._replica.set_global_steps(self.global_steps))

    def _await_progress(self, loops: ArcticLoopManager) -> bool:
        return loops.wait()

    def on_sample_end(self) -> None:
        super().on_sample_end()
        refills = self.config.trainer.v1.sampler.get("sync_refill_failed_groups")
        self._failure_counts = self._check_rollouts("train", refills=refills).as_metrics("training")

    def compute_advantage(self, compute: Callable[..., Any], batch: Any, metrics: dict[str, Any]) -> Any:
        metrics |= self._failure_counts
        return super().compute_advantage(compute, batch, metrics)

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
