"""The one extension mechanism: pluggy hooks, found through the `arctic_rl` entry-point group."""

import argparse
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import pluggy

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.losses import LinearLoss, Loss
from arctic_core.api.sampler_engine import SamplerEngine
from arctic_core.errors import ConfigError, InputError, PluginError, suggest
from arctic_core.ops.transport import Transport

GROUP = "arctic_rl"
hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)

T = TypeVar("T")


@dataclass(frozen=True)
class Backend:
    """A value of `config.backend`, with its transport, or one for each `config.comm_protocol`."""

    name: str
    transport: type[Transport] | Mapping[str, type[Transport]]

    def __post_init__(self) -> None:
        transports = self.transport.values() if isinstance(self.transport, Mapping) else [self.transport]
        for transport in transports:
            if not (isinstance(transport, type) and issubclass(transport, Transport)):
                raise PluginError(f"Backend {self.name!r} needs a subclass of Transport, not {transport!r}.")
            missing = sorted(map(str, transport.missing_ops()))
            if inspect.isabstract(transport):
                missing += sorted(transport.__abstractmethods__)
            if missing:
                raise PluginError(
                    f"{transport.__name__} of backend {self.name!r} lacks: {', '.join(missing)}."
                )


@dataclass(frozen=True)
class Launch:
    """A Python program that a user's command starts."""

    target: str
    """The module after `-m`, or the path of a script."""
    is_module: bool
    arguments: Sequence[str] = ()
    num_processes: int | None = None
    """How many `torchrun` was asked for, over all nodes."""

    @property
    def command(self) -> list[str]:
        """As one process, on this interpreter."""
        return [sys.executable, *["-m"] * self.is_module, self.target, *self.arguments]


@dataclass(frozen=True)
class EntryPoint:
    """A kind of training program that `arctic-rl run -- COMMAND` moves to the backend."""

    matches: Callable[[Launch], bool]
    """It is asked about every Python program of the command, so it should import no framework."""
    command: Callable[[Launch], list[str]]
    """The command that trains on the backend."""
    check: Callable[[Launch, bool], ArcticRLClientConfig]
    """For `arctic-rl doctor`: the config that the run would use, or a `ConfigError`. If its second input is
    true, it reads the settings alone, and no model, data, credentials or hardware."""
    fresh: Sequence[str] = ()
    """For `arctic-rl run --fresh`: the arguments with which a run starts anew instead of resuming."""


@dataclass(frozen=True)
class Framework:
    """An RL framework that `arctic-rl run` can launch."""

    name: str
    recipes: Path
    """The folder of its recipes."""
    command: Callable[[Mapping[str, Any], Sequence[str]], list[str]]
    """Maps a recipe's settings and the user's `key=value` overrides to the framework's stock command."""
    starts_ray: bool = True
    """Whether that command starts a Ray of its own, which the launcher then keeps on loopback."""
    client_config: Callable[[Mapping[str, Any], Sequence[str]], ArcticRLClientConfig] | None = None
    """For `arctic-rl doctor`: from the same arguments as `command`, the config that the run would use."""
    explain: Callable[[str], str] = str
    """Improves the message with which a run has failed."""
    fresh: Sequence[str] = ()
    """For `arctic-rl run --fresh`: the overrides with which a run starts anew instead of resuming."""
    entry_points: Sequence[EntryPoint] = ()
    """The first that matches a program takes it."""


@dataclass(frozen=True)
class Sampler:
    """A value of `config.sampler`."""

    name: str
    create: Callable[[ArcticRLClientConfig, Any], SamplerEngine]
    """Called in the worker, with the config and a `torch.device`."""


@dataclass(frozen=True)
class Command:
    """A command of `arctic-rl`."""

    name: str
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], object]
    run: Callable[[argparse.Namespace], int]


class Hooks:
    @hookspec
    def arctic_rl_backends(self) -> Iterable[Backend]:
        """The backends that this plugin adds."""
        return ()

    @hookspec
    def arctic_rl_losses(self) -> Iterable[type[Loss]]:
        """The losses that `fwd_bwd(loss=name)` should know."""
        return ()

    @hookspec
    def arctic_rl_samplers(self) -> Iterable[Sampler]:
        """The samplers that the on-prem backend can run."""
        return ()

    @hookspec
    def arctic_rl_frameworks(self) -> Iterable[Framework]:
        """The frameworks that this plugin adapts."""
        return ()

    @hookspec
    def arctic_rl_commands(self) -> Iterable[Command]:
        """The commands that this plugin adds to `arctic-rl`."""
        return ()


def _by_name(hook: pluggy.HookCaller) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in (item for items in hook() for item in items):
        if found.setdefault(item.name, item) is not item:
            raise PluginError(f"Two plugins give {hook.name} the name {item.name!r}. Remove one.")
    return found


def _register(manager: pluggy.PluginManager, name: str | None, load: Callable[[], object]) -> None:
    plugin = None
    try:
        plugin = load()
        manager.register(plugin, name)
        manager.check_pending()
        for hook in manager.get_hookcallers(plugin) or ():
            _by_name(hook)
    except Exception as error:
        if plugin is not None and manager.is_registered(plugin):
            manager.unregister(plugin)
        raise PluginError(
            f"Plugin {name or plugin!r} was refused: {error} Upgrade or uninstall it."
        ) from error


@cache
def _manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(Hooks)
    for entry in entry_points(group=GROUP):
        _register(manager, entry.name, entry.load)
    return manager


def register_plugin(plugin: object) -> Callable[[], object]:
    """Register a module or object that has no entry point. Returns the function that removes it."""
    if not _manager().is_registered(plugin):
        _register(_manager(), None, lambda: plugin)
    return lambda: _manager().unregister(plugin)


def _pick(kind: str, name: str, known: Mapping[str, T], error: type[Exception]) -> T:
    if name not in known:
        raise error(f"Unknown {kind} {name!r}. {suggest(name, known)}")
    return known[name]


def find_transport(config: ArcticRLClientConfig) -> type[Transport]:
    backend: Backend = _pick(
        "backend", config.backend, _by_name(_manager().hook.arctic_rl_backends), ConfigError
    )
    if isinstance(backend.transport, Mapping):
        return _pick("comm_protocol", config.comm_protocol, backend.transport, ConfigError)
    return backend.transport


def find_sampler(name: str) -> Sampler:
    sampler: Sampler = _pick("sampler", name, _by_name(_manager().hook.arctic_rl_samplers), ConfigError)
    return sampler


def losses() -> dict[str, type[Loss]]:
    return _by_name(_manager().hook.arctic_rl_losses)


def find_loss(name: str) -> type[Loss]:
    if name not in (known := losses()):
        for_users = [each for each, loss in known.items() if not issubclass(loss, LinearLoss)]
        raise InputError(f"Unknown loss {name!r}. {suggest(name, for_users)} Any other loss is a function.")
    return known[name]


def frameworks() -> dict[str, Framework]:
    return _by_name(_manager().hook.arctic_rl_frameworks)


def commands() -> dict[str, Command]:
    return _by_name(_manager().hook.arctic_rl_commands)


def inventory() -> list[dict[str, str]]:
    """Everything that the plugins provide, with where it comes from."""
    kinds = {
        "backend": "backends",
        "framework": "frameworks",
        "sampler": "samplers",
        "loss": "losses",
        "command": "commands",
    }
    return [
        {"kind": kind, "name": item.name, "plugin": implementation.function.__module__}
        for kind, hook in kinds.items()
        for implementation in getattr(_manager().hook, f"arctic_rl_{hook}").get_hookimpls()
        for item in implementation.function()
    ]
