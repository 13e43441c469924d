"""Finds a user's training program and runs it in this process: to train, or only as far as its settings."""

import os
import runpy
import sys
from collections.abc import Callable, Collection
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from arctic_core import ArcticError, ArcticRLClientConfig, ConfigError, Launch


class Checked(BaseException):
    """Ends a program that is being checked. No `except Exception` of the program's own stops it."""

    def __init__(self, config: ArcticRLClientConfig) -> None:
        self.config = config


def program_source(launch: Launch) -> str:
    """Found without an import, which would run the module's packages. Empty if there is none."""
    stem = launch.target.replace(".", "/")
    found = [Path(folder, stem + end) for folder in (".", *sys.path) for end in (".py", "/__main__.py")]
    file = next(filter(Path.is_file, found if launch.is_module else [Path(launch.target)]), None)
    return file.read_text(errors="replace") if file else ""


def hosted_program(launch: Launch, host: str, default: str) -> Launch:
    """The program of `python -m HOST [-m MODULE | SCRIPT.py] ...`. Any other launch is its own program."""
    if launch.target != host:
        return launch
    words = list(launch.arguments)
    if len(words) > 1 and words[0] == "-m":
        return Launch(words[1], True, words[2:], launch.num_processes)
    if words and words[0].endswith(".py") and "=" not in words[0]:
        return Launch(words[0], False, words[1:], launch.num_processes)
    return Launch(default, True, words, launch.num_processes)


def execute(launch: Launch, own_modules: Collection[str] = ()) -> None:
    """As Python would. Of `own_modules` it calls `main`, as a second run would redefine their classes."""
    folder = os.getcwd() if launch.is_module else str(Path(launch.target).resolve().parent)
    name = launch.target.removesuffix(".py").replace("/", ".")
    with (
        patch.object(sys, "argv", [launch.target, *launch.arguments]),
        patch.object(sys, "path", [folder, *sys.path]),
    ):
        if module := next((each for each in own_modules if f".{name}".endswith(f".{each}")), None):
            import_module(module).main()
        elif launch.is_module:
            runpy.run_module(launch.target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(launch.target, run_name="__main__")


def until_checked(launch: Launch, run: Callable[[Launch], None]) -> ArcticRLClientConfig:
    """Runs the program until something that the caller has put in its way raises `Checked`."""
    try:
        with patch.dict(os.environ):
            run(launch)
    except Checked as checked:
        return checked.config
    except ArcticError:
        raise
    except SystemExit as error:
        raise ConfigError(f"{launch.target} exits before it trains: {error}") from error
    except Exception as error:
        raise ConfigError(f"{launch.target} stops with {type(error).__name__}: {error}") from error
    raise ConfigError(f"{launch.target} ends without building one of its framework's trainers.")
