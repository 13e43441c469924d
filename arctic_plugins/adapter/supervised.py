"""Supervised training on the backend, as both frameworks' SFT trainers need it."""

import inspect
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from arctic_core import ArcticRLClientConfig, CrossEntropyLoss, InputError, Sample, create_arctic_rl_client
from arctic_plugins.adapter.placement import announce
from arctic_plugins.adapter.policy import Policy, TrainedModel
from arctic_plugins.adapter.remote_backend import refuse

# The frameworks' normalization is in the samples' weights.
WEIGHTED_SUM = CrossEntropyLoss(aggregation="token-sum")


def start_policy(config: ArcticRLClientConfig, block: Mapping[str, Any], resources: ExitStack) -> Policy:
    announce(config)
    client = resources.enter_context(create_arctic_rl_client(config))
    return Policy(client, merge_lora=bool(block.get("merge_lora")))


def refuse_images(has_images: object) -> None:
    if has_images:
        raise InputError(
            "The data has images or video, and SFT on the Arctic backend has no vision yet. Use text only."
        )


def refuse_vision_model(key: str, name: str) -> None:
    """For a check that reads no data. No setting says that a recipe has images, but its model's name does."""
    if re.search(r"(?i)(\b|_)(vl|vision|llava)(\b|_)|vlm", Path(name).name):
        refuse([f"training on vision, which {key}={name} suggests (a run on text alone does start)"])


def refuse_replaced_method(trainer_class: type, ours: type, name: str) -> None:
    """A user's override that never calls ours would start the framework's own workers."""
    for kind in trainer_class.__mro__[: trainer_class.__mro__.index(ours)]:
        if name in vars(kind) and not re.search(rf"\.{name}\(", inspect.getsource(vars(kind)[name])):
            refuse([f"{kind.__name__}.{name} (call super() in it: the backend does that work)"])


def weighted_samples(rows: Iterable[Tensor], weights: Iterable[Tensor]) -> list[Sample]:
    """Entry `i` of a row's weights is about its token `i`. Nothing predicts a row's first token."""
    samples = []
    for row, own in zip(rows, weights, strict=True):
        mask = own != 0
        mask[:1] = False
        samples.append(Sample(row, mask, weights=own.float()))
    return samples


def _with_targets(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.loss_mask.any()]


def backward(model: TrainedModel, samples: Sequence[Sample]) -> float:
    """Adds the gradient of the weighted cross-entropy, and returns that loss."""
    return model.client.fwd_bwd(_with_targets(samples), WEIGHTED_SUM).result().loss


def evaluate(model: TrainedModel, samples: Sequence[Sample]) -> float:
    """The loss that `backward` would return."""
    rows = _with_targets(samples)
    logprobs = model.client.fwd_no_grad(rows).result().logprobs
    return -math.fsum(np.dot(own, np.asarray(row.weights)) for own, row in zip(logprobs, rows, strict=True))
