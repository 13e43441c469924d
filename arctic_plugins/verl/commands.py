"""The command line of one of verl's Hydra programs. Only `composed` imports Hydra and verl."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from arctic_core import ConfigError
from arctic_plugins.verl import keys, upstream

SELECTOR = "+remote_backend=arctic"
OUR_CONFIG = "arctic_ppo"
WORKERS_PYTHON = "ray_kwargs.ray_init.runtime_env.py_executable"
OLD_MODULE = "arctic_platform.integrations.verl.register"
# Hydra's options that take a value, each with its long name.
OPTIONS = {
    "-cn": "--config-name",
    "-cp": "--config-path",
    "-cd": "--config-dir",
    "-c": "--cfg",
    "-p": "--package",
}


def is_verls_config(name: str) -> bool:
    return name.removesuffix(".yaml") in ("ppo_trainer", "ppo_megatron_trainer")


def is_uv(executable: str | None) -> bool:
    return Path((executable or "").strip("'\" ").partition(" ")[0]).name == "uv"


@dataclass(frozen=True)
class Command:
    options: dict[str, str | None]
    overrides: list[str]

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> Self:
        options: dict[str, str | None] = {}
        overrides, words = [], iter(arguments)
        for word in words:
            name, equals, value = word.partition("=")
            name = OPTIONS.get(name, name)
            if not word.startswith("-"):
                overrides.append(word)
            elif equals:
                options[name] = value
            else:
                options[name] = next(words, None) if name in OPTIONS.values() else None
        return cls(options, overrides)

    @property
    def arguments(self) -> list[str]:
        """The options come first, since Hydra takes no override after one that follows overrides."""
        options = [name if value is None else f"{name}={value}" for name, value in self.options.items()]
        return [*options, *self.overrides]

    @property
    def names_us(self) -> bool:
        name = self.options.get("--config-name") or ""
        return name.removesuffix(".yaml") == OUR_CONFIG or bool(
            {SELECTOR, SELECTOR[1:]} & set(self.overrides)
        )

    @contextmanager
    def composed(self, default_name: str) -> Iterator[Any]:
        """The config with its `hydra` section, as a program in `verl.trainer` gets it."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of every training engine that is not installed
            import verl  # noqa: F401 (it loads our plugin)
            from hydra import compose, initialize_config_dir, initialize_config_module
            from hydra.errors import HydraException

            path = self.options.get("--config-path") or "config"
            name = self.options.get("--config-name") or default_name
            if path.startswith("pkg://"):
                hydra: Any = initialize_config_module(path.removeprefix("pkg://"), version_base=None)
            else:
                folder = keys.verl_folder() / "trainer" / path.removeprefix("file://")
                hydra = initialize_config_dir(os.path.normpath(folder), version_base=None)
            with hydra:
                try:
                    if extra := self.options.get("--config-dir"):
                        _search_too(extra)
                    config = compose(name, self.overrides, return_hydra_config=True)
                except HydraException as error:
                    raise ConfigError(keys.explain(str(error))) from error
                yield config


def _search_too(folder: str) -> None:
    """Hydra's compose API has no `--config-dir`."""
    from hydra.core.config_search_path import SearchPathQuery
    from hydra.core.global_hydra import GlobalHydra

    loader: Any = GlobalHydra.instance().config_loader()
    last = SearchPathQuery(provider="schema")
    loader.get_search_path().prepend("command-line", f"file://{os.path.abspath(folder)}", anchor=last)
    loader.repository.initialize_sources(loader.get_search_path())


def for_ppo(given: Command) -> Command:
    """The same run of `main_ppo` on the backend, with Ray's workers in this environment."""
    overrides = [
        f"{each.partition('=')[0]}=null"
        if keys.key_of(each) == WORKERS_PYTHON and is_uv(each.partition("=")[2])
        else each
        for each in given.overrides
        if each not in (SELECTOR, SELECTOR[1:])
    ]
    command = replace(given, overrides=overrides)
    name = command.options.get("--config-name") or "ppo_trainer"
    if command.names_us or (not is_verls_config(name) and _has_our_group(command)):
        return command
    if upstream.has_remote_backend():
        if name.removesuffix(".yaml") != "ppo_trainer":
            raise ConfigError(f"On this verl, {name} must list {OUR_CONFIG} in its defaults.")
        return replace(command, options=command.options | {"--config-name": OUR_CONFIG})
    # The old module gives verl's config the group, and Hydra then takes no "+".
    has_group = OLD_MODULE in os.environ.get("VERL_USE_EXTERNAL_MODULES", "")
    return replace(command, overrides=[*overrides, SELECTOR[1:] if has_group else SELECTOR])


def _has_our_group(command: Command) -> bool:
    """A recipe's own file can list it among its defaults, and Hydra refuses a second."""
    with replace(command, overrides=[]).composed("ppo_trainer") as config:
        return "arctic" in config.hydra.callbacks
