"""Any other loss: the caller's own function, run here, whose derivative becomes a linear loss."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from arctic_core.batch import Batch
from arctic_core.errors import LossError
from arctic_core.losses import CrossEntropyLoss
from arctic_core.results import LossResult
from arctic_core.samples import Floats, Sample

if TYPE_CHECKING:
    from torch import Tensor

LossFunction = Callable[[Sequence[Sample], list["Tensor"]], "Tensor | tuple[Tensor, Mapping[str, Any]]"]

LINEAR_LOSS = CrossEntropyLoss(aggregation="token-sum")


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
