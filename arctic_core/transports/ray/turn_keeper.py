"""The Ray actor through which calls reach jobs that take turns, so that all clients share one order."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from arctic_core.api.call import QueuedCall
from arctic_core.errors import ArcticError
from arctic_core.transports.ray.groups import outcome, reply_of
from arctic_core.transports.turns import Turn, Turns


class TurnKeeper:
    def __init__(self, leaders: Mapping[str, Any], sharing: list[str]) -> None:
        self._leaders = leaders
        self._turns = Turns({job: partial(self._ask, job, "call") for job in sharing})

    async def _ask(self, job: str, method: str, *arguments: Any) -> Any:
        reference = getattr(self._leaders[job], method).remote(*arguments)
        return outcome(await reply_of(job, 0, reference, cancellable=isinstance(arguments[0], QueuedCall)))

    async def in_turn(self, turn: Turn, job: str, method: str, *arguments: Any) -> Any:
        try:
            async with self._turns.take(turn):
                return await self._ask(job, method, *arguments)
        except ArcticError as error:
            return error
