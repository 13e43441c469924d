"""Decides which sequences run: first come, first served, and the youngest is preempted when pages run out."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import Generic, TypeVar

from arctic_core.engine.decoding.decoder import Continuation, Decoder
from arctic_core.engine.decoding.kv_cache import PAGE_TOKENS, num_pages

# Free memory is measured again after this many ticks, because others on the device take and free theirs.
TICKS_PER_MEASUREMENT = 32
# Where each start makes a batch of its own, a full sampler lets this share of its sequences end first.
MIN_JOINING_SHARE = 0.25


@dataclass(eq=False)
class Scheduled(Continuation):
    quarantine: int = 0
    """Nonzero after a pass that failed. It is then prefilled only beside sequences with the same number."""


Row = TypeVar("Row", bound=Scheduled)


class Scheduler(Generic[Row]):
    """The oldest sequence always has room, and every prefill gives it a token, so every sequence ends."""

    def __init__(self, decoder: Decoder[Row], max_running: int, measure_budget: Callable[[int], int]) -> None:
        """`measure_budget` gives the tokens that the KV cache may hold, from those that it holds."""
        self.decoder = decoder
        self.num_preemptions = 0
        self._max_running = self._configured_max_running = max_running
        self._measure_budget = measure_budget
        self._budget = self._num_ticks = 0
        self._preempted: deque[Row] = deque()
        self._waiting: dict[str, deque[Row]] = {}
        """By prompt, so that a group starts together."""

    @property
    def busy(self) -> bool:
        return bool(self._preempted or self._waiting or self.decoder.running)

    def sequences(self) -> Iterator[Row]:
        return chain(self.decoder.running, self._queue())

    def _queue(self) -> Iterator[Row]:
        return chain(self._preempted, chain.from_iterable(self._waiting.values()))

    def add(self, row: Row) -> None:
        self._waiting.setdefault(row.prompt_key, deque()).append(row)

    def admit(self) -> list[Row]:
        """Takes the sequences that can start now off the queue."""
        self._set_budget()
        running = self.decoder.running
        candidates = list(islice(self._queue(), max(0, self._max_running - len(running))))
        if not candidates:
            return []
        quarantine = candidates[0].quarantine
        candidates = list(takewhile(lambda row: row.quarantine == quarantine, candidates))
        count = self.decoder.num_that_fit(candidates)
        if not count and not running:  # a cached prefix in part-filled pages can take more than a fresh one
            self.decoder.clear()
            count = max(1, self.decoder.num_that_fit(candidates))
        are_few = not self.decoder.joins_running_batch and count < MIN_JOINING_SHARE * len(running)
        if are_few and not quarantine and next(islice(self._queue(), count, None), None) is not None:
            return []
        for row in candidates[:count]:
            row.quarantine = 0
            if self._preempted:
                self._preempted.popleft()
                continue
            self._waiting[row.prompt_key].popleft()
            if not self._waiting[row.prompt_key]:
                del self._waiting[row.prompt_key]
        return candidates[:count]

    def _set_budget(self) -> None:
        if self._num_ticks % TICKS_PER_MEASUREMENT == 0:
            self._budget = self._measure_budget(self.decoder.num_held_tokens)
        self._num_ticks += 1
        # A sequence that is over the budget by itself runs alone rather than never.
        oldest = next(self.sequences(), None)
        least = num_pages(len(oldest.prompt)) + oldest.num_reply_pages if oldest else 0
        self.decoder.budget = max(self._budget, least * PAGE_TOKENS)

    def make_room(self, num_steps: int) -> list[Row]:
        """Preempts until the running sequences can take that many steps, and returns those that are left."""
        if not self.decoder.can_advance(num_steps):
            self.decoder.release([])  # the prompt that was kept for the next in the queue
        while self.decoder.running and not self.decoder.can_advance(num_steps):
            youngest = self.decoder.running[-1:]
            self.decoder.release(youngest, sound=False)
            self.requeue(youngest)
            self.num_preemptions += 1
        return list(self.decoder.running)

    def requeue(self, rows: list[Row]) -> None:
        """Puts sequences that are not running at the front of the queue."""
        self._preempted.extendleft(reversed(rows))

    def preempt_all(self) -> None:
        """Frees the whole KV cache. The running sequences will be prefilled again, tokens and all."""
        self.requeue(self.decoder.running)
        self.decoder.clear()

    def run_fewer(self, count: int) -> None:
        """Until the sampler is next idle."""
        self._max_running = max(1, min(self._max_running, count))

    def finish(self, rows: list[Row]) -> None:
        upcoming = next(self._queue(), None)
        self.decoder.release(rows, upcoming.prompt_key if upcoming else None)

    def drop(self, is_unwanted: Callable[[Row], bool]) -> None:
        """Forgets these, running or not, and caches nothing of them."""
        self.decoder.release(list(filter(is_unwanted, self.decoder.running)), sound=False)
        self._preempted = deque(row for row in self._preempted if not is_unwanted(row))
        groups = self._waiting.items()
        kept = ((key, deque(row for row in group if not is_unwanted(row))) for key, group in groups)
        self._waiting = {key: group for key, group in kept if group}

    def end_tick(self) -> None:
        if not self.busy:
            self._max_running, self._num_ticks = self._configured_max_running, 0
        self.decoder.trim(idle=not self.busy)
