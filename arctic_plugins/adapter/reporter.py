"""Tells `arctic-rl run` about each step, and about the whole run."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arctic_core.adapter_kit import RunSummary, StepReport

Names = Mapping[str, tuple[str, ...]]


def _seconds_by_phase(timings: Mapping[str, float], names: Names) -> dict[str, float]:
    """`names` gives the framework's timers in each phase. Its timer `step` covers all but validation."""
    seconds = {phase: sum(timings.get(name, 0.0) for name in own) for phase, own in names.items()}
    within_step = sum(seconds.values()) - seconds["validation"]
    return seconds | {"other": max(0.0, timings.get("step", 0.0) - within_step)}


class RunReporter:
    def __init__(self, first_step: int, figures: Names, phases: Names) -> None:
        """The tables give the framework's metrics for each field of a report, and its timers by phase."""
        self.first_step, self._figures, self._phases = first_step, figures, phases
        self.held_out_rewards: dict[int, float] = {}
        self._started = time.monotonic()

    def report_step(self, step: int, total_steps: int, metrics: Mapping[str, Any], timings: Any) -> None:
        figures = {
            field: next((metrics[name] for name in names if name in metrics), None)
            for field, names in self._figures.items()
        }
        figures["held_out_reward"] = self.held_out_rewards.get(step)
        seconds = _seconds_by_phase(timings, self._phases) if step > self.first_step else {}
        StepReport(step=step, total_steps=total_steps, seconds=seconds, **figures).publish(metrics)

    def report_end(
        self, last_step: int, checkpoint: Path | None, held_out_losses: tuple[Any, Any] | None = None
    ) -> None:
        RunSummary(
            first_step=self.first_step,
            last_step=last_step,
            duration_s=time.monotonic() - self._started,
            reward_before=self.held_out_rewards.get(self.first_step),
            reward_after=self.held_out_rewards.get(last_step),
            held_out_losses=held_out_losses,
            checkpoint=str(checkpoint) if checkpoint else None,
        ).publish()
