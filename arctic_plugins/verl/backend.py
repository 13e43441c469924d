"""verl's `RemoteBackend` contract, over the client."""

import asyncio
import pkgutil
from dataclasses import asdict
from typing import Any, Self

from omegaconf import DictConfig

from arctic_core import ArcticRLClient, ArcticRLClientConfig, UnsupportedError, create_arctic_rl_client
from arctic_plugins.adapter.placement import announce
from arctic_plugins.verl import modes
from arctic_plugins.verl.settings import client_config
from arctic_plugins.verl.upstream import has_remote_backend

_Contract: Any = pkgutil.resolve_name("verl.remote_backend:RemoteBackend") if has_remote_backend() else object


class ArcticBackend(_Contract):
    """The trainer creates one, which owns the jobs. The forwarder and the rollout server attach to it."""

    def __init__(self, client: ArcticRLClient) -> None:
        self.client = client

    @classmethod
    def from_config(cls, main_config: DictConfig, *, handle: dict[str, Any] | None = None) -> Self:
        if handle is None:
            return cls.start(client_config(main_config), main_config)
        return cls(create_arctic_rl_client(handle["config"]))

    @classmethod
    def start(cls, config: ArcticRLClientConfig, main_config: DictConfig) -> Self:
        announce(config)
        try:
            return cls(create_arctic_rl_client(config))
        except UnsupportedError as error:
            if "in_flight" not in str(error):
                raise
            mode = modes.trainer_mode(main_config)
            raise UnsupportedError(
                f"{error} {modes.KEY}={mode} needs that, and {modes.SYNC} does not."
            ) from error

    def reconnect_handle(self) -> dict[str, Any]:
        return {"config": self.client.reconnect_config()}

    def requires_single_forwarder(self) -> bool:
        return True

    async def update_weights(self) -> dict[str, Any]:
        return asdict(await self.client.sync_weights())

    async def save_checkpoint(self, path: str | None = None) -> dict[str, Any]:
        return asdict(await self.client.save_checkpoint(path))

    async def destroy(self) -> None:
        await asyncio.to_thread(self.client.shutdown)
