"""Puts our forwarder and rollout replica where verl's GPU worker and engine would be."""

import logging
from functools import partial
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.single_controller.ray import RayResourcePool, ResourcePoolManager
from verl.trainer.ppo import v1
from verl.workers.rollout.replica import RolloutReplicaRegistry

from arctic_core import ConfigError
from arctic_plugins.adapter.notices import notify
from arctic_plugins.verl.backend import ArcticBackend
from arctic_plugins.verl.replica import ArcticReplica
from arctic_plugins.verl.settings import NAME, PLACEMENT
from arctic_plugins.verl.upstream import RAY_CPUS_BESIDE_STORAGE, has_remote_backend
from arctic_plugins.verl.worker import ArcticWorker

logger = logging.getLogger(__name__)


def fit_placement(config: DictConfig) -> None:
    for key, value in PLACEMENT.items():
        if (given := OmegaConf.select(config, key)) != value:
            notify(logger, f"{key}={given} has no effect: remote_backend places the models.")
            OmegaConf.update(config, key, value)
    needed = config.transfer_queue.backend.SimpleStorage.num_data_storage_units + RAY_CPUS_BESIDE_STORAGE
    if (found := ray.cluster_resources().get("CPU", 0)) < needed:
        raise ConfigError(
            f"verl's helpers need {needed} Ray CPUs and would wait for ever on the {found:g} that Ray has. "
            "Raise ray_kwargs.ray_init.num_cpus, or the cluster's --num-cpus; it may exceed the cores."
        )


class ForwarderPools(ResourcePoolManager):
    def create_resource_pool(self) -> None:
        for name, processes in self.resource_pool_spec.items():
            self.resource_pool_dict[name] = RayResourcePool(processes, False, name, max_colocate_count=1)


class _RemoteBackendTrainer(v1.PPOTrainerSync):
    """For released verl, which has no trainer for its `RemoteBackend` contract."""

    def __init__(self, config: DictConfig) -> None:
        config.trainer.v1.trainer_mode = "sync"  # under any other name verl picks its asynchronous buffer
        super().__init__(config)
        self._backend: ArcticBackend | None = None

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
        attached_replica: Any = partial(ArcticReplica, **attachment)
        RolloutReplicaRegistry.register(NAME, lambda: attached_replica)


def base_trainer() -> Any:
    if not has_remote_backend():
        return _RemoteBackendTrainer
    from verl.remote_backend import RemoteBackendRegistry

    RemoteBackendRegistry.register(NAME)(ArcticBackend)
    RemoteBackendRegistry.register_worker(NAME, lambda: ArcticWorker)
    RolloutReplicaRegistry.register(NAME, lambda: ArcticReplica)
    return v1.PPOTrainerRemoteBackend  # type: ignore[attr-defined]
