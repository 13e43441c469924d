"""arctic-platform's loss files need only torch, but their packages import a whole GPU training stack."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import arctic_platform


def load(name):
    for package in ("common", "common.utils", "rl", "rl.processors"):
        module = sys.modules.setdefault(f"arctic_platform.{package}", ModuleType(package))
        module.__path__ = [str(Path(arctic_platform.__path__[0], *package.split(".")))]
    return import_module(f"arctic_platform.rl.processors.{name}")
