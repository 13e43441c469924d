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

_TAG = "tag:yaml.org,2002:"
_TEXT_KEY = re.compile(r"(^|[._])(name|path|dir|files?|tags?|stop|instruction)$")
# YAML 1.1 also has octal 010, sexagesimal 1:30 and 2027_01.
_DECIMAL = re.compile(r"(?i)[-+]?((0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)?(\.[\d_]*)?(e[-+]?\d+)?|\.inf|\.nan)")
_ESCAPED_COMMAND = re.compile(r"(?<!\\)(?:\\\\)*(\\(?:[abefv][a-z]+|t(?:ext|imes|heta|frac)|right|neq))")


class _Loader(yaml.SafeLoader):
    """Reads a value as it is written, or refuses it."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._source = self.buffer.rstrip("\0")

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        node = super().compose_node(parent, index)
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        has_text_key = isinstance(index, yaml.ScalarNode) and bool(_TEXT_KEY.search(index.value))
        if isinstance(node, yaml.SequenceNode) and has_text_key:
            for item in node.value:
                _keep_text(item, is_text=True)
        elif isinstance(node, yaml.ScalarNode) and not is_key:
            _keep_text(node, is_text=has_text_key)
            self._check_nothing_is_lost(node, is_prose=has_text_key and index.value.endswith("instruction"))
        return node

    def _check_nothing_is_lost(self, node: yaml.ScalarNode, *, is_prose: bool) -> None:
        start, end, problem = node.start_mark.index, node.end_mark.index, None
        if node.style == '"' and (command := _ESCAPED_COMMAND.search(self._source[start:end])):
            problem = f"in double quotes, {command[1]} starts with a control character. Use single quotes"
        elif node.style is None and (node.tag == f"{_TAG}str" or not node.value):
            # In a sentence, only the customary spacing shows that a comment is meant.
            cut = r" (#.*)" if is_prose and node.value else r" (#[#\d].*)"
            if comment := re.compile(cut).match(self._source, end):
                problem = (
                    f"{comment[1].strip()!r:.40} would be cut off as a comment. Put the value in single "
                    "quotes, or two spaces before a comment"
                )
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)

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


def _keep_text(node: yaml.Node, *, is_text: bool) -> None:
    kind = node.tag.removeprefix(_TAG)
    if (
        kind in ("timestamp", "value")
        or (kind in ("int", "float") and (is_text or not _DECIMAL.fullmatch(node.value)))
        or (kind == "bool" and is_text and node.value.lower() not in ("true", "false"))
    ):
        node.tag = f"{_TAG}str"


# YAML 1.1 reads 1e-5 as text; the frameworks' own loaders read it as a number.
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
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
            value = yaml.load(text, _Loader)
            reduce(lambda node, part: node.setdefault(part, {}), parents, settings)[name] = value
        except (yaml.YAMLError, TypeError, AttributeError) as error:
            raise ConfigError(f"Cannot read the setting {word!r}: {error}.") from None
    return settings


def _read(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_RECIPE_BYTES:
            raise ConfigError(f"{file} is over {MAX_RECIPE_BYTES} bytes. Is it a recipe?")
        settings = yaml.load(file.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        reason = str(error).replace('in "<byte string>",', "in")
        raise ConfigError(f"Cannot read the recipe {file}: {reason}") from error
    if not isinstance(settings, dict):
        raise ConfigError(f"{file} must hold 'key: value' lines.")
    # Aliases can make a small file endless.
    nodes: list[Any] = [settings]
    for node in nodes:
        nodes.extend(node.values() if isinstance(node, dict) else node if isinstance(node, list) else ())
        if len(nodes) > MAX_RECIPE_NODES:
            raise ConfigError(f"{file} expands to over {MAX_RECIPE_NODES} values. Check its aliases.")
    return settings
