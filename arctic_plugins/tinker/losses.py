"""Tinker's data and losses. Entry `i` of a datum's arrays is about the token after input token `i`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry
from skyrl.train.config import AlgorithmConfig
from torch import Tensor

from arctic_core import ArcticRLClientConfig, InputError, Prompt, UnsupportedError
from arctic_plugins.tinker.inputs import read_input

CLIP = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}
# Each loss's settings, with Tinker's defaults, or SkyRL's for the two that it adds.
SETTINGS: dict[str, dict[str, float]] = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": CLIP,
    "cispo": {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0},
    "gspo": CLIP,
    "dppo": {"delta_low": 0.2, "delta_high": 0.2},
}


@dataclass(frozen=True)
class Datum:
    inputs: Prompt
    targets: NDArray[np.int64]
    """[inputs], or for `cross_entropy` also [inputs, K], as the other arrays then are."""
    weights: Tensor
    advantages: Tensor
    sampled_logprobs: Tensor

    @classmethod
    def read(cls, batch: Any, index: int, config: ArcticRLClientConfig) -> "Datum":
        inputs, targets = read_input(batch.all_model_inputs[index], config), batch.all_targets[index]
        arrays = {"target_tokens": targets, "weights": batch.all_token_weights[index]}
        if batch.all_loss_fns[index] != "cross_entropy":
            arrays |= {
                "advantages": batch.all_advantages[index],
                "logprobs": batch.all_sampling_logprobs[index],
            }
        # SkyRL's server flattens every array, so only the length shows K targets for each input.
        per_input = len(targets) // max(1, len(inputs)) if len(arrays) == 2 else 1
        shape = (len(inputs), per_input) if per_input > 1 else (len(inputs),)
        for name, values in arrays.items():
            if len(values) != math.prod(shape) or not inputs:
                raise InputError(f"A datum has {len(inputs)} input tokens and {len(values)} {name}.")
        if any(batch.all_rollout_logprobs[index]):
            raise UnsupportedError("rollout_logprobs has no effect here. Give the sampler's as logprobs.")
        if (whole := np.array(targets, np.int64)).tolist() != targets:
            raise InputError("target_tokens must be token ids, and some are fractions.")
        weights, advantages, logprobs = (
            torch.tensor(arrays.get(name, [1.0] * len(targets)), dtype=torch.float32).view(shape)
            for name in ("weights", "advantages", "logprobs")
        )
        return cls(inputs, whole.reshape(shape), weights, advantages, logprobs)


def loss_settings(name: str, given: Mapping[str, float] | None) -> dict[str, float]:
    if name not in SETTINGS:
        raise UnsupportedError(f"loss_fn={name!r} is not one of {', '.join(SETTINGS)}.")
    if unknown := sorted(set(given or ()) - set(SETTINGS[name])):
        raise InputError(f"The {name} loss has no {', '.join(unknown)}; it has {sorted(SETTINGS[name])}.")
    settings = SETTINGS[name] | dict(given or {})
    if not settings.get("clip_low_threshold", 0) <= settings.get("clip_high_threshold", 0):
        raise InputError(f"The {name} loss has {settings}. These bound the ratio, so make low the smaller.")
    return settings


def token_losses(name: str, settings: Mapping[str, float], datum: Datum, logprobs: Tensor) -> Tensor:
    """Tinker sums these over all tokens."""
    if name == "cross_entropy":
        return -datum.weights * logprobs
    if name in ("gspo", "dppo"):
        return _skyrl_loss(name, settings, datum, logprobs)
    # Where a token does not count, its sampled log-prob is a filler that could overflow the ratio.
    ratio = (logprobs - datum.sampled_logprobs).where(datum.weights * datum.advantages != 0, 0).exp()
    objective = ratio * datum.advantages
    if name != "importance_sampling":
        low, high = settings["clip_low_threshold"], settings["clip_high_threshold"]
        clipped = ratio.clamp(low, high) * datum.advantages
        objective = objective.minimum(clipped) if name == "ppo" else clipped.detach() * logprobs
    return -datum.weights * objective


def _skyrl_loss(name: str, settings: Mapping[str, float], datum: Datum, logprobs: Tensor) -> Tensor:
    """SkyRL's additions to Tinker's losses."""
    config = AlgorithmConfig(policy_loss_type=name, loss_reduction="sequence_mean")
    if name == "dppo":
        config.dppo.delta_low, config.dppo.delta_high = settings["delta_low"], settings["delta_high"]
    else:
        config.eps_clip_low = 1 - settings["clip_low_threshold"]
        config.eps_clip_high = settings["clip_high_threshold"] - 1
    # A prompt's tokens have neither an advantage nor a log-prob, and must stay out of gspo's mean.
    mask = datum.weights * ((datum.advantages != 0) | (datum.sampled_logprobs != 0))
    advantages = datum.advantages.clone().requires_grad_()
    columns = [row[None] for row in (logprobs, datum.sampled_logprobs, advantages)]
    total, _ = PolicyLossRegistry.get(name)(*columns, config=config, loss_mask=mask[None])
    # SkyRL gives only the total. Each token's term is proportional to its advantage, which recovers it.
    return datum.advantages * torch.autograd.grad(total, advantages, create_graph=True)[0]
