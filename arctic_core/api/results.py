"""What the ops return."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from arctic_core.api.losses import COUNTS, is_loss_metric
from arctic_core.api.samples import Floats


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    """The sampled tokens, including the EOS or stop token that ended them."""
    logprobs: list[float]
    text: str | None
    """None if the model has no tokenizer."""
    finish_reason: Literal["stop", "length"]
    weight_version: int | None
    """The optimizer steps behind the weights that drew these tokens. None where the backend cannot tell."""
    weight_versions: list[int] | None = None
    """The same for each token, where a sync came during the reply. `weight_version` is then the oldest."""
    top_logprobs: list[dict[int, float]] | None = None
    """If asked for: at each token, the likeliest that could have been drawn, likeliest first."""

    def __post_init__(self) -> None:
        if 0 in self.logprobs:  # a certain token's is -0.0, which a loss can tell from padding
            object.__setattr__(self, "logprobs", [value or -0.0 for value in self.logprobs])


@dataclass(frozen=True)
class ForwardResult:
    outputs: dict[str, list[NDArray[Any]]]
    """For each output, an array per sample, which is 0 where the sample is masked."""

    @property
    def logprobs(self) -> list[Floats]:
        return self.outputs["logprobs"]

    @property
    def entropies(self) -> list[Floats] | None:
        return self.outputs.get("entropy")


@dataclass(frozen=True)
class LossResult:
    loss: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class StepResult:
    grad_norm: float
    """Before clipping. NaN, with `skipped` false, if the backend did not report it."""
    global_step: int
    learning_rate: float
    skipped: bool
    """The gradient was not finite and was dropped. Weights, optimizer and `global_step` are unchanged."""


@dataclass(frozen=True)
class SyncResult:
    weight_version: int | None


@dataclass(frozen=True)
class CheckpointResult:
    path: str
    global_step: int


@dataclass(frozen=True)
class WeightNorms:
    training_norm: float
    sampling_norm: float
    mismatched: list[str]
    """The tensors in which the sampler differs from the trainer."""

    @property
    def in_sync(self) -> bool:
        return not self.mismatched


def combine_losses(results: Sequence[LossResult]) -> LossResult:
    """One result for a batch that went in several parts."""
    total = sum(result.metrics["num_targets"] for result in results) or 1
    sums: defaultdict[str, float] = defaultdict(float)
    for result in results:
        for name, value in result.metrics.items():
            adds_up = is_loss_metric(name) or name in COUNTS
            sums[name] += value if adds_up else value * (result.metrics["num_targets"] / total)
    return LossResult(sum(result.loss for result in results), dict(sums))
