"""How one worker's failure fails an op for all of them, and hangs none.

A worker announces each of FSDP's collectives to the others, and does not wait for an answer. Only between
passes do all stop for a roll call. A worker that has failed goes straight to that roll call, and meanwhile
enters each collective that it hears of with zeros. So none is left half entered, and all keep their weights.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from arctic_core.engine.distributed import fsdp_backports
from arctic_core.errors import OtherWorkerError

ROLL_CALL = -1
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.uint8, torch.int64)
# What each worker says: the collective that it enters, or its answer to the roll call.
MESSAGE_LENGTH = 4


class Announced:
    """A collective in the form that FSDP takes."""

    def __init__(self, announce: Callable[[Tensor, Tensor], None], collective: Callable[..., Any]) -> None:
        self._announce, self._collective = announce, collective

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self._announce(output_tensor, input_tensor)
        return self._collective(output_tensor, input_tensor, **options)


class RollCall:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._collectives: list[Callable[..., Any]] = []
        self._unanswered: list[Any] = []

    def announced(self, collective: Callable[..., Any], group: Any) -> Announced:
        number = len(self._collectives)
        self._collectives.append(lambda output, own: collective(output, own, group=group))

        def announce(output: Tensor, own: Tensor) -> None:
            self._say(number, output.numel(), own.numel(), DTYPES.index(own.dtype))

        return Announced(announce, collective)

    def _say(self, *message: float) -> Tensor:
        heard = torch.empty(dist.get_world_size() * MESSAGE_LENGTH, dtype=torch.float64)
        own = torch.tensor(message, dtype=torch.float64)
        self._unanswered.append(fsdp_backports.all_gather(heard, own, async_op=True))
        return heard.view(-1, MESSAGE_LENGTH)

    def _answers(self, value: float, *, failed: bool) -> list[list[float]]:
        while True:
            heard = self._say(ROLL_CALL, value, failed, 0)
            while self._unanswered:
                self._unanswered.pop().wait()
            messages: list[list[float]] = heard.tolist()
            if not (entered := [each for each in messages if each[0] != ROLL_CALL]):
                return messages
            failed = True  # the others get zeros, so whatever brought this worker here, the op is spoilt
            number, *sizes, dtype = map(int, entered[0])
            zeros = (torch.zeros(size, dtype=DTYPES[dtype], device=self._device) for size in sizes)
            self._collectives[number](*zeros)

    def values(self, own: float) -> list[float]:
        """Each worker's value, once all have got this far."""
        answers = self._answers(own, failed=False)
        for rank, (_, _, failed, _) in enumerate(answers):
            if failed:
                raise OtherWorkerError(f"Worker {rank} failed.")
        return [value for _, value, _, _ in answers]

    def report_failure(self) -> None:
        self._answers(0.0, failed=True)
