"""Inputs that four of verl's advantage estimators need and its V1 trainer does not gather.

The estimators themselves stay verl's: each is registered again, under another name, with those inputs bound.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import transfer_queue as tq
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from arctic_core import ArcticRLClient, ConfigError
from arctic_plugins.verl.settings import TOKEN_BASELINES
from arctic_plugins.verl.tensors import response_samples

BOUND_NAME = "arctic_bound"


def read(batch: Any, *fields: str) -> Any:
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))


def _padded(rows: Any) -> Tensor:
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)


def _gdpo_inputs(batch: Any, config: Any) -> dict[str, Any]:
    data = read(batch, "responses", "extra_fields")
    scores = [extra.get("reward_extra_info", {}) for extra in data["extra_fields"]]
    is_padding = [tag.get("is_padding", False) for tag in batch.tags]
    try:
        parts = {
            key: np.array([0 if skip else row[key] for row, skip in zip(scores, is_padding, strict=True)])
            for key in config.algorithm.gdpo_reward_keys
        }
    except KeyError as error:
        raise ConfigError(f"The reward function returns no {error}, which gdpo_reward_keys lists.") from None
    real = _padded(map(torch.ones_like, data["responses"].unbind()))
    return {"non_tensor_batch": parts, "batch": {"prompts": real[:, :0], "attention_mask": real}}


def _token_baseline_inputs(batch: Any, config: Any, client: ArcticRLClient) -> dict[str, Any]:
    """At half the temperature a token's probability is `p ** 2 / sum(p ** 2)`, which gives that sum."""
    data = read(batch, "input_ids", "responses", "old_log_probs")
    sharper = client.fwd_no_grad(
        response_samples(data), config.actor_rollout_ref.rollout.temperature / 2
    ).result()
    pairs = zip(data["old_log_probs"].unbind(), sharper.logprobs, strict=True)
    sums = [(2 * old - torch.from_numpy(row[len(row) - len(old) :])).exp() for old, row in pairs]
    return {"sum_pi_squared": _padded(sums), "old_log_probs": _padded(data["old_log_probs"].unbind())}


def _with_importance_weights(estimator: Any, batch: Any, config: Any, inputs: dict[str, Any]) -> Any:
    correction = config.algorithm.rollout_correction
    if correction.rollout_is:
        data = read(batch, "rollout_log_probs", "response_mask")
        weights: Any
        weights, *_ = compute_rollout_correction_and_rejection_mask(
            inputs["old_log_probs"],
            _padded(data["rollout_log_probs"].unbind()),
            _padded(data["response_mask"].unbind()),
            **{
                key: correction[key]
                for key in ("rollout_is", "rollout_is_threshold", "rollout_is_batch_normalize")
            },
        )
        inputs["rollout_is_weights"] = weights.batch["rollout_is_weights"]
    return partial(estimator, **inputs)


def bind(batch: Any, config: Any, client: ArcticRLClient, greedy_rewards: Mapping[str, float]) -> str:
    """The name under which verl finds the run's estimator, complete for this batch."""
    name: str = config.algorithm.adv_estimator
    estimator = ADV_ESTIMATOR_REGISTRY[name]
    if name == "gdpo":
        bound = partial(estimator, **_gdpo_inputs(batch, config))
    elif name == "remax":
        # Padding rows have none.
        baselines = [greedy_rewards.get(uid, 0.0) for uid in read(batch, "uid")["uid"]]
        bound = partial(estimator, reward_baselines=torch.tensor(baselines))
    elif name in TOKEN_BASELINES:
        bound = _with_importance_weights(
            estimator, batch, config, _token_baseline_inputs(batch, config, client)
        )
    else:
        return name
    ADV_ESTIMATOR_REGISTRY[BOUND_NAME] = bound
    return BOUND_NAME
