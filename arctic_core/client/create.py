"""Creates a client: picks the backend's transport, then creates jobs or attaches to them."""

import asyncio
from collections.abc import Mapping
from typing import Any

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import ServerState
from arctic_core.client.client import ArcticRLClient
from arctic_core.errors import ArcticError, BackendError, DeadlineError, UnsupportedError
from arctic_core.futures import background_loop, spawn
from arctic_core.ops.transport import Transport
from arctic_core.plugins import find_transport


def create_arctic_rl_client(
    config: ArcticRLClientConfig | Mapping[str, Any], server_state: ServerState | None = None
) -> ArcticRLClient:
    """Start the jobs that `config` asks for, and return once they are ready.

    With `server_state`, or a config from `reconnect_config()`, attach to existing jobs instead.
    """
    config = ArcticRLClientConfig.parse(config)
    existing = config.attach_to if server_state is None else ServerState.parse(server_state)
    transport = find_transport(config)(config)
    opening = asyncio.run_coroutine_threadsafe(_open(transport, existing), background_loop())
    try:
        return ArcticRLClient(config, transport, opening.result(), owns_jobs=existing is None)
    except BaseException:  # Ctrl-C included: a start that does not finish leaves no job
        opening.cancel()
        spawn(transport.close()).result()
        raise


async def _open(transport: Transport, existing: ServerState | None) -> ServerState:
    config = transport.config
    try:
        async with asyncio.timeout(config.startup_timeout_s):
            if existing is None:
                state = await transport.create_jobs()
                state.capabilities.require(config.features)
            else:
                await transport.attach(state := existing)
            if missing := sorted(config.models.keys() - state.model_capabilities.keys()):
                raise UnsupportedError(
                    f"The {config.backend} backend holds no models {missing}. Leave them out."
                )
            return state
    except ArcticError:
        raise
    except TimeoutError:
        raise DeadlineError(
            f"The {config.backend} backend was not ready within startup_timeout_s="
            f"{config.startup_timeout_s:g}. Check that it has free resources, or raise the limit."
        ) from None
    except Exception as error:
        raise BackendError(
            f"The {config.backend} backend did not start: {type(error).__name__}: {error}"
        ) from error
