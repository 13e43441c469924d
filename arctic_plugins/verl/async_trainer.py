"""verl's asynchronous modes. Its loop, replay buffer and staleness control run unchanged.

verl's own two trainers differ in where they put their engines, and stop their replies for a sync. Here the
backend places the models and swaps the weights under running replies, so one trainer serves both modes.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
import transfer_queue as tq
from omegaconf import DictConfig
from tensordict import TensorDict
from verl.trainer.ppo.v1 import get_trainer_cls, register_trainer
from verl.utils.debug import marked_timer

from arctic_plugins.verl import modes, upstream
from arctic_plugins.verl.agent_loops import CANCEL_WAIT_S, ArcticLoopManager
from arctic_plugins.verl.trainer import ArcticTrainer


class AsyncTrainer(upstream.AsyncTrainerHooks, ArcticTrainer):
    def __init__(self, config: DictConfig) -> None:
        super().__init__(config)
        is_bypassed = config.algorithm.rollout_correction.bypass_mode
        self._scores_ahead = self.parameter_sync_step > 1 and not is_bypassed
        self._scored_ahead: deque[tuple[Any, dict[str, Any]]] = deque()
        self._submitted_since_update: set[str] = set()

    def on_train_begin(self) -> None:
        """verl's own trainer for the mode submits the warm-up batches."""
        get_trainer_cls(self.trainer_mode).on_train_begin(self)

    def on_sample_end(self) -> None:
        """Replies run on while the batch trains."""

    def on_step_end(self) -> None:
        with marked_timer("update_weights", self.timing_raw):
            self.sync_weights()

    def sync_weights(self) -> None:
        oldest_step = self._loops.oldest_running_step(self.global_steps) if self._loops else self.global_steps
        asyncio.run(self._replica.sync_in_flight(self.global_steps, oldest_step))

    def prepare_step(self) -> dict[str, Any]:
        """The old log-probs of all of a step's mini-batches are those of the weights that it starts with.

        verl swaps those weights back in for each. The backend has one copy, so all are scored first.
        """
        metrics: dict[str, Any] = super().prepare_step()
        batch_size = self.config.data.train_batch_size // self.parameter_sync_step
        for _ in range(self.parameter_sync_step if self._scores_ahead else 0):
            with marked_timer("gen", self.timing_raw):
                batch, own_metrics = self.sample_now(
                    global_steps=self.global_steps, partition_id="train", batch_size=batch_size
                )
            with marked_timer("old_log_prob", self.timing_raw):
                self._scored_ahead.append((self.score_now(batch, own_metrics), own_metrics))
        return metrics

    def sample_batch(self, global_steps: int, partition_id: str, batch_size: int) -> Any:
        if self._scores_ahead and partition_id == "train":
            return self._scored_ahead.popleft()
        return self.sample_now(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)

    def prepare_batch(self, prepare: Callable[[], Any], batch: Any) -> Any:
        return batch if self._scores_ahead else prepare()

    def _await_progress(self, loops: ArcticLoopManager) -> bool:
        return loops.wait_for_a_prompt()

    def on_step_metrics(self, metrics: dict[str, Any], timings: dict[str, float]) -> None:
        if timings:  # the first validation has none. verl's buffer has replaced the prompts that failed.
            metrics |= self._take_failures("train").as_metrics("training")
        super().on_step_metrics(metrics, timings)

    def stop_rollouts(self) -> None:
        """The loops go first, so that their prompts stay unfinished, and a resume starts them again."""
        if self._loops:
            self._loops.cancel()
        ray.wait([self._replica.server_handle.cancel_replies.remote()], timeout=CANCEL_WAIT_S)

    def submit_prompts(self, submit: Callable[[TensorDict], Any], batch: TensorDict) -> Any:
        self._submitted_since_update.update(batch["uid"])
        return submit(batch)

    def update_model(self, update: Callable[[], Any], *, ends_batch: bool) -> Any:
        self._submitted_since_update.clear()
        return super().update_model(update, ends_batch=ends_batch)

    def save_checkpoint(self, save: Callable[[], None]) -> None:
        if self.run_checkpoints.rescue.is_saving:
            self._rewind_queue()
        super().save_checkpoint(save)

    def _rewind_queue(self) -> None:
        """A save after an error has the data loader as of the last update, so later prompts come again."""
        for partition, keys in tq.kv_list().items():
            if later := [
                key for key in keys if partition == "val" or key.split("_")[0] in self._submitted_since_update
            ]:
                tq.kv_clear(keys=later, partition_id=partition)


for mode in modes.ASYNC_MODES:
    register_trainer(modes.registered_name(mode))(AsyncTrainer)
