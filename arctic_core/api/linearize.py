"""Any other loss: the caller's own function, run here, whose derivative becomes a linear loss."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from arctic_core.api.batch import Batch
from arctic_core.api.losses import CrossEntropyLoss, LinearEntropyLoss, LinearLoss, Loss
from arctic_core.api.results import LossResult
from arctic_core.api.samples import LOGPROB_FIELDS, Floats, Sample, refuse_padded_logprobs
from arctic_core.errors import LossError, UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor

LossFunction = Callable[..., "Tensor | tuple[Tensor, Mapping[str, Any]]"]
"""Takes the samples, a list of their log-probs and, if asked for, a list of their entropies."""

LINEAR_LOSS = LinearLoss()


def linearize(
    function: LossFunction, samples: Sequence[Sample], columns: Sequence[Sequence[Floats]]
) -> tuple[LossResult, Batch, Loss]:
    """The function's value at `columns`, and a batch and linear loss with the same gradient."""
    batch = Batch.of(samples)
    try:
        result, slopes = _differentiate(function, samples, columns)
        if (broken := np.flatnonzero(batch.loss_mask & ~np.isfinite(slopes).all(0))).size:
            row = np.searchsorted(batch.offsets, broken[0], side="right") - 1
            raise FloatingPointError(f"its gradient in samples[{row}] is {slopes[:, broken[0]].sum()}.")
    except Exception as error:
        raise LossError(
            f"The loss function {getattr(function, '__name__', function)!r} failed: "
            f"{type(error).__name__}: {error} It must map (samples, logprobs) to a scalar torch tensor "
            "with a finite gradient in the log-probs, or to that and a dict of metrics."
        ) from error
    # Rows without a gradient, such as a group of equal rewards, then cost the backend nothing.
    mask = batch.loss_mask & slopes.any(0)
    for index, (sample, trained) in enumerate(zip(samples, batch.rows(mask), strict=True)):
        refuse_padded_logprobs(index, sample, LOGPROB_FIELDS, trained)
    of_logprobs, *of_entropies = slopes[:, mask]
    ones = np.ones_like(of_logprobs)
    if np.any(of_entropies):
        fields = {"weights": ones, "logprob_slopes": of_logprobs, "entropy_slopes": of_entropies[0]}
        return result, replace(batch, loss_mask=mask, fields=fields), LinearEntropyLoss()
    fields = {"weights": -of_logprobs, "importance_weights": ones}
    return result, replace(batch, loss_mask=mask, fields=fields), LINEAR_LOSS


def _differentiate(
    function: LossFunction, samples: Sequence[Sample], columns: Sequence[Sequence[Floats]]
) -> tuple[LossResult, Floats]:
    """The slopes are [columns, tokens]."""
    import torch

    leaves = [[torch.tensor(row, requires_grad=True) for row in column] for column in columns]
    output = function(samples, *leaves)
    loss, metrics = output if isinstance(output, tuple) else (output, {})
    slopes = torch.autograd.grad(loss, [leaf for column in leaves for leaf in column], materialize_grads=True)
    numbers = {name: torch.as_tensor(value, dtype=torch.float64).item() for name, value in metrics.items()}
    return LossResult(loss.item(), numbers), torch.cat(slopes).view(len(columns), -1).numpy()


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
