"""Seeds that depend on where in the run a request is, so that any backend, a retry or a resume repeats it."""

import hashlib
from collections import Counter
from collections.abc import Hashable

import numpy as np
from numpy.typing import ArrayLike

from arctic_core.adapter_kit import row_key


class Seeds:
    def __init__(self, run_seed: int) -> None:
        self._run_seed = run_seed
        self._times_asked: Counter[Hashable] = Counter()

    def draw(self, rollout_id: Hashable, prompt: ArrayLike, attempt: int = 0) -> int:
        """A prompt, by its `keyed_ids`, gets a new seed each time under one id. Each attempt starts over."""
        key = rollout_id, attempt, hash(row_key(np.asarray(prompt, np.int64)))
        self._times_asked[key] += 1
        text = repr((self._run_seed, rollout_id, self._times_asked[key]))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())

    def forget(self) -> None:
        """Call this once no earlier id can come up again."""
        self._times_asked.clear()
