"""verl's synchronous trainer on the Arctic backend. Its loop runs unchanged."""

import asyncio
import statistics
import time
import uuid
from typing import Any

import transfer_queue as tq
from omegaconf import DictConfig, OmegaConf
from tensordict import TensorDict
from verl.trainer.ppo.v1 import register_trainer
from verl.utils import tensordict_utils as tu

from arctic_core import BackendError, Role
from arctic_core.adapter_kit import RunSummary, StepReport, report_config
from arctic_plugins.adapter.policy import seconds_by_phase
from arctic_plugins.verl import estimators
from arctic_plugins.verl.agent_loops import ArcticLoopManager, Failures
from arctic_plugins.verl.checkpoints import CheckpointingTrainer
from arctic_plugins.verl.placement import ForwarderPools, fit_placement
from arctic_plugins.verl.settings import NAME, check_supported

TRAINER_MODE = NAME
# Only an agent loop manager of the user's own is polled. verl would wait two seconds.
POLL_INTERVAL_S = 0.02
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
    def __init__(self, config: DictConfig) -> None:
        check_supported(config)
        fit_placement(config)
        super().__init__(config)
        self.replay_buffer._wait_for_next_poll = self._wait_for_rollouts
        self._rewards: dict[int, float] = {}
        self._greedy_rewards: dict[str, float] = {}

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        pools: Any = self.resource_pool_manager
        self.resource_pool_manager: Any = ForwarderPools(pools.resource_pool_spec, pools.mapping)
        # Under LoRA, verl's remote-backend trainer leaves its GPU worker in one role.
        ours = list(self.role_worker_mapping.values())[-1]
        self.role_worker_mapping: dict[Any, Any] = dict.fromkeys(
            pools.mapping.keys() & self.role_worker_mapping, ours
        )

    def _get_n_gpus_for_throughput(self) -> int:
        return sum(map(self._backend.client.config.num_workers, Role))

    def init(self) -> None:
        try:
            super().init()
        except BaseException:
            self._release()
            raise

    def fit(self, agent_loop_manager: Any) -> None:
        first_step, started = self.global_steps, time.monotonic()
        self._first_step = first_step
        report_config(OmegaConf.to_yaml(self.config))
        try:
            super().on_init_end()
            self._announce_weights()
            super().fit(agent_loop_manager)
        except Exception:
            self._save_after_error()
            raise
        finally:
            self._release()
        last_step = max(first_step, self.global_steps - 1)
        RunSummary(
            first_step=first_step,
            last_step=last_step,
            duration_s=time.monotonic() - started,
            reward_before=self._rewards.get(first_step),
            reward_after=self._rewards.get(last_step),
            checkpoint=str(self.last_checkpoint) if self.last_checkpoint else None,
        ).publish()

    def _release(self) -> None:
        if self._backend is not None:
            asyncio.run(self._backend.destroy())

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

    def _wait_for_rollouts(self, partition_id: str, last_debug_time: float) -> float:
        if not (self._loops and self._loops.wait()):
            time.sleep(POLL_INTERVAL_S)
        # Under sync_refill_failed_groups, verl would replace failed prompts for ever.
        batch_rollouts = self.config.data.train_batch_size * self.config.actor_rollout_ref.rollout.n
        if self._loops and len(self._loops.failures.causes) > batch_rollouts:
            self._stop_for(partition_id, self._loops.failures)
        return last_debug_time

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

    def _balance_batch(self, batch: Any, metrics: dict[str, Any], **keywords: Any) -> Any:
        metrics |= self._check_rollouts("train", "training")
        return super()._balance_batch(batch, metrics, **keywords)

    def _val_metrics_update(self, *arguments: Any, **keywords: Any) -> dict[str, float]:
        counts = self._check_rollouts("val", "validation")
        _, _, values_by_name, *_ = arguments
        self._rewards[self.global_steps] = statistics.fmean(values_by_name["reward"])
        metrics = counts | dict(super()._val_metrics_update(*arguments, **keywords))
        if self.global_steps == self._first_step:
            self._report(metrics, {})
        return metrics

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], timing_raw: Any, **keywords: Any) -> None:
        super()._compute_metrics(batch, metrics, timing_raw, **keywords)
        self._report(metrics, seconds_by_phase(timing_raw, PHASES))

    def _report(self, metrics: dict[str, Any], seconds: dict[str, float]) -> None:
        StepReport(
            step=self.global_steps,
            total_steps=self.total_training_steps,
            reward=metrics.get("critic/score/mean"),
            held_out_reward=self._rewards.get(self.global_steps),
            kl=metrics.get("actor/kl_loss", metrics.get("actor/reward_kl_penalty")),
            seconds=seconds,
            **{name: metrics.get(f"actor/{name}") for name in ("grad_norm", "logprob_gap", "shared_tokens")},
        ).publish(metrics)

    def _submit_batch_to_rollout(self, batch: TensorDict) -> Any:
        if self.config.algorithm.adv_estimator == "remax":
            self._greedy_rewards = self._run_greedily(batch)
        return super()._submit_batch_to_rollout(batch)

    def _run_greedily(self, batch: TensorDict) -> dict[str, float]:
        """Each prompt's reward for one greedy rollout, by its uid."""
        greedy, stand_ins = batch.copy(), {str(uuid.uuid4()): uid for uid in batch["uid"]}
        tu.assign_non_tensor_stack(greedy, "uid", list(stand_ins))
        tu.assign_non_tensor(greedy, __rollout_n__=1, __do_sample__=False)
        super()._submit_batch_to_rollout(greedy)
        rollouts, _ = self.replay_buffer.sample(
            global_steps=self.global_steps, partition_id="train", batch_size=len(batch)
        )
        data = estimators.read(rollouts, "uid", "rm_scores")
        tq.kv_clear(keys=rollouts.keys, partition_id="train")
        pairs = zip(data["uid"], data["rm_scores"].unbind(), strict=True)
        return {stand_ins[uid]: float(scores.sum()) for uid, scores in pairs}

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        algorithm, name = self.config.algorithm, self.config.algorithm.adv_estimator
        algorithm.adv_estimator = estimators.bind(
            batch, self.config, self._backend.client, self._greedy_rewards
        )
        try:
            return super()._compute_advantage(batch, metrics)
        finally:
            algorithm.adv_estimator = name
