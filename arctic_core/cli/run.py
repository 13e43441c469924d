"""`arctic-rl run`: prints a framework's stock command for a recipe, and runs it."""

import argparse
import os
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from arctic_core.cli.recipes import load_recipe
from arctic_core.errors import ConfigError
from arctic_core.summary import SUMMARY_FILE_VARIABLE
from arctic_core.transports.ray_cluster import existing_ray_address, private_ray_environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the command and stop")
    parser.add_argument("recipe", help="a name such as verl/arithmetic, or the path of a yaml file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="in the framework's own syntax")


def run(options: argparse.Namespace) -> int:
    for override in options.overrides:
        if "=" not in override and not override.startswith("~"):
            raise ConfigError(f"The override {override!r} has no value. Write key=value, without spaces.")
    recipe = load_recipe(options.recipe)
    command = recipe.framework.command(recipe.settings, options.overrides)
    print(shlex.join(command[:3]), *map(shlex.quote, command[3:]), sep=" \\\n    ", flush=True)
    if options.dry_run:
        return 0

    started = time.monotonic()
    starts_ray = recipe.framework.starts_ray and not existing_ray_address()
    ray_variables: Any = private_ray_environment() if starts_ray else nullcontext({})
    with tempfile.TemporaryDirectory(prefix="arctic-run-") as scratch, ray_variables as for_ray:
        summary = Path(scratch, "summary.txt")
        status = _wait_for(command, os.environ | for_ray | {SUMMARY_FILE_VARIABLE: str(summary)})
        if summary.exists():
            print(
                f"\n{summary.read_text(encoding='utf-8')}",
                f"Total time:       {time.monotonic() - started:.0f} s",
                sep="\n",
            )
    return status


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    with subprocess.Popen(command, env=environment) as process:
        # A terminal sends Ctrl-C to the child as well, which then needs time to release its jobs.
        before = {
            signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
        }
        try:
            status = process.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
    return status if status >= 0 else 128 - status
