"""Losses that run on the backend in one pass.

Each is a sum of per-token terms. Its aggregation becomes per-token weights on the client, so the way
a batch is later split cannot change the gradient. Only tensor methods are used, so that describing a
loss does not need torch.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat

from arctic_core.api.batch import Batch, at_targets
from arctic_core.api.outputs import input_columns
from arctic_core.api.samples import TOKEN_FIELDS, Floats, Sample, refuse_padded_logprobs
from arctic_core.api.validated import Settings
from arctic_core.errors import InputError, LossError

if TYPE_CHECKING:
    from torch import Tensor

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum"]

# exp() of more than this is refused by the clamp rather than overflowing; verl's bounds.
LOG_RATIO_BOUND = 20.0
K3_BOUND = 10.0
# The backend's own metrics, which add up over the parts of a batch.
COUNTS = ("num_targets", "num_computed_tokens")
ONE_BY_DEFAULT = ("importance_weights", "weights")


class Loss(Settings):
    """Subclass this for a loss in which a token's term depends on that token alone."""

    error_type = InputError
    name: ClassVar[str]

    aggregation: Aggregation = "token-mean"

    @property
    def required_fields(self) -> tuple[str, ...]:
        """The fields and columns that every sample must have."""
        return ()

    @property
    def batch_fields(self) -> tuple[str, ...]:
        return (*self.required_fields, *input_columns(self.required_outputs), *ONE_BY_DEFAULT)

    @property
    def required_outputs(self) -> tuple[str, ...]:
        """What the forward pass must give."""
        return ("logprobs",)

    @abstractmethod
    def token_terms(self, inputs: Mapping[str, "Tensor"]) -> tuple["Tensor", dict[str, "Tensor"]]:
        """Each token's loss, and each token's value of some metrics.

        `inputs` has the required outputs, the required fields and `importance_weights`, each with an entry
        per token. A metric whose name ends in `_loss` is aggregated as the loss is; any other is averaged
        over the tokens.
        """

    def totals(
        self, inputs: Mapping[str, "Tensor"], num_targets: int
    ) -> tuple["Tensor", dict[str, "Tensor"]]:
        """These tokens' share of the loss and of each metric, in a batch of `num_targets`."""
        weights = inputs["weights"]
        terms, metrics = self.token_terms(inputs)
        if terms.shape != weights.shape:
            raise LossError(
                f"The {self.name} loss gave terms of shape {tuple(terms.shape)} for {len(weights)} tokens. "
                "Return one term per token, and leave the reduction to aggregation."
            )
        if taken := sorted(metrics.keys() & {"loss", *COUNTS}):
            raise LossError(f"The {self.name} loss has metrics {taken}, which are taken. Rename them.")
        shares = {}
        for name, values in {"loss": terms, **metrics}.items():
            scale = weights if is_loss_metric(name) else 1 / num_targets
            shares[name] = (values.detach().double().expand_as(weights) * scale).sum()
        return (terms * weights).sum(), shares

    def batch(self, samples: Sequence[Sample]) -> Batch:
        """The samples with this loss's inputs, and its aggregation folded into `weights`."""
        names = self.batch_fields
        needed = [name for name in names if name in self.required_fields or name not in ONE_BY_DEFAULT]
        for index, sample in enumerate(samples):
            self._check_fields(index, sample, needed)
        fields = {name: at_targets(samples, name) for name in names}
        fields["weights"] *= self._aggregation_weights(samples)
        return Batch.of(samples, fields)

    def _check_fields(self, index: int, sample: Sample, needed: Sequence[str]) -> None:
        for name in needed:
            if sample.column(name) is None:
                where = f"{name}=" if name in TOKEN_FIELDS else f"columns={{{name!r}: ...}}"
                raise InputError(
                    f"The {self.name} loss needs {name}, and samples[{index}] has none. Set it with {where}."
                )
        trained = sample.loss_mask if sample.weights is None else sample.loss_mask & (sample.weights != 0)
        refuse_padded_logprobs(index, sample, needed, trained)

    def _aggregation_weights(self, samples: Sequence[Sample]) -> Floats:
        counts = np.array([np.count_nonzero(sample.loss_mask) for sample in samples], dtype=np.int64)
        counts = counts[counts > 0]
        divisors = {
            "token-mean": np.full_like(counts, counts.sum()),
            "token-sum": np.ones_like(counts),
            "seq-mean-token-mean": counts * len(counts),
            "seq-mean-token-sum": np.full_like(counts, len(counts)),
        }
        return np.repeat(1 / divisors[self.aggregation], counts).astype(np.float32)


def is_loss_metric(name: str) -> bool:
    return name == "loss" or name.endswith("_loss")


