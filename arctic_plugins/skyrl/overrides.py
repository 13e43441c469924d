"""SkyRL's command line, with the `remote_backend` and `task` blocks added."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass, make_dataclass
from typing import Any, get_args, get_type_hints

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError
from skyrl.train.config import SkyRLTrainConfig

from arctic_core import ConfigError
from arctic_core.adapter_kit import suggest
from arctic_plugins.skyrl.version import ENTRY_POINT_KEY

# Each of SkyRL's eight loader processes would import torch to hand over a few prompts.
DEFAULTS = ["data.dataloader.num_workers=0"]


@dataclass
class ArcticSkyRLConfig(SkyRLTrainConfig):
    remote_backend: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


def _with_blocks(config_class: Any) -> Any:
    if not (isinstance(config_class, type) and issubclass(config_class, SkyRLTrainConfig)):
        raise ConfigError(f"config={config_class!r} must be a subclass of SkyRLTrainConfig.")
    if issubclass(config_class, ArcticSkyRLConfig):
        return config_class
    blocks: Any = [(name, dict[str, Any], field(default_factory=dict)) for name in ("remote_backend", "task")]
    return make_dataclass(config_class.__name__, blocks, bases=(config_class,))


def parse_overrides(arguments: Sequence[str], config_class: Any = None) -> Any:
    """`config_class` is a subclass of `SkyRLTrainConfig` with keys of the user's own."""
    kind, hints = _with_blocks(config_class or ArcticSkyRLConfig), dict[str, str]()
    own = [each for each in arguments if not each.startswith(f"{ENTRY_POINT_KEY}=")]
    try:
        return kind.from_cli_overrides([*DEFAULTS, *(_typed(each, kind, hints) for each in own)])
    except (ValueError, TypeError, AssertionError, yaml.YAMLError, OmegaConfBaseException) as error:
        text = str(error)
        blamed = (hint for name, hint in hints.items() if "Invalid fields" in text and repr(name) in text)
        raise ConfigError(next(blamed, text)) from error


def _typed(override: str, kind: Any, hints: dict[str, str]) -> str:
    """SkyRL takes values as they come, so that a quoted "false" would be true."""
    key = override.partition("=")[0]
    annotation: Any = kind
    for name in key.split("."):
        if not is_dataclass(annotation):
            return override
        fields = get_type_hints(annotation)
        if name not in fields:
            hints[name] = f"SkyRL has no key {key!r}. {suggest(name, fields)}"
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
