"""The scratch folder through which a command's Python programs reach us, and report back."""

import json
import os
import pickle
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from arctic_core.api.config import ArcticRLClientConfig

TASK, OUTCOMES, TOOLS = "task.json", "outcomes", "bin"
NOTHING_TRAINED = (
    "The command started no training program of verl or SkyRL, or of another plugin's framework. It must "
    "start one on this machine, with python, torchrun or uv run."
)


@dataclass(frozen=True)
class Task:
    """What to do with a training program. All actions but `run` end the command there."""

    action: Literal["run", "print", "check", "check_config"]
    fresh: bool = False
    for_ray: Mapping[str, str] = field(default_factory=dict)
    """The variables for a program that starts a Ray of its own."""
    python: str = sys.executable


@dataclass(frozen=True)
class Outcome:
    framework: str | None = None
    pid: int | None = None
    command: list[str] | None = None
    config: ArcticRLClientConfig | None = None
    refusal: str | None = None


@dataclass(frozen=True)
class Interception:
    folder: Path

    @property
    def task(self) -> Task:
        return Task(**json.loads((self.folder / TASK).read_bytes()))

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """A script may replace `PATH` or `PYTHONPATH`, and either one is enough."""
        return {**base, "PATH": joined(self.folder / TOOLS, base.get("PATH"))} | {
            "PYTHONPATH": joined(self.folder, base.get("PYTHONPATH"))
        }

    def leave(self) -> None:
        """Takes our tools off this process's `PATH`."""
        folders = (each for each in os.get_exec_path() if each != str(self.folder / TOOLS))
        os.environ["PATH"] = os.pathsep.join(folders)

    def report(self, outcome: Outcome) -> None:
        with (self.folder / OUTCOMES).open("ab", buffering=0) as file:
            file.write(pickle.dumps(outcome).hex().encode() + b"\n")

    def outcomes(self) -> list[Outcome]:
        return [pickle.loads(bytes.fromhex(line)) for line in (self.folder / OUTCOMES).read_text().split()]


def joined(*folders: Path | str | None) -> str:
    return os.pathsep.join(map(str, filter(None, folders)))


@contextmanager
def intercepting(task: Task) -> Iterator[Interception]:
    with tempfile.TemporaryDirectory(prefix="arctic-command-") as name:
        (tools := (folder := Path(name)) / TOOLS).mkdir()
        (folder / OUTCOMES).touch()
        (folder / TASK).write_text(json.dumps(asdict(task)))
        shutil.copy(Path(__file__).with_name("redirect.py"), folder / "sitecustomize.py")
        start = f'PYTHONPATH={shlex.quote(name)}:"$PYTHONPATH" exec {shlex.quote(task.python)}'
        for tool, script in {"python": "", "python3": "", "torchrun": "torchrun", "uv": "uv"}.items():
            (tools / tool).write_text(f'#!/bin/sh\n{start} {script} "$@"\n')
            (tools / tool).chmod(0o700)
        yield Interception(folder)
