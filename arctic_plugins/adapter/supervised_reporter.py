"""Tells `arctic-rl run` about a supervised run."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from arctic_plugins.adapter.reporter import RunReporter

HELD_OUT_LOSS = "val/loss"
FIGURES = {
    "loss": ("train/loss",),
    "held_out_loss": (HELD_OUT_LOSS,),
    "grad_norm": ("train/grad_norm",),
    "shared_tokens": ("train/shared_tokens",),
}
PHASES = {phase: (phase,) for phase in ("training", "saving", "validation")}


class SupervisedReporter:
    """Both frameworks may validate after they have logged a step, so its report waits for `finish_step`."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._metrics: dict[str, Any] = {}
        self._held_out_losses: dict[int, float] = {}

    def start(self, first_step: int, total_steps: int) -> None:
        self._reporter = RunReporter(first_step, FIGURES, PHASES)
        self._step, self._total_steps, self._since = first_step, total_steps, time.monotonic()

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[phase] += time.monotonic() - started

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._step = step
        self._metrics |= metrics
        if HELD_OUT_LOSS in metrics:
            self._held_out_losses[step] = metrics[HELD_OUT_LOSS]

    def finish_step(self) -> None:
        if self._metrics:
            now = time.monotonic()
            self._seconds["step"] = now - self._since - self._seconds["validation"]
            self._reporter.report_step(self._step, self._total_steps, self._metrics, self._seconds)
            self._seconds, self._metrics, self._since = defaultdict(float), {}, now

    def finish(self, checkpoint: Path | None) -> None:
        self.finish_step()
        before, after = map(self._held_out_losses.get, (self._reporter.first_step, self._step))
        self._reporter.report_end(self._step, checkpoint, (before, after))
