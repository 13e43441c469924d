"""What the on-prem backend needs from a sampler. Ours is `engine/sampler.py`; a plugin can bring another."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from arctic_core.api.jobs import Capabilities
from arctic_core.api.results import Generation
from arctic_core.api.row_keys import row_digest
from arctic_core.api.sampling_params import SequenceRequest, derive_seed
from arctic_core.errors import BackendError, InputError

if TYPE_CHECKING:
    from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]
Fingerprint = tuple[float, dict[str, tuple[str, int | None]]]
"""The weights' norm, and each tensor's type and the sum of its bits."""


class WeightPiece(NamedTuple):
    """Some rows of the tensor that transformers, or peft, calls `name`."""

    name: str
    first_row: int
    rows: "Tensor"


def differences(own: Shapes, given: Shapes) -> str:
    """Names the tensors that are missing from `given`, extra or of another shape. Empty if none are."""
    problems = {
        "missing": [name for name in own if name not in given],
        "unexpected": [name for name in given if name not in own],
        "wrong shape": [name for name in own if name in given and tuple(given[name]) != tuple(own[name])],
    }
    return "; ".join(f"{kind}: {', '.join(names[:5])}" for kind, names in problems.items() if names)


class SamplerEngine(ABC):
    """All calls come on one thread. While it is `busy`, only `start` and `tick` are called.

    One with the feature `in_flight_sync` also takes `weight_layout` and `load_weights` between two ticks.
    """

    def __init__(self, seed: int) -> None:
        self.weight_version = 0
        self._seed = seed
        self._times_asked: Counter[str] = Counter()
        self.is_half_synced = False

    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def start(self, sequences: list[SequenceRequest], future: Future[list[Generation]]) -> None:
        """Queue sequences, each with a seed. `future` gets their replies in order, or an exception.

        If it is cancelled, its sequences should stop.
        """

    @property
    @abstractmethod
    def busy(self) -> bool: ...

    @abstractmethod
    def tick(self) -> None:
        """Do a short stretch of the queued work."""

    @abstractmethod
    def weight_layout(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and type of each tensor that a sync must bring."""

    @abstractmethod
    def load_weights(self, pieces: Iterable[WeightPiece]) -> None:
        """Copy each piece as it comes, and drop whatever the old weights computed."""

    @abstractmethod
    def fingerprint(self) -> Fingerprint: ...

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        raise InputError("This sampler has no tokenizer, so prompts must be token ids.")

    def sleep(self) -> None:  # noqa: B027 (these three are optional)
        """Free the device's memory."""

    def wake(self) -> None:  # noqa: B027
        """Called before any work, also when it is not asleep."""

    def empty_cache(self) -> None:  # noqa: B027
        """Free what is kept between requests."""

    def with_seeds(self, sequences: list[SequenceRequest]) -> list[SequenceRequest]:
        return [row if row.seed is not None else replace(row, seed=self._next_seed(row)) for row in sequences]

    def _next_seed(self, request: SequenceRequest) -> int:
        # Counting per prompt makes a run repeatable whatever the order in which prompts arrive.
        key = row_digest(request.prompt)
        self._times_asked[key] += 1
        return derive_seed(self._seed, self.weight_version, key, self._times_asked[key])

    def submit(self, sequences: list[SequenceRequest], future: Future[list[Generation]]) -> None:
        if self.is_half_synced:
            raise BackendError("The last sync broke off and left mixed weights. Sync again before sampling.")
        self.start(self.with_seeds(sequences), future)

    def sync(self, shapes: Shapes, pieces: Iterable[WeightPiece], version: int) -> int:
        own = {name: shape for name, (shape, _) in self.weight_layout().items()}
        if problems := differences(own, shapes):
            raise BackendError(f"The sync was refused and the sampler keeps its weights. Tensors {problems}.")
        self.is_half_synced = True
        self.load_weights(pieces)
        self.is_half_synced = False
        if version != self.weight_version:
            self.weight_version = version
            self._times_asked.clear()
        return version

    def random_state(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "weight_version": self.weight_version,
            "times_asked": dict(self._times_asked),
        }

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        self._seed = state["seed"]
        current = state["weight_version"] == self.weight_version
        self._times_asked = Counter(state["times_asked"] if current else {})
