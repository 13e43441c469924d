"""Shows a run's progress from the files in its folder."""

import json
import re
import shutil
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

from arctic_core.run_events import EVENTS, METRICS
from arctic_core.terminal import as_text

LOG = "log.txt"
COLUMNS = {
    "reward": ("reward", ".3f"),
    "held_out_reward": ("held out", ".3f"),
    "kl": ("KL", ".1e"),
    "grad_norm": ("grad norm", ".3g"),
    "logprob_gap": ("logprob gap", ".1e"),
    "shared_tokens": ("shared", ".0%"),
    "time": ("time", ""),
}
SUPERVISED_COLUMNS = {
    "loss": ("loss", ".4f"),
    "held_out_loss": ("held out", ".4f"),
    **{key: COLUMNS[key] for key in ("grad_norm", "shared_tokens", "time")},
}
MAX_CAUSE_LINES, TAIL_LINES = 12, 2000
_RAY_PREFIX = re.compile(r"^\((\S+ )?pid=[^)]*\) ")
_CAUSE = re.compile(r"([\w.]*(Error|Exception|Exit)\b\S*:|arctic:|Could not (override|append)) ?")


class _NewLines:
    def __init__(self, file: Path) -> None:
        self._file, self._offset = file, 0

    def read(self) -> list[str]:
        with self._file.open("rb") as stream:
            stream.seek(self._offset)
            whole = stream.read().rpartition(b"\n")[:2]
        self._offset += sum(map(len, whole))
        return whole[0].decode(errors="replace").split("\n") if whole[1] else []


class Follower:
    def __init__(self, folder: Path, *, shows_log: bool) -> None:
        self.steps: list[dict[str, Any]] = []
        self.summary: str | None = None
        self._events, self._metrics, self._log = (_NewLines(folder / name) for name in (EVENTS, METRICS, LOG))
        self._shows_log = shows_log
        self._has_status_line = sys.stdout.isatty() and not shows_log
        self._activity, self._since = "Starting the framework", time.monotonic()
        self._shown: set[str] = set()

    def _print(self, line: str) -> None:
        print(("\r\x1b[K" if self._has_status_line else "") + as_text(line), flush=True)

    def update(self) -> None:
        for line in self._log.read() if self._shows_log else ():
            self._print(line.rpartition("\r")[2])
        for event in map(json.loads, self._events.read()):
            self.summary = event.get("summary", self.summary)
            message = f"Note: {event['notice']}" if "notice" in event else event.get("startup")
            if message and message not in self._shown:
                self._shown.add(message)
                self._print(message)
            if (activity := event.get("startup") or event.get("activity")) and activity != self._activity:
                self._activity, self._since = activity, time.monotonic()
        for row in map(json.loads, self._metrics.read()):
            self._show_step(row)
        if self._has_status_line:
            status = f"{as_text(self._activity)} ... {time.monotonic() - self._since:.0f} s"
            print("\r\x1b[K" + status[: shutil.get_terminal_size().columns - 1], end="", flush=True)

    def _show_step(self, row: dict[str, Any]) -> None:
        columns = SUPERVISED_COLUMNS if "loss" in row else COLUMNS
        widths = [max(8, len(title)) for title, _ in columns.values()]
        if not self.steps or self.steps[-1].keys() != row.keys():  # one script may run SFT and then RL
            titles = (title.rjust(width) for (title, _), width in zip(columns.values(), widths, strict=True))
            self._print(f"\n{'step':>9}  " + "  ".join(titles))
        self.steps.append(row)
        values = row | {"time": f"{sum(row['seconds'].values()):.1f} s" if row["seconds"] else None}
        cells = [
            "" if values[key] is None else format(values[key], spec) for key, (_, spec) in columns.items()
        ]
        progress = f"{row['step']}/{row['total_steps']}"
        self._print(f"{progress:>9}  " + "  ".join(map(str.rjust, cells, widths)).rstrip())

    def finish(self) -> None:
        self.update()
        self._print("")


def cause_of_failure(log: Path) -> str:
    """The last exception that the framework's own process printed, or else the end of its log."""
    with log.open(encoding="utf-8", errors="replace") as file:
        lines = [as_text(line).rstrip() for line in deque(file, TAIL_LINES)]
    lines = [
        line for line in lines if line and not _RAY_PREFIX.match(line) and "HYDRA_FULL_ERROR" not in line
    ]
    start = next(
        (index for index in reversed(range(len(lines))) if _CAUSE.match(lines[index])), -MAX_CAUSE_LINES
    )
    return "\n".join(line[:1000] for line in lines[start:][:MAX_CAUSE_LINES])
