"""Inputs that four of verl's advantage estimators need and its V1 trainer does not gather.

The estimators themselves stay verl's: one that we register calls them with those inputs bound.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
import transfer_queue as tq
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl.trainer.ppo.core_algos import get_adv_estimator_fn, register_adv_est
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_rejection_mask

from arctic_core import ArcticRLClient, ConfigError
from arctic_plugins.verl.settings import TOKEN_BASELINES
from arctic_plugins.verl.tensors import response_samples

BOUND_NAME = "arctic_bound"
_bound: ContextVar[Any] = ContextVar("bound_estimator")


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
    of_images = ["multi_modal_inputs"] if client.config.images else []
    data = read(batch, "input_ids", "responses", "old_log_probs", *of_images)
    temperature = config.actor_rollout_ref.rollout.temperature
    sharper = client.fwd_no_grad(response_samples(data), temperature / 2).result()
    pairs = zip(data["old_log_probs"].unbind(), sharper.logprobs, strict=True)
    sums = [(2 * old - torch.from_numpy(row[len(row) - len(old) :])).exp() for old, row in pairs]
    inputs = {"sum_pi_squared": _padded(sums), "old_log_probs": _padded(data["old_log_probs"].unbind())}
    if (correction := config.algorithm.rollout_correction).rollout_is:
        sampled = read(batch, "rollout_log_probs", "response_mask")
        keys = ("rollout_is", "rollout_is_threshold", "rollout_is_batch_normalize")
        weights: Any
        weights, *_ = compute_rollout_correction_and_rejection_mask(
            inputs["old_log_probs"],
            _padded(sampled["rollout_log_probs"].unbind()),
            _padded(sampled["response_mask"].unbind()),
            **{key: correction[key] for key in keys},
        )
        inputs["rollout_is_weights"] = weights.batch["rollout_is_weights"]
    return inputs


def _call_bound(**inputs: Any) -> Any:
    return _bound.get()(**inputs)


@contextmanager
def with_inputs(
    batch: Any, config: Any, client: ArcticRLClient, greedy_rewards: Mapping[str, float]
) -> Iterator[None]:
    """Inside this, the estimator that the config names has all that it needs for this batch."""
    name, inputs = config.algorithm.adv_estimator, {}
    if name == "gdpo":
        inputs = _gdpo_inputs(batch, config)
    elif name == "remax":
        # Padding rows have none.
        baselines = [greedy_rewards.get(uid, 0.0) for uid in read(batch, "uid")["uid"]]
        inputs = {"reward_baselines": torch.tensor(baselines)}
    elif name in TOKEN_BASELINES:
        inputs = _token_baseline_inputs(batch, config, client)
    if inputs:
        _bound.set(partial(get_adv_estimator_fn(name), **inputs))
        register_adv_est(BOUND_NAME)(_call_bound)
        config.algorithm.adv_estimator = BOUND_NAME
    try:
        yield
    finally:
        config.algorithm.adv_estimator = name
