"""Converts between the batches of SkyRL's SFT collators and `Sample`s.

A row is one example, padded on the left, or a bin of several with padding between them. Either way the loss
mask covers the last columns, without a shift, and holds the loss's normalization.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from arctic_core import Sample
from arctic_plugins.adapter import supervised


def to_samples(batch: Any, weights: Tensor) -> list[Sample]:
    supervised.refuse_images(batch.get("pixel_values") is not None)
    is_real, bins = batch["attention_mask"].bool(), batch.get("sub_seq_lengths")
    lengths = (is_real.sum(1) if bins is None else torch.cat(list(bins))).tolist()
    whole = torch.nn.functional.pad(weights, (is_real.shape[1] - weights.shape[1], 0))
    return supervised.weighted_samples(
        batch["sequences"][is_real].split(lengths), whole[is_real].split(lengths)
    )


def to_columns(batch: Any, logprobs: Sequence[Any]) -> Tensor:
    """The samples' log-probs, in the shape of the loss mask."""
    whole = torch.zeros(batch["sequences"].shape)
    whole[batch["attention_mask"].bool()] = torch.cat([torch.as_tensor(row) for row in logprobs])
    return whole[:, -batch.metadata["response_length"] :]
