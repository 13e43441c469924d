"""How a run's processes tell `arctic-rl run` what they are doing. Outside such a run, nothing happens."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arctic_core.api.validated import Settings

RUN_FOLDER_VARIABLE = "ARCTIC_RL_RUN_DIR"
EVENTS, METRICS, CONFIG = "events.jsonl", "metrics.jsonl", "config.yaml"


def run_folder() -> Path | None:
    """None also on a machine that does not see the launcher's folder."""
    name = os.environ.get(RUN_FOLDER_VARIABLE)
    return Path(name) if name and Path(name, EVENTS).exists() else None


def _append(name: str, record: Mapping[str, Any]) -> bool:
    if folder := run_folder():
        # One write, so that processes do not interleave.
        with (folder / name).open("ab", buffering=0) as file:
            file.write(f"{json.dumps(record)}\n".encode())
    return folder is not None


def report_activity(activity: str, *, is_startup: bool = False) -> None:
    _append(EVENTS, {"startup" if is_startup else "activity": activity})


def report_notice(notice: str) -> None:
    _append(EVENTS, {"notice": notice})


def report_config(yaml_text: str) -> None:
    if folder := run_folder():
        (folder / CONFIG).write_text(yaml_text, encoding="utf-8")


def _number(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError):
        return None


class StepReport(Settings):
    """The figures that mean the same under every framework. None is not measured, or not finite."""

    step: int
    total_steps: int
    reward: Any = None
    held_out_reward: Any = None
    kl: Any = None
    grad_norm: Any = None
    logprob_gap: Any = None
    shared_tokens: Any = None
    seconds: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    loss: Any = None
    held_out_loss: Any = None
    """Only supervised training sets these two, and only its records have them."""

    def publish(self, framework_metrics: Mapping[str, Any]) -> None:
        own = {name: value if isinstance(value, int | dict) else _number(value) for name, value in self}
        if "loss" not in self.model_fields_set:
            del own["loss"], own["held_out_loss"]
        framework = {name: _number(value) for name, value in framework_metrics.items()}
        _append(METRICS, own | {"framework": framework})


class RunSummary(Settings):
    first_step: int
    last_step: int
    duration_s: float
    reward_before: float | None
    reward_after: float | None
    checkpoint: str | None
    held_out_losses: tuple[Any, Any] | None = None
    """Before and after supervised training, which has no reward."""

    def __str__(self) -> str:
        title = "Held-out loss:" if self.held_out_losses else "Held-out reward:"
        pair = self.held_out_losses or (self.reward_before, self.reward_after)
        before, after = ("not measured" if value is None else f"{value:.3f}" for value in pair)
        change = f"{before} -> {after}" if pair != (None, None) else before
        resumed = f" (resumed after step {self.first_step})" if self.first_step else ""
        return (
            f"Steps trained:    {self.last_step - self.first_step}{resumed}\n"
            f"{title:18}{change}\n"
            f"Training time:    {self.duration_s:.0f} s\n"
            f"Checkpoint:       {self.checkpoint or 'none saved'}"
        )

    def publish(self) -> None:
        if not _append(EVENTS, {"summary": str(self)}):
            print(self, flush=True)
