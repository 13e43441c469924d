"""Any other loss: the caller's own function, run here, whose derivative becomes a linear loss."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from arctic_core.batch import Batch
from arctic_core.errors import LossError, UnsupportedError
from arctic_core.losses import CrossEntropyLoss, LinearLoss, Loss
from arctic_core.results import LossResult
from arctic_core.samples import Floats, Sample

if TYPE_CHECKING:
    from torch import Tensor

LossFunction = Callable[[Sequence[Sample], list["Tensor"]], "Tensor | tuple[Tensor, Mapping[str, Any]]"]

LINEAR_LOSS = LinearLoss()


def linearize(
    function: LossFunction, samples: Sequence[Sample], logprobs: Sequence[Floats]
) -> tuple[LossResult, Batch]:
    """The function's value, and the batch whose `LINEAR_LOSS` has the same gradient."""
    try:
        result, slopes = _differentiate(function, samples, logprobs)
        linear = [
            Sample(sample.token_ids, sample.loss_mask, weights=-slope)
            for sample, slope in zip(samples, slopes, strict=True)
        ]
    except Exception as error:
        raise LossError(
            f"The loss function {getattr(function, '__name__', function)!r} failed: "
            f"{type(error).__name__}: {error} It must map (samples, logprobs) to a scalar torch tensor "
            "with a finite gradient in the log-probs, or to that and a dict of metrics."
        ) from error
    return result, LINEAR_LOSS.batch(linear)


def _differentiate(
    function: LossFunction, samples: Sequence[Sample], logprobs: Sequence[Floats]
) -> tuple[LossResult, list[Floats]]:
    import torch

    leaves = [torch.tensor(row, requires_grad=True) for row in logprobs]
    output = function(samples, leaves)
    loss, metrics = output if isinstance(output, tuple) else (output, {})
    slopes = torch.autograd.grad(loss, leaves, materialize_grads=True)
    numbers = {name: torch.as_tensor(value, dtype=torch.float64).item() for name, value in metrics.items()}
    return LossResult(loss.item(), numbers), [np.asarray(slope.numpy(), np.float32) for slope in slopes]


def linearize_terms(loss: Loss, batch: Batch, logprobs: Floats) -> tuple[LossResult, Batch]:
    """The same for a `Loss` that a backend cannot run, given the log-probs of the batch's targets."""
    if type(loss) is CrossEntropyLoss:  # linear already, so the base install can do it
        weights = batch.fields["weights"]
        return LossResult(-float(weights.astype(np.float64) @ logprobs), {}), batch
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(
            f"The backend cannot run {loss!r}, so it runs here, which needs torch. Install it."
        )
    import torch

    leaf = torch.tensor(logprobs, requires_grad=True)
    inputs = {name: torch.tensor(values) for name, values in batch.fields.items()}
    total, shares = loss.totals(inputs | {"logprobs": leaf}, batch.num_targets)
    (slopes,) = torch.autograd.grad(total, leaf)
    metrics = {name: float(share) for name, share in shares.items()}
    fields = {"weights": -slopes.numpy(), "importance_weights": np.ones_like(logprobs)}
    return LossResult(metrics.pop("loss"), metrics), replace(batch, fields=fields)
