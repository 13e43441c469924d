"""Drives `ArcticBackend` on released verl, which has no remote-backend trainer of its own.

verl's loop runs unchanged. This only swaps its GPU worker and rollout engine for our forwarders.
"""

import asyncio
import logging
import os
import statistics
import time
from functools import partial
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.single_controller.ray import RayResourcePool, ResourcePoolManager
from verl.trainer.ppo.v1 import PPOTrainerSync, register_trainer
from verl.workers.rollout.replica import RolloutReplicaRegistry

from arctic_core import BackendError, ConfigError, RunSummary
from arctic_plugins.verl.backend import ArcticBackend
from arctic_plugins.verl.register import RAY_CPUS_BESIDE_STORAGE
from arctic_plugins.verl.replica import ArcticReplica
from arctic_plugins.verl.settings import NAME, PLACEMENT, check_supported
from arctic_plugins.verl.worker import ArcticWorker

logger = logging.getLogger(__name__)

TRAINER_MODE = NAME
# verl's own two seconds would be added to every step.
ROLLOUT_POLL_INTERVAL_S = 0.1


class _ForwarderPools(ResourcePoolManager):
    def create_resource_pool(self) -> None:
        for name, processes in self.resource_pool_spec.items():
            self.resource_pool_dict[name] = RayResourcePool(processes, False, name, max_colocate_count=1)


def _fit_placement(config: DictConfig) -> None:
    for key, value in PLACEMENT.items():
        if (given := OmegaConf.select(config, key)) != value:
            logger.warning("%s=%s has no effect: remote_backend places the models.", key, given)
            OmegaConf.update(config, key, value)
    needed = config.transfer_queue.backend.SimpleStorage.num_data_storage_units + RAY_CPUS_BESIDE_STORAGE
    if (found := ray.cluster_resources().get("CPU", 0)) < needed:
        raise ConfigError(
            f"verl's helpers need {needed} Ray CPUs and would wait for ever on the {found:g} that Ray has. "
            "Raise ray_kwargs.ray_init.num_cpus, or the cluster's --num-cpus; it may exceed the cores."
        )


@register_trainer(TRAINER_MODE)
class ArcticTrainer(PPOTrainerSync):
    def __init__(self, config: DictConfig) -> None:
        check_supported(config)
        _fit_placement(config)
        config.trainer.v1.trainer_mode = "sync"  # under any other name verl picks its asynchronous buffer
        super().__init__(config)
        self.replay_buffer.poll_interval = ROLLOUT_POLL_INTERVAL_S
        self._backend: ArcticBackend | None = None
        self._rewards: dict[int, float] = {}
        self._last_checkpoint: str | None = None

    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        self._backend = ArcticBackend.from_config(self.config)
        attachment: dict[str, Any] = {
            "main_config": self.config,
            "backend_handle": self._backend.reconnect_handle(),
        }

        class AttachedWorker(ArcticWorker):
            def __init__(self, **keywords: Any) -> None:
                super().__init__(**keywords, **attachment)

        self.role_worker_mapping: dict[Any, Any] = dict.fromkeys(
            self.role_worker_mapping, ray.remote(AttachedWorker)
        )
        pools: Any = self.resource_pool_manager
        self.resource_pool_manager: Any = _ForwarderPools(pools.resource_pool_spec, pools.mapping)
        attached_replica: Any = partial(ArcticReplica, **attachment)
        RolloutReplicaRegistry.register(NAME, lambda: attached_replica)

    def init(self) -> None:
        try:
            super().init()
        except BaseException:
            self._release()
            raise

    def fit(self, agent_loop_manager: Any) -> None:
        first_step, started = self.global_steps, time.monotonic()
        try:
            super().fit(agent_loop_manager)
        finally:
            self._release()
        last_step = max(first_step, self.global_steps - 1)
        RunSummary(
            first_step=first_step,
            last_step=last_step,
            duration_s=time.monotonic() - started,
            reward_before=self._rewards.get(first_step),
            reward_after=self._rewards.get(last_step),
            checkpoint=self._last_checkpoint,
        ).publish()

    def _release(self) -> None:
        if self._backend is not None:
            asyncio.run(self._backend.destroy())

    def on_init_end(self) -> None:
        super().on_init_end()
        self._announce_weights()

    def on_step_end(self) -> None:
        super().on_step_end()
        self._announce_weights()

    def _announce_weights(self) -> None:
        replicas: list[Any] = self.llm_server_manager.get_replicas()
        for replica in replicas:
            asyncio.run(replica.set_global_steps(self.global_steps))

    def on_sample_end(self) -> None:
        super().on_sample_end()
        if not self.config.trainer.v1.sampler.sync_refill_failed_groups:
            self._refuse_failed_rollouts("train")

    def _refuse_failed_rollouts(self, partition: str) -> None:
        """verl would carry on with whichever rollouts happened to succeed."""
        if failed := self.replay_buffer.failure_keys[partition]:
            raise BackendError(
                f"Rollouts failed for {len(failed)} {partition} prompts at step {self.global_steps}. "
                'The cause is in the log above, after "Error in _run_prompt".'
            )

    def _val_metrics_update(self, *arguments: Any, **keywords: Any) -> dict[str, float]:
        self._refuse_failed_rollouts("val")
        _, _, values_by_name, *_ = arguments
        self._rewards[self.global_steps] = statistics.fmean(values_by_name["reward"])
        return super()._val_metrics_update(*arguments, **keywords)

    def _save_checkpoint(self) -> None:
        super()._save_checkpoint()
        folder = os.path.join(self.config.trainer.default_local_dir, f"global_step_{self.global_steps}")
        self._last_checkpoint = os.path.abspath(folder)
