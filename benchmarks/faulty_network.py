"""A seeded network that loses, delays, repeats and reorders requests, and that has outages."""

import random
import threading
from collections import Counter

from tests.support.servers import PREFIX, RESET, Call, Reply

OUTAGES = (RESET, None, *(Reply(status) for status in (307, 404, 409, 429, 502, 503)))
MAX_OUTAGE_CALLS = MAX_DELAY_CALLS = 8


def is_create(call: Call) -> bool:
    return (call.method, call.path) == ("POST", PREFIX)


def is_backward(call: Call) -> bool:
    return call.route == "forward-backward" or b"forward_backward" in call.body


class FaultyNetwork:
    """A proxy's handler. Time is counted in requests, so that a seed's faults need no waiting."""

    def __init__(self, seed: int, rate: float, *, spares_steps: bool = False) -> None:
        """On Cortex a late `step` rightly ends a run, so a run that must finish `spares_steps`."""
        self.counts = Counter()
        self.may_fail_backward = False
        self._random, self._rate, self._spares_steps = random.Random(seed), rate, spares_steps
        self._lock = threading.Lock()
        self._clock = self._outage_end = 0
        self._outage = None
        self._held: list[tuple[int, Call]] = []

    def _faults_for(self, call: Call) -> list[str]:
        faults = ["request lost", "reply lost", "outage"]
        if self._spares_steps and call.route == "step":
            return faults
        # The API has no key for a job's creation, so nobody would hear of a copy that outlives its sender.
        faults += ["delayed", "repeated"] + ["repeated late"] * (not is_create(call))
        return faults + ["failed, then delivered"] * 4 * (self.may_fail_backward and is_backward(call))

    def __call__(self, call: Call) -> Reply | str | None:
        with self._lock:
            self._clock += 1
            if self._clock <= self._outage_end:
                return self._outage
            fault = (
                self._random.choice(self._faults_for(call)) if self._random.random() < self._rate else None
            )
            self.counts[fault or "delivered"] += 1
            if fault in ("delayed", "repeated late", "failed, then delivered"):
                self._held.append((self._clock + self._random.randint(1, MAX_DELAY_CALLS), call))
            if fault == "outage":
                self._outage_end = self._clock + self._random.randint(1, MAX_OUTAGE_CALLS)
                self._outage = self._random.choice(OUTAGES)
                return self._outage
        self.deliver_held(self._clock)
        if fault in ("request lost", "delayed"):
            return RESET
        if fault == "failed, then delivered":
            return Reply(403)
        if fault == "repeated":
            call.forward()
        reply = call.forward()
        return None if fault == "reply lost" else reply

    def deliver_held(self, until: float = float("inf")) -> None:
        with self._lock:
            due = [call for at, call in self._held if at <= until]
            self._held = [(at, call) for at, call in self._held if at > until]
        for call in due:
            call.forward()
