"""Puts our forwarder and rollout replica where verl's GPU worker and engine would be."""

from functools import cached_property, partial
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf
from verl.single_controller.ray import RayResourcePool, ResourcePoolManager
from verl.trainer.ppo import v1
from verl.trainer.ppo.utils import Role as VerlRole
from verl.workers.rollout.replica import RolloutReplicaRegistry

from arctic_core import ArcticRLClientConfig, ConfigError
from arctic_plugins.verl import frozen_models, gpus, images
from arctic_plugins.verl.backend import ArcticBackend
from arctic_plugins.verl.modes import trainer_mode
from arctic_plugins.verl.replica import ArcticReplica
from arctic_plugins.verl.reward_model import RewardModel
from arctic_plugins.verl.selection import NAME
from arctic_plugins.verl.settings import check_supported, client_config
from arctic_plugins.verl.upstream import RAY_CPUS_BESIDE_STORAGE, TrainerHooks, has_remote_backend
from arctic_plugins.verl.worker import ArcticWorker, CriticWorker


def _fit_placement(config: DictConfig) -> None:
    gpus.leave_one_forwarder(config)
    needed = config.transfer_queue.backend.SimpleStorage.num_data_storage_units + RAY_CPUS_BESIDE_STORAGE
    if (found := ray.cluster_resources().get("CPU", 0)) < needed:
        raise ConfigError(
            f"verl's helpers need {needed} Ray CPUs and would wait for ever on the {found:g} that Ray has. "
            "Raise ray_kwargs.ray_init.num_cpus, or the cluster's --num-cpus; it may exceed the cores."
        )


class _ForwarderPools(ResourcePoolManager):
    """They reserve no GPU. verl divides its throughput by the count, so that is the backend's."""

    num_gpus = 0

    def create_resource_pool(self) -> None:
        for name, processes in self.resource_pool_spec.items():
            self.resource_pool_dict[name] = RayResourcePool(processes, False, name, max_colocate_count=1)

    def get_n_gpus(self) -> int:
        return self.num_gpus


SyncBase: Any = v1.PPOTrainerSync
_Base: Any = v1.PPOTrainer
if has_remote_backend():
    from verl.remote_backend import RemoteBackendRegistry

    RemoteBackendRegistry.register(NAME)(ArcticBackend)
    RemoteBackendRegistry.register_worker(NAME, lambda: ArcticWorker)
    RolloutReplicaRegistry.register(NAME, lambda: ArcticReplica)
    SyncBase = v1.PPOTrainerRemoteBackend  # type: ignore[attr-defined]


class PlacingTrainer(TrainerHooks, _Base):
    resource_pool_manager: Any
    role_worker_mapping: dict[Any, Any]

    def __init__(self, config: DictConfig) -> None:
        check_supported(config)
        _fit_placement(config)
        frozen_models.take_over(config)
        # verl picks its replay buffer and the mode's settings by its own name for it.
        config.trainer.v1.trainer_mode = trainer_mode(config)
        super().__init__(config)

    @cached_property
    def client_config(self) -> ArcticRLClientConfig:
        """Derived once, since that gives the notices."""
        return client_config(self.config)

    def init(self) -> None:
        super().init()
        if frozen_models.is_on(self.config, frozen_models.HAS_REWARD_MODEL):
            self.reward_loop_manager = RewardModel(self.config, self.backend.client)

    def before_workers_start(self) -> None:
        has_critic = self.role_worker_mapping.pop(VerlRole.Critic, None)
        # Under LoRA, verl's remote-backend trainer leaves its GPU worker in one role, and ours in the last.
        worker = list(self.role_worker_mapping.values())[-1] if self.backend else self._start_backend()
        pools = self.resource_pool_manager
        self.role_worker_mapping = dict.fromkeys(pools.mapping.keys() & self.role_worker_mapping, worker)
        if has_critic:
            self.role_worker_mapping[VerlRole.Critic] = self._attached(CriticWorker)
        self.resource_pool_manager = _ForwarderPools(pools.resource_pool_spec, pools.mapping)
        if self.backend.client.config.images:  # for the agent loops, which have only the config
            OmegaConf.update(self.config, images.SWITCH, True, force_add=True)
        jobs = self.backend.client.config.jobs
        self.resource_pool_manager.num_gpus = sum(job.num_gpus for job in jobs.values())

    def _start_backend(self) -> Any:
        """Released verl has no trainer that does so. Returns the forwarder's actor class."""
        self.backend = ArcticBackend.start(self.client_config, self.config)
        attached_replica: Any = partial(ArcticReplica, **self._attachment())
        RolloutReplicaRegistry.register(NAME, lambda: attached_replica)
        return self._attached(ArcticWorker)

    def _attachment(self) -> dict[str, Any]:
        return {"main_config": self.config, "backend_handle": self.backend.reconnect_handle()}

    def _attached(self, forwarder: Any) -> Any:
        """An actor class that takes verl's arguments for its own worker."""
        attachment = self._attachment()

        class AttachedWorker(forwarder):
            def __init__(self, **keywords: Any) -> None:
                super().__init__(**keywords, **attachment)

        return ray.remote(AttachedWorker)
