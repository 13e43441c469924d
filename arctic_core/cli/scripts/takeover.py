"""What each Python program of a user's command becomes: it is taken over, checked, or let through."""

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from arctic_core.cli.scripts import programs
from arctic_core.cli.scripts.interception import Interception, Outcome, joined
from arctic_core.errors import ArcticError, ConfigError
from arctic_core.plugins import EntryPoint, Framework, Launch, frameworks
from arctic_core.run_events import report_notice
from arctic_core.transports.ray.cluster import existing_ray_address


def _become(command: Sequence[str]) -> NoReturn:
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        raise ConfigError(f"Cannot start {command[0]!r}: {error.strerror}.") from error


class Takeover:
    def __init__(self, interception: Interception) -> None:
        self._interception, self._task = interception, interception.task

    def start(self, python: str, arguments: Sequence[str]) -> None:
        if (given := programs.python_program(arguments)) is None:
            _become([python, *arguments])
        if programs.is_script(given, "uv"):
            return self._in_place_of_uv(given.arguments)
        if programs.is_script(given, "ray") and list(given.arguments[:2]) == ["job", "submit"]:
            raise ConfigError(
                "`ray job submit` would start the training where arctic-rl cannot reach it. Run the command "
                "that it submits directly, on a node of the cluster."
            )
        launch = programs.without_torchrun(given)
        for framework in frameworks().values():
            if entry := next((each for each in framework.entry_points if each.matches(launch)), None):
                return self._take(framework, entry, launch)
        if self._task.action == "run":
            self._let_through(given, [python, *arguments])
        return None

    def _let_through(self, launch: Launch, command: list[str]) -> NoReturn:
        if launch.target == "torchrun":  # our stand-in, whose processes must be the real one's
            self._interception.leave()
            _become([sys.executable, "-m", programs.TORCHRUN_MODULES[0], *launch.arguments])
        _become(command)

    def _in_place_of_uv(self, arguments: Sequence[str]) -> None:
        """uv would build the framework's own environment, which lacks this package."""
        if (found := programs.uv_run(arguments)) is None:
            if self._task.action == "run":
                self._interception.leave()
                _become(["uv", *arguments])
            return None
        options, command = found
        for name, value in options:
            if name == "--directory":
                os.chdir(value)
            elif name == "--env-file" and self._task.action != "check_config":
                _read_variables(Path(value))
            elif name in ("--with", "-w", "--with-editable", "--with-requirements"):
                report_notice(f"`uv run` uses this environment, so install {value} in it.")
        if Path("pyproject.toml").exists():  # uv would install this project
            os.environ["PYTHONPATH"] = joined(os.environ.get("PYTHONPATH"), Path.cwd())
        if programs.PYTHON.fullmatch(command[0]):
            return self.start(sys.executable, command[1:])
        os.environ.update(self._interception.environment(os.environ))
        _become([shutil.which(command[0]) or str(Path(sys.executable).with_name(command[0])), *command[1:]])

    def _take(self, framework: Framework, entry: EntryPoint, launch: Launch) -> None:
        task = self._task
        self._interception.leave()
        if task.fresh:
            if not entry.fresh:
                raise ConfigError(f"--fresh does not work with {launch.target}. Give the run another folder.")
            launch = replace(launch, arguments=[*launch.arguments, *entry.fresh])
        if task.action in ("check", "check_config"):
            sys.path.insert(0, os.getcwd() if launch.is_module else str(Path(launch.target).resolve().parent))
            return self.stop(
                Outcome(framework.name, config=entry.check(launch, task.action == "check_config"))
            )
        command = entry.command(launch)
        if task.action == "print":
            return self.stop(Outcome(framework.name, command=command))
        if task.for_ray and framework.starts_ray and not existing_ray_address():
            path = joined(task.for_ray["PYTHONPATH"].split(os.pathsep)[0], os.environ.get("PYTHONPATH"))
            os.environ.update({**task.for_ray, "PYTHONPATH": path})
        self._interception.report(Outcome(framework.name, os.getpid(), command))
        print(shlex.join(command), flush=True)
        _become(command)

    def stop(self, outcome: Outcome) -> None:
        """What follows the training in a script expects its results, so a rehearsal must not go on."""
        self._interception.report(outcome)
        if self._task.action != "run":
            os.killpg(0, signal.SIGKILL)


def _read_variables(file: Path) -> None:
    try:
        words = shlex.split(file.read_text(encoding="utf-8-sig"), comments=True)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read uv's --env-file {file}: {error}") from error
    for name, equals, value in (word.partition("=") for word in words):
        if equals and name:
            os.environ.setdefault(name, value)


def main() -> None:
    folder, python, *arguments = sys.argv[1:]
    takeover = Takeover(Interception(Path(folder)))
    try:
        takeover.start(python, arguments)
    except ArcticError as error:
        takeover.stop(Outcome(refusal=str(error)))
        sys.exit(2)


if __name__ == "__main__":
    main()
