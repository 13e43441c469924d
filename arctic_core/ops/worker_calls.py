"""What the on-prem backend asks of its workers besides the client's own ops."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from arctic_core.api.call import Call
from arctic_core.api.jobs import Capabilities
from arctic_core.api.results import CheckpointResult
from arctic_core.api.sampler_engine import Fingerprint, SamplerEngine
from arctic_core.api.samples import Columns
from arctic_core.ops.definitions import Forward, LoadCheckpoint

if TYPE_CHECKING:
    from arctic_core.engine.scorer import Scorer
    from arctic_core.engine.trainer import Trainer


class GetCapabilities(Call["Scorer | SamplerEngine", Capabilities]):
    collective = needs_weights = False

    def run(self, engine: "Scorer | SamplerEngine") -> Capabilities:
        return engine.capabilities()


class ForwardWithoutAdapter(Forward):
    def run(self, engine: Any) -> Columns:
        trainer: Trainer = engine
        return trainer.forward_without_adapter(self.batch, self.temperature, self.outputs, self.top_k)


@dataclass(frozen=True)
class Tokenize(Call[SamplerEngine, list[list[int]]]):
    collective = needs_weights = False

    texts: list[str]

    def run(self, engine: SamplerEngine) -> list[list[int]]:
        return engine.tokenize(self.texts)


class GetRandomState(Call[SamplerEngine, dict[str, Any]]):
    """Rank 0 draws the seeds for all replicas."""

    collective = needs_weights = False

    def run(self, engine: SamplerEngine) -> dict[str, Any]:
        return engine.random_state()


@dataclass(frozen=True)
class SetRandomState(Call[SamplerEngine, None]):
    collective = needs_weights = False

    state: dict[str, Any]

    def run(self, engine: SamplerEngine) -> None:
        engine.set_random_state(self.state)


@dataclass(frozen=True)
class WriteCheckpoint(Call["Trainer", CheckpointResult]):
    path: str | None
    sampler_state: dict[str, Any] | None

    def run(self, engine: "Trainer") -> CheckpointResult:
        return engine.save_checkpoint(self.path, self.sampler_state)


@dataclass(frozen=True)
class ReadCheckpoint(Call["Trainer", tuple[CheckpointResult, dict[str, Any] | None]]):
    """Also returns the sampler's random state."""

    load: LoadCheckpoint

    def run(self, engine: "Trainer") -> tuple[CheckpointResult, dict[str, Any] | None]:
        return engine.load_checkpoint(self.load.path, self.load.weights_only)


class SamplerFingerprint(Call[SamplerEngine, Fingerprint]):
    def run(self, engine: SamplerEngine) -> Fingerprint:
        return engine.fingerprint()

    def join(self, replies: list[Fingerprint]) -> Fingerprint:
        """A tensor on which the replicas disagree matches no trainer's."""
        norm, first = replies[0]
        return norm, {
            name: entry if all(own[name] == entry for _, own in replies) else (entry[0], None)
            for name, entry in first.items()
        }


@dataclass(frozen=True)
class TrainerFingerprint(Call["Trainer", Fingerprint]):
    dtypes: Mapping[str, str]

    def run(self, engine: "Trainer") -> Fingerprint:
        return engine.fingerprint(self.dtypes)

    def join(self, replies: list[Fingerprint]) -> Fingerprint:
        return math.hypot(*(norm for norm, _ in replies)), {
            name: (dtype, sum(own[name][1] or 0 for _, own in replies if name in own))
            for name, (dtype, _) in replies[0][1].items()
        }
