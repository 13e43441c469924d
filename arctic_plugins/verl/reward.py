"""The task's reward as verl's `reward.custom_reward_function`."""

import json
from collections.abc import Mapping
from typing import Any

from arctic_plugins.tasks.rewards import find_reward


def compute_score(
    solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None, **_: Any
) -> float:
    info = extra_info or {}
    # As text, so that verl's own keys hide no column, and each call has its own copy.
    answer, columns = json.loads(info["arctic_row"]) if "arctic_row" in info else (ground_truth, {})
    return find_reward(info.get("arctic_reward"))(solution_str, answer, info.get("question", ""), columns)
