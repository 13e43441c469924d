"""Log-probs and gradients for any `target_tokens`.

The client scores a token that follows its prefix. A target that is not the next input token therefore gets
a row of its own, a *branch*: the inputs up to its position, and then the target. The backend computes the
prefix that branches share once.

Where the next input token is an image's, no target has a log-prob. It gets the 0 of its row's first token.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arctic_core import ArcticRLClient, Image, InputError, Sample, UnsupportedError
from arctic_plugins.tinker.losses import Datum

# Branches go in calls of about this many tokens, because their total grows with the square of a length.
TOKENS_PER_CALL = 1 << 22
# A backend that shares no prefixes computes all of those tokens.
MAX_UNSHARED_GROWTH, MIN_UNSHARED_LIMIT = 32, 1 << 20


class _Branch(NamedTuple):
    prefix: NDArray[np.int64]
    images: Sequence[Image]
    target: int

    def sample(self) -> Sample:
        mask = np.arange(len(self.prefix) + 1) == len(self.prefix)
        return Sample(np.append(self.prefix, self.target), mask, images=self.images)


class Targets:
    """Each distinct score has a number: first those of the rows' own tokens, then the branches'."""

    def __init__(self, client: ArcticRLClient, data: Sequence[Datum]) -> None:
        self._client = client
        self._rows: list[Sample] = []
        self._branches: list[_Branch] = []
        self._numbers: list[NDArray[np.int64]] = []
        self._offsets = np.cumsum([0, *(len(each.inputs) + 1 for each in data)])
        self._nodes: dict[tuple[int, int], int] = {}
        self._branch_numbers: dict[tuple[int, int], int] = {}
        for each, offset in zip(data, self._offsets, strict=False):
            self._add(each, offset)
        self._check_size()

    def _add(self, datum: Datum, offset: int) -> None:
        targets = datum.targets.reshape(len(datum.inputs), -1)
        vocab_size = self._client.capabilities.vocab_size
        if (outside := targets[(targets < 0) | (targets >= vocab_size)]).size:
            raise InputError(
                f"target_tokens has {outside[0]}, outside the model's vocabulary (0 to {vocab_size - 1}). "
                "Give a real token, with a weight of 0 if it is not to be trained on."
            )
        images, keyed_ids = datum.inputs.images, datum.inputs.keyed_ids
        row, in_image = np.append(datum.inputs.token_ids, targets[-1, 0]), np.append(keyed_ids < 0, False)
        image_ends = np.flatnonzero(in_image)[
            np.cumsum([len(each.token_ids) for each in images], dtype=int) - 1
        ]
        follows = (targets == row[1:, None]) & ~in_image[1:, None]
        self._rows.append(Sample(row, np.append(False, follows.any(1)), images=images))
        numbers = np.where(follows, offset + np.arange(1, len(row))[:, None], offset)
        # A group's data repeat one prompt and its targets, so prefixes are numbered as the nodes of a tree.
        node, depth = -1, 0
        for position, column in np.argwhere(~follows & ~in_image[1:, None]).tolist():
            for token in keyed_ids[depth : position + 1].tolist():
                node = self._nodes.setdefault((node, token), len(self._nodes))
            depth, target = position + 1, int(targets[position, column])
            if (node, target) not in self._branch_numbers:
                self._branch_numbers[node, target] = self._offsets[-1] + len(self._branches)
                self._branches.append(
                    _Branch(row[:depth], images[: np.count_nonzero(image_ends < depth)], target)
                )
            numbers[position, column] = self._branch_numbers[node, target]
        self._numbers.append(numbers.reshape(datum.targets.shape))

    def _check_size(self) -> None:
        size = sum(len(branch.prefix) for branch in self._branches)
        limit = max(MIN_UNSHARED_LIMIT, MAX_UNSHARED_GROWTH * int(self._offsets[-1]))
        if size > limit and not self._client.capabilities.shares_prompts:
            raise UnsupportedError(
                f"{len(self._branches)} target_tokens are not the next input token. This backend shares no "
                f"prefixes, so they would take {size} tokens, over the limit of {limit}. Fill a prompt's "
                "targets with its own next tokens, or send fewer data at a time."
            )

    def _branch_calls(self, chosen: Sequence[int]) -> Iterator[tuple[NDArray[np.int64], list[Sample]]]:
        ends = np.cumsum([len(self._branches[index].prefix) for index in chosen], dtype=np.int64)
        cuts = np.flatnonzero(np.diff(ends // TOKENS_PER_CALL)) + 1
        for part in np.split(np.asarray(chosen, np.int64), cuts):
            if len(part):
                yield part, [self._branches[index].sample() for index in part]

    def logprobs(self) -> list[Tensor]:
        """For each datum, in the shape of its targets. `backward` takes a loss that is made from these."""
        scores = [np.concatenate(self._client.fwd_no_grad(self._rows).result().logprobs)]
        for _, samples in self._branch_calls(range(len(self._branches))):
            scores.append(np.array([row[-1] for row in self._client.fwd_no_grad(samples).result().logprobs]))
        self._scores = torch.tensor(np.concatenate(scores), requires_grad=True)
        picked = self._scores[torch.from_numpy(np.concatenate([each.ravel() for each in self._numbers]))]
        parts = picked.split([each.size for each in self._numbers])
        return [part.view(each.shape) for part, each in zip(parts, self._numbers, strict=True)]

    def backward(self, loss: Tensor) -> None:
        """The linear loss with these weights has the same gradient."""
        weights = -torch.autograd.grad(loss, self._scores)[0].numpy()
        if not np.isfinite(weights).all():
            raise InputError("The loss's gradient is not finite. Check the weights, advantages and logprobs.")
        if weights[self._offsets[:-1]].any():
            raise InputError("An image's tokens have no log-probs. Give them a weight or an advantage of 0.")
        own = [weights[start:end] for start, end in pairwise(self._offsets)]
        self._accumulate(self._rows, own)
        of_branches = weights[self._offsets[-1] :]
        for part, samples in self._branch_calls(np.flatnonzero(of_branches).tolist()):
            pairs = zip(samples, of_branches[part], strict=True)
            self._accumulate(samples, [sample.loss_mask * weight for sample, weight in pairs])

    def _accumulate(self, samples: Sequence[Sample], weights: Sequence[Any]) -> None:
        weighted = [
            Sample(sample.token_ids, own != 0, weights=own, images=sample.images)
            for sample, own in zip(samples, weights, strict=True)
        ]
        self._client.fwd_bwd(weighted, "linear").result()
