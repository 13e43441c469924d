"""Scores a reply: by the user's own function, or by its last number."""

import inspect
import math
import re
import runpy
import threading
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any

from arctic_core import ConfigError, LossError, suggest

# A minus sign counts only where it cannot be a subtraction or a hyphen.
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
DEFAULT_FUNCTION = "reward"

_loading = threading.Lock()


def last_number(text: str) -> Decimal | None:
    found = NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None


def score(reply: str, answer: str) -> float:
    """1 if the reply's last number is the answer, else 0."""
    number = last_number(reply)
    return float(number is not None and number == last_number(answer))


def find_reward(name: str | None) -> Callable[[str, str, str], float]:
    """From `FILE.py[:FUNCTION]`, as a function of the reply, the answer and the prompt."""
    with _loading:  # a batch's rewards start at once, on threads, and the file must run only once
        return _load(name)


@cache
def _load(name: str | None) -> Callable[[str, str, str], float]:
    if not name:
        return lambda reply, answer, _: score(reply, answer)
    file, _, function_name = name.partition(".py:")
    file, function_name = file + ".py" * bool(function_name), function_name or DEFAULT_FUNCTION
    try:
        defined = {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    except Exception as error:
        raise ConfigError(f"Cannot load task.reward={name}: {type(error).__name__}: {error}") from error
    if function_name not in defined:
        raise ConfigError(f"{file} has no function {function_name!r}. {suggest(function_name, defined)}")
    function, signature = defined[function_name], inspect.signature(defined[function_name])

    def extras(prompt: str) -> dict[str, Any]:
        return {"prompt": prompt} if "prompt" in signature.parameters else {}

    try:
        signature.bind("", "", **extras(""))
    except TypeError:
        raise ConfigError(
            f"{function_name}{signature} must take (reply, answer) or (reply, answer, prompt)."
        ) from None

    def checked(reply: str, answer: str, prompt: str) -> float:
        value = function(reply, answer, **extras(prompt))
        value = value.item() if hasattr(value, "item") else value
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise LossError(
                f"{name} must return a finite number, and returned {value!r:.80} for {reply!r:.80}."
            )
        return float(value)

    return checked
