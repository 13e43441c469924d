"""The `arctic-rl` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from arctic_core.errors import ArcticError, ConfigError, PluginError
from arctic_core.plugins import commands
from arctic_core.terminal import as_text


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack a character
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(prog="arctic-rl", description="Run RL recipes on any Arctic backend.")
    choices = parser.add_subparsers(required=True, metavar="COMMAND")
    try:
        for name, command in sorted(commands().items()):
            own = choices.add_parser(name, help=command.help, description=command.help)
            command.add_arguments(own)
            own.set_defaults(handler=command.run)
        words = list(sys.argv[1:] if arguments is None else arguments)
        options = parser.parse_args(words)
        # argparse takes these for positional arguments, and does not say that they followed the dashes.
        options.after_dashes = words[words.index("--") + 1 :] if "--" in words else None
        return int(options.handler(options))
    except ArcticError as error:
        print(f"arctic-rl: {as_text(error)}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError | PluginError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
