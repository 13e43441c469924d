"""The bundled tasks' reward as verl's `reward.custom_reward_function`."""

from typing import Any

from arctic_plugins.tasks import score


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    return score(solution_str, ground_truth)
