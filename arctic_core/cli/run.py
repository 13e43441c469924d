"""`arctic-rl run`: runs a recipe or a user's own launch command, and shows its progress."""

import argparse
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

from arctic_core.cli.follow import LOG, Follower, cause_of_failure
from arctic_core.cli.plot import plot
from arctic_core.cli.recipes import load_recipe
from arctic_core.cli.scripts.interception import NOTHING_TRAINED, Outcome, Task, intercepting
from arctic_core.cli.scripts.rehearsal import rehearse, started
from arctic_core.errors import ConfigError
from arctic_core.plugins import Framework, frameworks
from arctic_core.run_events import EVENTS, METRICS, RUN_FOLDER_VARIABLE
from arctic_core.terminal import as_text
from arctic_core.transports.ray.cluster import HUGE_PAGES, existing_ray_address, private_ray_environment

UPDATE_INTERVAL_S = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the command and stop")
    parser.add_argument("--fresh", action="store_true", help="start anew, and leave any earlier run as it is")
    parser.add_argument("--verbose", action="store_true", help="also show the framework's own log")
    parser.add_argument(
        "--run-dir", type=Path, help="for the log, metrics and plot (default: a new one in runs/)"
    )
    parser.add_argument(
        "recipe", help="a name such as verl/arithmetic, the path of a yaml file, or -- and a command"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="in the framework's own syntax")


def _new_run_folder(given: Path | None, recipe: str) -> Path:
    stem = Path("runs", f"{Path(recipe).stem}-{time.strftime('%Y%m%d-%H%M%S')}")
    folder = given or next(each for n in count() if not (each := Path(f"{stem}-{n}") if n else stem).exists())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in (EVENTS, METRICS, LOG):
            (folder / name).touch(0o600, exist_ok=False)  # frameworks log their whole config
    except FileExistsError:
        raise ConfigError(f"{folder} holds another run's files. Give a new --run-dir.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error}. Give another --run-dir.") from error
    return folder


def _overrides(options: argparse.Namespace, framework: Framework) -> list[str]:
    if not options.fresh:
        return list(options.overrides)
    if not framework.fresh:
        raise ConfigError(
            f"The {framework.name} plugin does not support --fresh. Give the run another folder."
        )
    keys = {each.partition("=")[0] for each in framework.fresh}
    for override in options.overrides:
        if override.partition("=")[0].lstrip("+") in keys:
            raise ConfigError(f"--fresh already sets how the run resumes. Leave out that or {override}.")
    return [*options.overrides, *framework.fresh]


def run(options: argparse.Namespace) -> int:
    return _run_recipe(options) if options.after_dashes is None else _run_command(options)


def _print_command(command: Sequence[str]) -> int:
    print(shlex.join(command[:3]), *map(shlex.quote, command[3:]), sep=" \\\n    ")
    return 0


def _run_recipe(options: argparse.Namespace) -> int:
    for override in options.overrides:
        if "=" not in override and not override.startswith("~"):
            raise ConfigError(f"The override {override!r} has no value. Write key=value, without spaces.")
    recipe = load_recipe(options.recipe)
    command = recipe.framework.command(recipe.settings, _overrides(options, recipe.framework))
    if options.dry_run:
        return _print_command(command)
    folder, start = _new_run_folder(options.run_dir, options.recipe), time.monotonic()
    starts_ray = recipe.framework.starts_ray and not existing_ray_address()
    ray_variables: Any = private_ray_environment() if starts_ray else nullcontext({})
    with ray_variables as for_ray:
        follower, status = _follow(command, os.environ | for_ray, folder, options.verbose)
    return _conclude(follower, folder, start, status, lambda: recipe.framework.explain(_cause(folder)))


def _run_command(options: argparse.Namespace) -> int:
    command = options.after_dashes
    if options.recipe not in command[:1]:
        raise ConfigError(f"Give either {options.recipe!r} or a command after --, and not both.")
    if options.dry_run:
        return _print_command(rehearse(command, Task("print", options.fresh)).command or ())
    name = next((word for word in command if word.endswith((".sh", ".py"))), "command")
    folder, start = _new_run_folder(options.run_dir, name), time.monotonic()
    with private_ray_environment() as for_ray, intercepting(Task("run", options.fresh, for_ray)) as programs:
        variables = programs.environment(os.environ)
        follower, status = _follow(command, variables, folder, options.verbose, programs.outcomes)
        last = (programs.outcomes() or [Outcome(refusal=None if status else NOTHING_TRAINED)])[-1]
    known = frameworks().get(last.framework or "")  # a script may have put a plugin on its own path
    explain = known.explain if known else str
    status = status or 2 * bool(last.refusal)  # a script may hide its program's status
    return _conclude(follower, folder, start, status, lambda: last.refusal or explain(_cause(folder)))


def _cause(folder: Path) -> str:
    return cause_of_failure(folder / LOG)


def _follow(
    command: Sequence[str],
    variables: Mapping[str, str],
    folder: Path,
    shows_log: bool,
    programs: Callable[[], list[Outcome]] = list,
) -> tuple[Follower, int]:
    print(shlex.join(command), f"\nThe full log is in {folder / LOG}", sep="\n", flush=True)
    follower = Follower(folder, shows_log=shows_log)
    own = {RUN_FOLDER_VARIABLE: str(folder.absolute()), "PYTHONUNBUFFERED": "1"}
    with (
        (folder / LOG).open("ab") as log,
        started(command, {**HUGE_PAGES, **variables, **own}, stdout=log, stderr=log) as process,
    ):

        def terminate() -> None:
            process.terminate()
            # A shell would leave its training program running, and billing.
            if (taken := programs()) and (pid := taken[-1].pid) and pid != process.pid:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)

        return follower, _wait_for(process, follower, terminate)


def _conclude(follower: Follower, folder: Path, start: float, status: int, cause: Callable[[], str]) -> int:
    follower.finish()
    (folder / EVENTS).unlink()
    if follower.steps and importlib.util.find_spec("matplotlib"):
        plot(follower.steps, folder / "plot.png")
    if follower.summary:
        print(follower.summary, f"Total time:       {time.monotonic() - start:.0f} s", sep="\n")
    if status == 128 + signal.SIGINT:
        print("The run was interrupted.", file=sys.stderr)
    elif status:
        print(f"The run failed with status {status}:\n{as_text(cause())}\n", file=sys.stderr)
    print(f"Metrics and log:  {folder}")
    return status


def _wait_for(process: subprocess.Popen[bytes], follower: Follower, terminate: Callable[[], None]) -> int:
    # A terminal sends Ctrl-C to the child as well, which then needs time to release its jobs.
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: terminate()),
    }
    try:
        while process.poll() is None:
            with suppress(BrokenPipeError):  # the run must outlive whatever was reading us
                follower.update()
            with suppress(subprocess.TimeoutExpired):
                process.wait(UPDATE_INTERVAL_S)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode
