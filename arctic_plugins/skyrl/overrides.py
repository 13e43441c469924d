"""SkyRL's command line, with the `remote_backend` and `task` blocks added."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, is_dataclass, make_dataclass
from typing import Any, NamedTuple, get_args, get_type_hints

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError
from skyrl.train.config import SkyRLTrainConfig

from arctic_core import ConfigError
from arctic_core.adapter_kit import suggest
from arctic_plugins.skyrl.version import BLOCKS, ENTRY_POINT_KEY, split_arguments

# Each of SkyRL's eight loader processes would import torch to hand over a few prompts.
DEFAULTS = ["data.dataloader.num_workers=0"]
Parser = Callable[[Any, list[str]], Any]


class UnknownKey(NamedTuple):
    key: str
    name: str
    """The part of it that `owner` has no field for."""
    owner: Any


@dataclass
class ArcticSkyRLConfig(SkyRLTrainConfig):
    remote_backend: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


def _with_blocks(config_class: Any) -> Any:
    if not (isinstance(config_class, type) and issubclass(config_class, SkyRLTrainConfig)):
        raise ConfigError(f"config={config_class!r} must be a subclass of SkyRLTrainConfig.")
    if set(BLOCKS) <= get_type_hints(config_class).keys():
        return config_class
    if config_class is SkyRLTrainConfig:
        return ArcticSkyRLConfig
    blocks: Any = [(name, dict[str, Any], field(default_factory=dict)) for name in BLOCKS]
    return make_dataclass(config_class.__name__, blocks, bases=(config_class,))


def parse_overrides(arguments: Sequence[str], config_class: Any = None, parse: Parser | None = None) -> Any:
    """`config_class` is a subclass of `SkyRLTrainConfig` with keys of the user's own.

    `parse` takes the place of its `from_cli_overrides`.
    """
    theirs, ours = split_arguments(arguments)
    given = [each for each in (*theirs, *ours) if not each.startswith(f"{ENTRY_POINT_KEY}=")]
    return parse_typed(_with_blocks(config_class or ArcticSkyRLConfig), [*DEFAULTS, *given], parse)


def parse_typed(kind: Any, arguments: Sequence[str], parse: Parser | None = None) -> Any:
    """Any of SkyRL's config classes, with values of the types that it declares."""
    unknown: list[UnknownKey] = []
    try:
        typed = [_typed(each, kind, unknown) for each in arguments]
        return parse(kind, typed) if parse else kind.from_cli_overrides(typed)
    except (ValueError, TypeError, AssertionError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(_blame(str(error), unknown)) from error


def _blame(message: str, unknown: Sequence[UnknownKey]) -> str:
    """SkyRL takes some old keys that are no fields, so only those that it has named are at fault."""
    if found := re.match(r"Invalid fields (\{.*?\}) for (\w+)\.", message):
        for each in unknown:
            if repr(each.name) in found[1] and each.owner.__name__ == found[2]:
                return f"SkyRL has no key {each.key!r}. {suggest(each.name, get_type_hints(each.owner))}"
    return message


def _typed(override: str, kind: Any, unknown: list[UnknownKey]) -> str:
    """SkyRL takes values as they come, so that a quoted "false" would be true."""
    key = override.partition("=")[0]
    annotation: Any = kind
    for name in key.split("."):
        if not is_dataclass(annotation):
            return override
        fields = get_type_hints(annotation)
        if name not in fields:
            unknown.append(UnknownKey(key, name, annotation))
            return override
        annotation = next((each for each in get_args(fields[name]) if is_dataclass(each)), fields[name])
    value = OmegaConf.to_container(OmegaConf.from_dotlist(["value" + override[len(key) :]]))["value"]  # type: ignore[index,call-overload]
    is_scalar = set(get_args(annotation) or [annotation]) <= {bool, int, float, type(None)}
    if not (is_scalar and isinstance(value, str)) or "${" in value:
        return override
    try:
        value = TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"{key}={value!r}: {error.errors()[0]['msg']}.") from None
    return f"{key}={json.dumps(value).replace('Infinity', '.inf')}"
