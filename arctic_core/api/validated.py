"""The base of all settings objects: frozen, closed to unknown keys, and raising our own errors."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from arctic_core.errors import ArcticError, ConfigError, suggest

# A default that depends on other keys cannot be worked out once one of those is refused.
_FOLLOWS_FROM_OTHERS = "default_factory_not_called"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())
    error_type: ClassVar[type[ArcticError]] = ConfigError

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = " ".join(
                self._explain(problem)
                for problem in error.errors()
                if problem["type"] != _FOLLOWS_FROM_OTHERS
            )
            raise self.error_type(problems) from None

    @classmethod
    def parse(cls, values: Self | Mapping[str, Any] | None) -> Self:
        """Accept an instance, a mapping of its fields, or None for the defaults."""
        if isinstance(values, cls):
            return values
        if values is not None and not isinstance(values, Mapping):
            raise cls.error_type(f"Expected a {cls.__name__} or a dict, got {values!r}.")
        return cls(**{str(key): value for key, value in (values or {}).items()})

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"]))
        match problem["type"]:
            case "extra_forbidden":
                return f"Unknown key {key!r} in {cls.__name__}. {suggest(key, cls.model_fields)}"
            case "missing":
                return f"{cls.__name__} needs {key!r}."
            case "value_error":
                return f"{key}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
        return f"{key}={problem['input']!r}: {problem['msg']}."
