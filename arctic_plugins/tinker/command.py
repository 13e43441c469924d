"""`arctic-rl tinker`. Nothing here imports SkyRL until it runs."""

import argparse
import importlib.util
from pathlib import Path

from arctic_core import Command, ConfigError, hookimpl
from arctic_plugins.skyrl.version import require_skyrl


@hookimpl
def arctic_rl_commands() -> list[Command]:
    return [Command("tinker", "serve the Tinker API on loopback, over any backend", add_arguments, run)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face id or folder")
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="client settings, such as backend=cortex"
    )
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    parser.add_argument("--data-dir", type=Path, default=Path("arctic-tinker"), help="default: %(default)s")


def run(options: argparse.Namespace) -> int:
    require_skyrl("tinker")
    if importlib.util.find_spec("sqlmodel") is None:
        raise ConfigError("SkyRL's Tinker server is not installed. Install arctic-plugins[tinker].")
    from arctic_plugins.tinker.api import serve

    return serve(options.model, options.settings, options.port, options.data_dir)
