"""Seeds that depend on a request's place in the run, so that any backend, a retry or a resume repeats it."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from arctic_core.adapter_kit import row_key


class Seeds:
    def __init__(self, run_seed: int) -> None:
        self._run_seed = run_seed
        self._times_asked: Counter[Hashable] = Counter()

    def draw(self, place: Hashable, prompt: Sequence[int], attempt: int = 0) -> int:
        """A prompt that is asked again from one place gets a new seed. Each attempt starts over."""
        key = place, attempt, hash(row_key(np.asarray(prompt, np.int64)))
        self._times_asked[key] += 1
        text = repr((self._run_seed, place, self._times_asked[key]))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())

    def forget(self) -> None:
        """Call this once no earlier place can come up again."""
        self._times_asked.clear()
