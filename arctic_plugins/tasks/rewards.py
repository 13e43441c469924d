"""The task's reward: the user's own function, called with what its parameters name, or else the default."""

import asyncio
import dis
import inspect
import math
import re
import sys
import threading
import zlib
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from inspect import Parameter
from numbers import Real
from pathlib import Path
from typing import Any

from arctic_core import ConfigError, LossError
from arctic_core.adapter_kit import suggest
from arctic_plugins.tasks.math_answers import score

DEFAULT_FUNCTION = "reward"
# What verl, TRL and others call each. A column of that name comes before the answer or the prompt.
NAMES = {
    "reply": (
        "reply",
        "response",
        "completion",
        "solution_str",
        "output",
        "prediction",
        "pred",
        "generation",
    ),
    "answer": ("answer", "ground_truth", "expected", "target", "reference", "gold", "label", "solution"),
    "prompt": ("prompt", "question"),
}

_loading = threading.Lock()


class Reward:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self._function = name, function
        signature = inspect.signature(function)
        self.title = f"{getattr(function, '__name__', name)}{signature}"
        given = signature.parameters.values()
        kinds = {each.kind for each in given}
        named = [each for each in given if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        self.takes_row = Parameter.VAR_KEYWORD in kinds
        if Parameter.VAR_POSITIONAL in kinds and len(named) < 2:  # a decorator hides the real ones
            named += [
                Parameter(each, Parameter.POSITIONAL_ONLY) for each in ("reply", "answer")[len(named) :]
            ]
            self.takes_row = False
        self._parameters = {each.name: each for each in named}
        self._roles = _roles(self._parameters)
        if "reply" not in self._roles.values() and not self.takes_row:
            raise ConfigError(f"{self.title} must take the reply, as in reward(reply, answer).")

    def sources(self, columns: Collection[str]) -> dict[str, str | None]:
        """For each parameter that is not the reply or the prompt: its column, "answer", or None."""
        by_name = {_identifier(column): column for column in columns}
        found: dict[str, str | None] = {}
        for name in self._parameters:
            role = self._roles.get(name)
            column = name if name in columns else by_name.get(_identifier(name))
            if role != "reply" and (column or role != "prompt"):
                found[name] = column or role
        return found

    def is_answer(self, name: str) -> bool:
        return self._roles.get(name) == "answer"

    def needs(self, name: str) -> bool:
        """Whether a row must have a value for this parameter."""
        is_required = self._parameters[name].default is Parameter.empty
        if not self.is_answer(name):
            return is_required
        # An answer that is never looked at may be missing. One by position must not stand in for a column.
        return _reads(self._function, name) and (is_required or name not in NAMES["answer"])

    def __call__(
        self, reply: str, answer: Any, prompt: str, columns: Mapping[str, Any] | None = None
    ) -> float:
        """`answer` is None for a row without one."""
        columns = columns or {}
        own = {"reply": reply, "prompt": prompt} | ({} if answer is None else {"answer": answer})
        sources = self.sources(columns)
        rest = {**columns, **own}
        arguments = {}
        for name, parameter in self._parameters.items():
            source = sources.get(name) or self._roles.get(name)
            default = None if parameter.default is Parameter.empty else parameter.default
            arguments[name] = own.get(source, columns.get(source, default)) if source else default
            rest.pop(source or name, None)
        by_position = [
            arguments.pop(name)
            for name, each in self._parameters.items()
            if each.kind != Parameter.KEYWORD_ONLY
        ]
        rest = {
            name: value for name, value in rest.items() if self.takes_row and name not in self._parameters
        }
        value = self._function(*by_position, **arguments, **rest)
        if inspect.isawaitable(value):
            with _loading:
                loop = _event_loop()
            value = asyncio.run_coroutine_threadsafe(_awaited(value), loop).result()
        return self._checked(value, reply)

    def _checked(self, value: Any, reply: str) -> float:
        if isinstance(value, Mapping):
            raise LossError(
                f"{self.name} must return one number, and returned the dict {value!r:.80}. Add up its parts."
            )
        value = value.item() if hasattr(value, "item") else value
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise LossError(
                f"{self.name} must return a finite number, and returned {value!r:.80} for {reply!r:.80}."
            )
        return float(value)


def find_reward(name: str | None) -> Reward:
    """From `FILE.py[:FUNCTION]`."""
    with _loading:  # a batch's rewards start at once, on threads, and the file must run only once
        return _load(name or "")


@cache
def _load(name: str) -> Reward:
    if not name:
        return Reward("The default reward", score)
    with_function = re.fullmatch(r"(.*\.py):(\w+)", name)
    file, function_name = with_function.groups() if with_function else (name, DEFAULT_FUNCTION)
    try:
        defined = {key: value for key, value in _run(Path(file)).items() if callable(value)}
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Cannot load task.reward={name}: {type(error).__name__}: {error}") from error
    if function_name not in defined:
        raise ConfigError(f"{file} has no function {function_name!r}. {suggest(function_name, defined)}")
    return Reward(name, defined[function_name])


def _run(file: Path) -> dict[str, Any]:
    """As a module that can import the files beside it."""
    spec = spec_from_file_location(f"arctic_reward_{zlib.crc32(bytes(file)):08x}", file)
    if spec is None:
        raise ValueError("write FILE.py or FILE.py:FUNCTION")
    module = sys.modules[spec.name] = module_from_spec(spec)
    sys.path.insert(0, folder := str(file.parent))
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    finally:
        # Last from now on, so that the user's files hide nothing that the framework has yet to import.
        sys.path.remove(folder)
        sys.path.append(folder)
    return vars(module)


def _roles(parameters: Mapping[str, Parameter]) -> dict[str, str]:
    """By name. The reply and the answer otherwise go to the first two, if their names say nothing."""
    roles: dict[str, str] = {}
    for role, names in NAMES.items():
        if matches := [name for each in names for name in parameters if name.lower() == each]:
            roles |= dict.fromkeys(matches if role == "prompt" else matches[:1], role)
    positional = [name for name, each in parameters.items() if each.kind != Parameter.KEYWORD_ONLY]
    if positional[:1] == ["solution"] and "reply" not in roles.values():  # the model's, in this place
        roles["solution"] = "reply"
    start = int(bool(positional) and roles.get(positional[0]) == "prompt")
    unnamed = [
        name
        for name in positional[start : start + 2]
        if name not in roles and parameters[name].default in (Parameter.empty, None, "")
    ]
    missing = [role for role in ("reply", "answer") if role not in roles.values()]
    return roles | dict(zip(unnamed, missing, strict=False))


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def _reads(function: Callable[..., Any], name: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or name not in code.co_varnames or {"locals", "vars"} & set(code.co_names):
        return True
    used = (
        each.argval for each in dis.get_instructions(code) if each.opcode in (*dis.haslocal, *dis.hasfree)
    )
    return any(name in (names if isinstance(names, tuple) else [names]) for names in used)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a session or semaphore belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="arctic-rewards", daemon=True).start()
    return loop


async def _awaited(value: Awaitable[Any]) -> Any:
    return await value
