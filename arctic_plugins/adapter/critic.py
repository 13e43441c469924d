"""PPO's critic, as one of the client's further models."""

from collections.abc import Mapping
from typing import Any

from arctic_core import ArcticRLClient
from arctic_plugins.adapter.policy import TrainedModel

# Both frameworks also give its folder in a checkpoint this name.
CRITIC = "critic"


def as_model(**settings: Any) -> dict[str, Any]:
    """Its entry in the client's `models`."""
    return {CRITIC: {"head": "value", "trained": True, **settings}}


def backend_problems(block: Mapping[str, Any], estimator_key: str) -> list[str]:
    """`block` is `remote_backend`."""
    remedy = f"use remote_backend.backend=onprem, or no critic and {estimator_key}=grpo"
    return [f"a critic on Cortex, which has no value head ({remedy})"] * (block.get("backend") == "cortex")


def critic_of(client: ArcticRLClient) -> TrainedModel:
    return TrainedModel(client.model(CRITIC), ["values"])
