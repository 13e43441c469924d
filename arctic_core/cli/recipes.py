"""Finds and reads recipes: yaml files that name a framework and set its own config keys."""

import re
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from arctic_core.errors import ConfigError, suggest
from arctic_core.plugins import Framework, frameworks

MAX_RECIPE_BYTES = 1 << 20
MAX_RECIPE_NODES = 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys, and so drop a whole block without a word."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} appears twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-5 as text; the frameworks' own loaders read it as a number.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


@dataclass(frozen=True)
class Recipe:
    framework: Framework
    settings: dict[str, Any]


def bundled_recipes() -> dict[str, Path]:
    return {
        f"{name}/{file.stem}": file
        for name, framework in frameworks().items()
        for file in sorted(framework.recipes.glob("*.yaml"))
    }


def load_recipe(name_or_path: str) -> Recipe:
    file = Path(name_or_path).expanduser()
    if not file.is_file():
        bundled = bundled_recipes()
        if name_or_path not in bundled:
            raise ConfigError(
                f"{name_or_path!r} is neither a file nor a recipe. {suggest(name_or_path, bundled)}"
            )
        file = bundled[name_or_path]
    settings = _read(file)
    known = frameworks()
    name = str(settings.pop("framework", "")).lower()
    if name not in known:
        raise ConfigError(
            f"{file} needs a line such as 'framework: verl'; it has {name!r}. {suggest(name, known)}"
        )
    return Recipe(known[name], settings)


def read_overrides(words: list[str]) -> dict[str, Any]:
    """`a.b=1` as `{"a": {"b": 1}}`."""
    settings: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        *parents, name = key.split(".")
        try:
            if not equals:
                raise TypeError("write key=value, without spaces")
            reduce(lambda node, part: node.setdefault(part, {}), parents, settings)[name] = yaml.load(
                text, _Loader
            )
        except (yaml.YAMLError, TypeError, AttributeError) as error:
            raise ConfigError(f"Cannot read the setting {word!r}: {error}.") from None
    return settings


def _read(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_RECIPE_BYTES:
            raise ConfigError(f"{file} is over {MAX_RECIPE_BYTES} bytes. Is it a recipe?")
        with file.open("rb") as stream:
            settings = yaml.load(stream, _Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"Cannot read the recipe {file}: {error}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{file} must hold 'key: value' lines.")
    # Aliases can make a small file endless.
    nodes: list[Any] = [settings]
    for node in nodes:
        nodes.extend(node.values() if isinstance(node, dict) else node if isinstance(node, list) else ())
        if len(nodes) > MAX_RECIPE_NODES:
            raise ConfigError(f"{file} expands to over {MAX_RECIPE_NODES} values. Check its aliases.")
    return settings