class CrossEntropyLoss(Loss):
    """Negative log-prob. With `token-sum` and `Sample.weights` it is any loss that is linear in log-probs."""

    name = "cross_entropy"

    def token_terms(self, inputs: Mapping[str, "Tensor"]) -> tuple["Tensor", dict[str, "Tensor"]]:
        return -inputs["logprobs"], {}


class LinearLoss(CrossEntropyLoss):
    """Carries another loss's derivative in its weights. Only its gradient means anything."""

    name = "linear"

    aggregation: Aggregation = "token-sum"


class LinearOutputsLoss(LinearLoss):
    """The same for a loss of other outputs, with the derivative in each as the field `<output>_slopes`."""

    name = "linear_outputs"

    outputs: tuple[str, ...] = ()

    def batch(self, samples: Sequence[Sample]) -> Batch:
        raise InputError(
            "The linear_outputs loss only carries a loss function's derivative to the backend. "
            "Pass the function itself."
        )

    @property
    def batch_fields(self) -> tuple[str, ...]:
        return "weights", *input_columns(self.outputs), *(f"{name}_slopes" for name in self.outputs)

    @property
    def required_outputs(self) -> tuple[str, ...]:
        return self.outputs

    def token_terms(self, inputs: Mapping[str, "Tensor"]) -> tuple["Tensor", dict[str, "Tensor"]]:
        products = (inputs[f"{name}_slopes"] * inputs[name] for name in self.outputs)
        first, *others = (each if each.ndim == 1 else each.sum(-1) for each in products)
        return sum(others, first), {}


class PPOLoss(Loss):
    """The clipped policy loss, plus `kl_coef` x KL to the reference, minus `entropy_coef` x entropy."""

    name = "ppo"

    clip_low: NonNegativeFloat = 0.2
    clip_high: NonNegativeFloat = 0.2
    dual_clip: Annotated[float, Field(gt=1)] | None = 3.0
    kl_coef: float = 0.0
    kl_estimator: Literal["k1", "k2", "k3", "abs"] = "k3"
    kl_k2_gradient: bool = False
    """Report `kl_estimator` but follow the gradient of k2, which is unbiased."""
    entropy_coef: float = 0.0
    report_entropy: bool = False

    @property
    def required_fields(self) -> tuple[str, ...]:
        return ("advantages", "old_logprobs", *(("ref_logprobs",) if self.kl_coef else ()))

    @property
    def needs_entropy(self) -> bool:
        return self.report_entropy or self.entropy_coef != 0

    @property
    def required_outputs(self) -> tuple[str, ...]:
        return ("logprobs", "entropy") if self.needs_entropy else ("logprobs",)

    def token_terms(self, inputs: Mapping[str, "Tensor"]) -> tuple["Tensor", dict[str, "Tensor"]]:
        loss, metrics = self._policy_terms(inputs)
        if self.kl_coef:
            metrics["kl_loss"] = self._kl_terms(inputs["logprobs"] - inputs["ref_logprobs"])
            loss = loss + self.kl_coef * metrics["kl_loss"]
        if self.needs_entropy:
            metrics["entropy_loss"] = inputs["entropy"]
        if self.entropy_coef:
            loss = loss - self.entropy_coef * inputs["entropy"]
        return loss, metrics

    def _policy_terms(self, inputs: Mapping[str, "Tensor"]) -> tuple["Tensor", dict[str, "Tensor"]]:
        advantages = inputs["advantages"]
        log_ratio = (inputs["logprobs"] - inputs["old_logprobs"]).clamp(-LOG_RATIO_BOUND, LOG_RATIO_BOUND)
        ratio = log_ratio.exp()
        # The pessimistic objective stops rewarding a ratio that has moved far enough in the advantage's
        # direction; the dual clip also bounds one that has moved far against a negative advantage.
        rising, falling = advantages > 0, advantages < 0
        ceiling = float("inf") if self.dual_clip is None else self.dual_clip
        bounded = ratio.clamp(max=1 + self.clip_high).where(rising, ratio.clamp(1 - self.clip_low, ceiling))
        loss = -advantages * bounded * inputs["importance_weights"]
        return loss, {
            "policy_loss": loss,
            "ratio": ratio,
            "approx_kl": -log_ratio,
            "clip_fraction": (rising & (bounded < ratio)) | (falling & (bounded > ratio)),
            "dual_clip_fraction": falling & (bounded < ratio),
        }

    def _kl_terms(self, log_ratio: "Tensor") -> "Tensor":
        k2 = log_ratio.square() / 2
        if self.kl_estimator == "k3":
            bounded = log_ratio.clamp(-LOG_RATIO_BOUND, LOG_RATIO_BOUND)
            estimate = ((-bounded).expm1() + bounded).clamp(max=K3_BOUND)
        else:
            estimate = {"k1": log_ratio, "k2": k2, "abs": log_ratio.abs()}[self.kl_estimator]
        return estimate.detach() + (k2 - k2.detach()) if self.kl_k2_gradient else estimate
