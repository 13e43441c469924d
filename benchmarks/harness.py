"""Times contenders in turns, each in its own process, so that they share noise but not memory."""

import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
    DO_NOT_TRACK="1",
    TINKER_TELEMETRY="0",
    RAY_ADDRESS="local",
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Contender = Callable[[Any, Callable[[], None]], None]
"""Sets itself up, then repeats a step for ever, calling its second argument before each."""


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]
    peak_gib: float

    @property
    def median_s(self) -> float:
        return statistics.median(self.seconds)


class Targets:
    def __init__(self) -> None:
        self._all_met = True

    def _report(self, name: str, found: float, goal: str, met: bool) -> None:
        self._all_met &= met
        print(f"{name}: {found:.2f} (target {goal}: {'met' if met else 'MISSED'})", flush=True)

    def at_least(self, name: str, found: float, goal: float) -> None:
        self._report(name, found, f"{goal:g} or more", found >= goal)

    def at_most(self, name: str, found: float, goal: float) -> None:
        self._report(name, found, f"{goal:g} or less", found <= goal)

    def exit(self) -> None:
        raise SystemExit(not self._all_met)


def _host(contender: Contender, work: Any, pipe: Connection) -> None:
    started = time.perf_counter()

    def take_turn() -> None:
        nonlocal started
        pipe.send((time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20))
        if not pipe.recv():
            raise SystemExit
        started = time.perf_counter()

    contender(work, take_turn)


def race(contenders: Mapping[str, Contender], work: Any, rounds: int, warmup: int) -> dict[str, Measurement]:
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    try:
        for name, contender in contenders.items():
            pipes[name], far_end = context.Pipe()
            processes.append(context.Process(target=_host, args=(contender, work, far_end)))
            processes[-1].start()
            far_end.close()
            pipes[name].recv()
        reports: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
        for _ in range(warmup + rounds):
            for name, pipe in pipes.items():
                pipe.send(True)
                reports[name].append(pipe.recv())
        for pipe in pipes.values():
            pipe.send(False)
    finally:
        for process in processes:
            process.join(30)
            process.kill()
    return {
        name: Measurement([seconds for seconds, _ in steps[warmup:]], steps[-1][1])
        for name, steps in reports.items()
    }
