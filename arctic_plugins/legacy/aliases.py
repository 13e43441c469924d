"""The one table behind the `arctic_platform` modules."""

import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

REMOVAL_VERSION = "1.0"


class Alias(NamedTuple):
    modules: tuple[str, ...]
    target: str
    replacement: str


ALIASES = {
    "create_arctic_rl_client": Alias(
        ("rl", "rl.client"),
        "arctic_plugins.legacy.client:create_client",
        "arctic_core.create_arctic_rl_client",
    ),
    "ArcticRLClientConfig": Alias(
        ("rl", "rl.client", "rl.config"),
        "arctic_plugins.legacy.config:LegacyConfig",
        "arctic_core.ArcticRLClientConfig",
    ),
    "ArcticRLServerState": Alias(
        ("rl.client", "rl.server"), "arctic_core:ServerState", "arctic_core.ServerState"
    ),
    "ArcticRLRayServerState": Alias(("rl.ray_server",), "arctic_core:ServerState", "arctic_core.ServerState"),
    # A module that acted when it was imported.
    "register": Alias(
        (),
        "arctic_plugins.verl.register:accept_old_command",
        "--config-name arctic_ppo, without VERL_USE_EXTERNAL_MODULES",
    ),
}

_warned: set[str] = set()


def warn_once(old: str, replacement: str, stacklevel: int) -> None:
    # Python hides a DeprecationWarning outside `__main__`.
    if (name := old.rpartition(".")[2]) not in _warned:
        _warned.add(name)
        message = f"{old} is deprecated and goes in arctic-plugins {REMOVAL_VERSION}. Use {replacement}."
        warnings.warn(message, FutureWarning, stacklevel=stacklevel + 1)


def run_on_import(module: str) -> None:
    alias = ALIASES[module.rpartition(".")[2]]
    warn_once(module, alias.replacement, stacklevel=3)
    pkgutil.resolve_name(alias.target)()


def forward(module: str) -> tuple[list[str], Callable[[str], Any]]:
    """The `__all__` and `__getattr__` of one of the old modules."""
    names = [name for name, alias in ALIASES.items() if module.partition(".")[2] in alias.modules]

    def look_up(name: str) -> Any:
        if name not in names:
            raise AttributeError(
                f"{module} has no {name!r}. It is arctic-plugins' alias, with only {', '.join(names)}."
            )
        warn_once(f"{module}.{name}", ALIASES[name].replacement, stacklevel=2)
        value = pkgutil.resolve_name(ALIASES[name].target)
        setattr(sys.modules[module], name, value)
        return value

    return names, look_up
