"""Any other loss: the caller's own function, run here, whose derivative becomes a linear loss."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from arctic_core.api.batch import Batch
from arctic_core.api.losses import CrossEntropyLoss, LinearLoss, LinearOutputsLoss, Loss
from arctic_core.api.outputs import input_columns
from arctic_core.api.results import LossResult
from arctic_core.api.samples import LOGPROB_FIELDS, Columns, Floats, Sample, refuse_padded_logprobs
from arctic_core.errors import LossError, UnsupportedError

if TYPE_CHECKING:
    from torch import Tensor

LossFunction = Callable[..., "Tensor | tuple[Tensor, Mapping[str, Any]]"]
"""Takes the samples, and then each output that was asked for, as a list with a tensor per sample."""

LINEAR_LOSS = LinearLoss()


def linearize(
    function: LossFunction, samples: Sequence[Sample], outputs: Mapping[str, Sequence[Floats]]
) -> tuple[LossResult, Batch, Loss]:
    """The function's value at `outputs`, and a batch and linear loss with the same gradient."""
    batch = Batch.for_outputs(samples, outputs)
    try:
        result, slopes = _differentiate(function, samples, outputs)
        every_slope = np.column_stack(list(slopes.values()))
        if (broken := np.flatnonzero(batch.loss_mask & ~np.isfinite(every_slope).all(1))).size:
            row = np.searchsorted(batch.offsets, broken[0], side="right") - 1
            raise FloatingPointError(f"its gradient in samples[{row}] is {every_slope[broken[0]].sum()}.")
    except Exception as error:
        raise LossError(
            f"The loss function {getattr(function, '__name__', function)!r} failed: "
            f"{type(error).__name__}: {error} It must map (samples, {', '.join(outputs)}) to a scalar "
            "torch tensor with a finite gradient, or to that and a dict of metrics."
        ) from error
    # Rows without a gradient, such as a group of equal rewards, then cost the backend nothing.
    mask = batch.loss_mask & every_slope.any(1)
    for index, (sample, trained) in enumerate(zip(samples, batch.rows(mask), strict=True)):
        refuse_padded_logprobs(index, sample, LOGPROB_FIELDS, trained)
    fields = {name: column[mask[batch.loss_mask]] for name, column in batch.fields.items()}
    narrowed = replace(batch, loss_mask=mask, fields=fields)
    return result, *_linear(narrowed, {name: column[mask] for name, column in slopes.items()})


def _linear(batch: Batch, slopes: Columns) -> tuple[Batch, Loss]:
    """Where only the log-probs matter, the loss is one that every backend has."""
    ones = np.ones(batch.num_targets, np.float32)
    if [name for name, column in slopes.items() if name == "logprobs" or column.any()] == ["logprobs"]:
        fields = {"weights": -slopes["logprobs"], "importance_weights": ones}
        return replace(batch, fields=fields), LINEAR_LOSS
    fields = {f"{name}_slopes": column for name, column in slopes.items()} | {"weights": ones}
    fields |= {name: batch.fields[name] for name in input_columns(slopes)}
    return replace(batch, fields=fields), LinearOutputsLoss(outputs=tuple(slopes))


def _differentiate(
    function: LossFunction, samples: Sequence[Sample], outputs: Mapping[str, Sequence[Floats]]
) -> tuple[LossResult, Columns]:
    """Each output's slopes have an entry per token of the batch."""
    import torch

    leaves = [[torch.tensor(row, requires_grad=True) for row in column] for column in outputs.values()]
    output = function(samples, *leaves)
    loss, metrics = output if isinstance(output, tuple) else (output, {})
    slopes = torch.autograd.grad(loss, [leaf for column in leaves for leaf in column], materialize_grads=True)
    numbers = {name: torch.as_tensor(value, dtype=torch.float64).item() for name, value in metrics.items()}
    by_output = {
        name: torch.cat(slopes[index * len(samples) : (index + 1) * len(samples)]).numpy()
        for index, name in enumerate(outputs)
    }
    return LossResult(loss.item(), numbers), by_output


def linearize_terms(loss: Loss, batch: Batch, outputs: Columns) -> tuple[LossResult, Batch, Loss]:
    """The same for a `Loss` that a backend cannot run, given the outputs at the batch's targets."""
    if type(loss) is CrossEntropyLoss:  # linear already, so the base install can do it
        weights = batch.fields["weights"]
        return LossResult(-float(weights.astype(np.float64) @ outputs["logprobs"]), {}), batch, LINEAR_LOSS
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(
            f"The backend cannot run {loss!r}, so it runs here, which needs torch. Install it."
        )
    import torch

    leaves = {name: torch.tensor(values, requires_grad=True) for name, values in outputs.items()}
    inputs = {name: torch.tensor(values) for name, values in batch.fields.items()}
    total, shares = loss.totals(inputs | leaves, batch.num_targets)
    gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
    slopes = {name: gradient.numpy() for name, gradient in zip(leaves, gradients, strict=True)}
    metrics = {name: float(share) for name, share in shares.items()}
    return LossResult(metrics.pop("loss"), metrics), *_linear(batch, slopes)
