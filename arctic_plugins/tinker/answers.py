"""Turns a request's failure into its reply."""

from collections.abc import Callable
from typing import Any

from skyrl.tinker import types

from arctic_core import ArcticError


def answer(work: Callable[[], Any]) -> Any:
    """One client's bad request must not fail those that were batched with it."""
    try:
        return work()
    except (ArcticError, OSError) as error:
        return types.ErrorResponse(error=str(error), status="failed")
