"""Tinker's data and losses. Entry `i` of a datum's arrays is about the token after input token `i`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry
from skyrl.train.config import AlgorithmConfig
from torch import Tensor

from arctic_core import InputError, Sample, UnsupportedError

CLIP = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}
# Each loss's settings, with SkyRL's defaults.
SETTINGS: dict[str, dict[str, float]] = {
    "cross_entropy": {},
    "importance_sampling": {},
    "ppo": CLIP,
    "cispo": CLIP,
    "gspo": CLIP,
    "dppo": {"delta_low": 0.2, "delta_high": 0.2},
}


def token_ids(model_input: Any) -> list[int]:
    if any(chunk.type != "encoded_text" for chunk in model_input.chunks):
        raise UnsupportedError("The input has an image, and the Arctic backend takes text only.")
    return [token for chunk in model_input.chunks for token in chunk.tokens]


@dataclass(frozen=True)
class Datum:
    sample: Sample
    weights: Tensor
    advantages: Tensor
    sampled_logprobs: Tensor

    @classmethod
    def read(cls, batch: Any, index: int) -> "Datum":
        inputs, targets = token_ids(batch.all_model_inputs[index]), batch.all_targets[index]
        arrays = {"target_tokens": targets, "weights": batch.all_token_weights[index]}
        if batch.all_loss_fns[index] != "cross_entropy":
            arrays |= {
                "advantages": batch.all_advantages[index],
                "logprobs": batch.all_sampling_logprobs[index],
            }
        for name, values in arrays.items():
            if len(values) != len(inputs) or not inputs:
                raise InputError(f"A datum has {len(inputs)} input tokens and {len(values)} {name}.")
        if any(batch.all_rollout_logprobs[index]):
            raise UnsupportedError("rollout_logprobs has no effect here. Give the sampler's as logprobs.")
        weights, advantages, logprobs = (
            torch.tensor(arrays.get(name, [1.0] * len(inputs)), dtype=torch.float32)
            for name in ("weights", "advantages", "logprobs")
        )
        # Recipes fill the prompt's targets with any token, and give them no weight or no advantage.
        row = [*inputs, targets[-1]]
        follows = np.equal(targets, row[1:])
        if (weights * advantages)[~follows].any():
            raise UnsupportedError("Wherever it has weight, target_tokens[i] must be the next input token.")
        return cls(Sample(row, [False, *follows]), weights, advantages, logprobs)


def loss_settings(name: str, given: Mapping[str, float] | None) -> dict[str, float]:
    if name not in SETTINGS:
        raise UnsupportedError(f"loss_fn={name!r} is not one of {', '.join(SETTINGS)}.")
    if unknown := sorted(set(given or ()) - set(SETTINGS[name])):
        raise InputError(f"The {name} loss has no {', '.join(unknown)}; it has {sorted(SETTINGS[name])}.")
    return SETTINGS[name] | dict(given or {})


def token_losses(name: str, settings: Mapping[str, float], datum: Datum, logprobs: Tensor) -> Tensor:
    """Tinker sums these over all tokens."""
    if name == "cross_entropy":
        return -datum.weights * logprobs
    if name in ("gspo", "dppo"):
        return _skyrl_loss(name, settings, datum, logprobs)
    # Without an advantage, a token's sampled log-prob is a filler that could overflow the ratio.
    ratio = (logprobs - datum.sampled_logprobs).where(datum.advantages != 0, 0).exp()
    objective = ratio * datum.advantages
    if name != "importance_sampling":
        clipped = (
            ratio.clamp(settings["clip_low_threshold"], settings["clip_high_threshold"]) * datum.advantages
        )
        objective = objective.minimum(clipped) if name == "ppo" else clipped.detach() * logprobs
    return -datum.weights * objective


def _skyrl_loss(name: str, settings: Mapping[str, float], datum: Datum, logprobs: Tensor) -> Tensor:
    """SkyRL's additions to Tinker's losses. They give only a total, which goes on the last token."""
    config = AlgorithmConfig(policy_loss_type=name, loss_reduction="sequence_mean")
    if name == "dppo":
        config.dppo.delta_low, config.dppo.delta_high = settings["delta_low"], settings["delta_high"]
    else:
        config.eps_clip_low = 1 - settings["clip_low_threshold"]
        config.eps_clip_high = settings["clip_high_threshold"] - 1
    columns: Sequence[Tensor] = [row[None] for row in (logprobs, datum.sampled_logprobs, datum.advantages)]
    mask = datum.weights * (datum.advantages != 0)
    total, _ = PolicyLossRegistry.get(name)(*columns, config=config, loss_mask=mask[None])
    return torch.nn.functional.pad(total[None], (len(logprobs) - 1, 0))
