"""Converts between SkyRL's padded tensors and `Sample`s.

Rows are padded on the left, and the per-token tensors cover their last columns, without a shift.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from arctic_core import Sample
from arctic_plugins.adapter.policy import samples_from_tails
from arctic_plugins.skyrl import images


def response_samples(batch: Any) -> list[Sample]:
    """Samples that score every response token, because a loss may read outside its mask."""
    rows = [ids[real.bool()] for ids, real in zip(batch["sequences"], batch["attention_mask"], strict=True)]
    masks = [mask[-len(row) :] for mask, row in zip(batch["response_mask"], rows, strict=True)]
    return samples_from_tails(rows, images.of_batch(batch), loss_mask=masks)


def to_columns(rows: Sequence[Any], width: int) -> Tensor:
    """Token-aligned arrays or tensors as [rows, width]. Gradients pass through."""
    tails = [torch.as_tensor(row)[-width:] for row in rows]
    return torch.stack([torch.nn.functional.pad(tail, (width - len(tail), 0)) for tail in tails])
