"""The `arctic-rl` command."""

import argparse
import sys
from collections.abc import Sequence

from arctic_core.cli import run, serve
from arctic_core.errors import ArcticError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="arctic-rl", description="Run RL recipes on any Arctic backend.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, serve):
        module.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.handler(options))
    except ArcticError as error:
        print(f"arctic-rl: {error}", file=sys.stderr)
        return 2
