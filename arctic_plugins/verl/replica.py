"""Replaces verl's inference engine, and starts our rollout server."""

from typing import Any

import ray
from omegaconf import DictConfig
from verl.workers.rollout.replica import RolloutReplica

from arctic_plugins.verl import upstream
from arctic_plugins.verl.rollout_server import MAX_CONCURRENT_CALLS, RolloutServer


class ArcticReplica(RolloutReplica):
    """`servers` stays empty, so verl's sleep and wake calls, which free a GPU for training, do nothing."""

    def __init__(
        self, *arguments: Any, main_config: DictConfig, backend_handle: dict[str, Any], **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._server_arguments = main_config, backend_handle

    async def launch_servers(self) -> None:
        server: Any = ray.remote(RolloutServer).options(num_cpus=0, max_concurrency=MAX_CONCURRENT_CALLS)
        upstream.set_server(self, server.remote(*self._server_arguments), f"arctic-{self.replica_rank}")

    async def set_global_steps(self, global_steps: int) -> None:
        await self.server_handle.set_global_steps.remote(global_steps)

    async def sync_in_flight(self, global_steps: int, oldest_running_step: int) -> None:
        await self.server_handle.sync_in_flight.remote(global_steps, oldest_running_step)
