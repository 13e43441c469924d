"""Converts between verl's jagged tensors and `Sample`s.

verl's per-token inputs cover the response only. Its model outputs cover the whole row and are shifted:
slot `i` is about token `i + 1`.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu

from arctic_core import Image, Sample
from arctic_plugins.adapter.policy import samples_from_tails
from arctic_plugins.verl import images


def to_samples(
    data: TensorDict, mask: Sequence[Tensor], fields: Mapping[str, Sequence[Tensor]]
) -> list[Sample]:
    """`mask` and each of `fields` hold one response-long tensor per row."""
    return samples_from_tails(data["input_ids"].unbind(), _images(data), loss_mask=mask, **fields)


def _images(data: TensorDict) -> list[list[Image]]:
    inputs = tu.get(data, "multi_modal_inputs")
    return images.of_rows(inputs if isinstance(inputs, list) else [inputs] * len(data))


def in_repeatable_order(data: TensorDict) -> TensorDict:
    """verl lists rows as they finished, which differs between runs and scatters groups over mini-batches."""

    def digest(tokens: Tensor) -> bytes:
        return hashlib.blake2b(tokens.numpy().tobytes()).digest()

    rows = zip(data["prompts"].unbind(), data["responses"].unbind(), _images(data), strict=True)
    # The images that come later are a rollout's own, and must not set it apart from its group.
    keys = [
        (digest(prompt), [each.key for each in own[:1]], digest(response), [each.key for each in own])
        for prompt, response, own in rows
    ]
    return tu.index_select_tensor_dict(data, sorted(range(len(keys)), key=keys.__getitem__))


def response_samples(data: TensorDict) -> list[Sample]:
    """Samples that score every response token, as verl's own engines do."""
    return to_samples(data, [torch.ones(len(row)) for row in data["responses"].unbind()], {})


def to_model_output(rows: Sequence[Any]) -> Tensor:
    """Token-aligned arrays or tensors as one of verl's model outputs. Gradients pass through."""
    shifted = [torch.as_tensor(row).roll(-1, 0) for row in rows]
    return torch.nested.as_nested_tensor(shifted, layout=torch.jagged)
