"""Times contenders in turns, each in its own process, so that they share noise but not memory."""

import os
import pickle
import pkgutil
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path
from typing import Any

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    WANDB_MODE="disabled",
    DO_NOT_TRACK="1",
    TINKER_TELEMETRY="0",
    RAY_ADDRESS="local",
    NO_PROXY="127.0.0.1",
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).absolute().parent
SKYRL_PYTHON = str(HERE.parent / ".venv-skyrl" / "bin" / "python")
FOLDER_VARIABLE = "BENCHMARK_FOLDER"
WHOLE = "whole"


@dataclass(frozen=True)
class Contender:
    function: str
    """`module:name` of a function of `work` and `options`, which calls `Clock.turn` before each step."""
    work: Any
    options: Mapping[str, Any] = field(default_factory=dict)
    python: str = sys.executable


def own_contender() -> Contender:
    contender: Contender = pickle.loads(Path(os.environ[FOLDER_VARIABLE], "contender").read_bytes())
    return contender


class Clock:
    """The contender's side of a race."""

    def __init__(self) -> None:
        self._connection = Client(str(Path(os.environ[FOLDER_VARIABLE], "socket")))
        self._laps: dict[str, float] = {}
        self._started = self._lap_started = time.perf_counter()

    def lap(self, name: str) -> None:
        now = time.perf_counter()
        self._laps[name], self._lap_started = now - self._lap_started, now

    def turn(self) -> bool:
        """Reports the last step and waits for the next turn. False once the race is over."""
        laps = self._laps | {WHOLE: time.perf_counter() - self._started}
        try:
            self._connection.send((laps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20))
            self._connection.recv()
        except (EOFError, OSError):
            return False
        self._started = self._lap_started = time.perf_counter()
        return True

    def turns(self, steps: list[Any]) -> Iterator[Any]:
        for step in steps:
            if not self.turn():
                return
            yield step


@dataclass
class Measurement:
    startup_s: float
    steps: list[dict[str, float]] = field(default_factory=list)
    peak_gib: float = 0.0
    """Of the process that holds the clock."""

    def seconds(self, lap: str = WHOLE) -> float:
        return statistics.median(step[lap] for step in self.steps)


class _Entrant:
    """The harness's side of a contender."""

    def __init__(self, contender: Contender, running: ExitStack) -> None:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        (folder / "contender").write_bytes(pickle.dumps(contender))
        self._log, launched = folder / "log", time.perf_counter()
        with Listener(str(folder / "socket")) as listener, self._log.open("w") as log:
            self._process = running.enter_context(
                subprocess.Popen(
                    [contender.python, "-c", "import harness; harness.contend()"],
                    cwd=folder,
                    env=os.environ
                    | {
                        FOLDER_VARIABLE: str(folder),
                        "PYTHONPATH": os.pathsep.join(map(str, (HERE, HERE.parent))),
                    },
                    stdout=log,
                    stderr=log,
                )
            )
            while not wait([listener._listener._socket], 0.05):
                if self._process.poll() is not None:
                    self._fail()
            self._connection = running.enter_context(listener.accept())
        self._connection.recv()
        self.result = Measurement(time.perf_counter() - launched)

    def _fail(self) -> None:
        self._process.wait()
        raise SystemExit(f"A contender ended early:\n{self._log.read_text()[-4000:]}")

    def step(self, *, counts: bool) -> None:
        try:
            self._connection.send(None)
            laps, self.result.peak_gib = self._connection.recv()
        except (EOFError, OSError):
            self._fail()
        self.result.steps += [laps] * counts


def contend() -> None:
    contender = own_contender()
    pkgutil.resolve_name(contender.function)(contender.work, **contender.options)


def race(contenders: Mapping[str, Contender], rounds: int, warmup: int = 1) -> dict[str, Measurement]:
    """Each contender needs work for `warmup + rounds + 1` steps."""
    with ExitStack() as running:
        entrants = {name: _Entrant(contender, running) for name, contender in contenders.items()}
        for number in range(warmup + rounds):
            for entrant in entrants.values():
                entrant.step(counts=number >= warmup)
    return {name: entrant.result for name, entrant in entrants.items()}


def report(title: str, results: Mapping[str, Measurement]) -> None:
    """Seconds, and in brackets the ratio to the first contender."""
    first = next(iter(results.values()))
    laps = [WHOLE, *(lap for lap in first.steps[0] if lap != WHOLE)]
    print(f"\n{title}\n{'':26}{''.join(f'{lap:>17}' for lap in laps)}{'start-up':>10}{'peak GiB':>10}")
    for name, result in results.items():
        cells = [
            f"{result.seconds(lap):.2f} ({result.seconds(lap) / first.seconds(lap):.2f}x)"
            if lap in result.steps[0]
            else ""
            for lap in laps
        ]
        ends = f"{result.startup_s:10.1f}{result.peak_gib:10.2f}"
        print(f"{name:26}{''.join(f'{cell:>17}' for cell in cells)}{ends}", flush=True)


class Targets:
    def __init__(self) -> None:
        self._all_met = True

    def _report(self, name: str, found: float, goal: str, met: bool) -> None:
        self._all_met &= met
        print(f"  {name}: {found:.2f} (target {goal}: {'met' if met else 'MISSED'})", flush=True)

    def at_least(self, name: str, found: float, goal: float) -> None:
        self._report(name, found, f"{goal:g} or more", found >= goal)

    def at_most(self, name: str, found: float, goal: float) -> None:
        self._report(name, found, f"{goal:g} or less", found <= goal)

    def ahead_of(self, results: Mapping[str, Measurement], peer: str, goal: float, lap: str = WHOLE) -> None:
        ours = next(iter(results.values()))
        self.at_least(f"{peer} over ours, {lap}", results[peer].seconds(lap) / ours.seconds(lap), goal)

    def exit(self) -> None:
        raise SystemExit(not self._all_met)
