"""The task's reward as verl's `reward.custom_reward_function`."""

from collections.abc import Mapping
from typing import Any

from arctic_plugins.rewards import find_reward


def compute_score(
    solution_str: str, ground_truth: str, extra_info: Mapping[str, Any] | None = None, **_: Any
) -> float:
    info = extra_info or {}
    return find_reward(info.get("arctic_reward"))(solution_str, ground_truth, info.get("question", ""))
