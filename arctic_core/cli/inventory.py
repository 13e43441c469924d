"""`arctic-rl plugins`."""

import argparse

from arctic_core import plugins
from arctic_core.terminal import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="for scripts")


def show(options: argparse.Namespace) -> int:
    if options.json:
        print_json(plugins.inventory())
    else:
        print_table(plugins.inventory(), "There are no plugins.")
    return 0
