"""Our batches as Cortex's payloads, and its results as ours.

Cortex pads on the right, and column `i` of every per-token tensor is about token `i + 1`.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from arctic_core.api.batch import Batch
from arctic_core.api.images import unkeyed
from arctic_core.api.losses import LinearLoss, Loss, PPOLoss
from arctic_core.api.results import Generation, LossResult
from arctic_core.api.samples import Columns, Floats
from arctic_core.api.sampling_params import SamplingParams, SequenceRequest
from arctic_core.errors import BackendError
from arctic_core.transports.http.cortex.images import multi_modal_inputs
from arctic_core.wire.cortex import IGNORED_LABEL, VLLM_KEYS, VLLM_PENALTY_KEYS


class UnreadableLogprobsError(BackendError):
    """A result does not hold a log-prob for each token that was asked about."""


class Padded:
    """A batch as [rows, width] tensors. Every rank needs a row, so masked ones make up `min_rows`."""

    def __init__(self, batch: Batch, min_rows: int) -> None:
        lengths = np.concatenate([batch.lengths, np.full(max(0, min_rows - len(batch.lengths)), 2)])
        self.real = np.arange(lengths.max()) < lengths[:, None]
        self.token_ids = self._spread(unkeyed(batch.token_ids, batch.images))
        self.targets = np.roll(self._spread(batch.loss_mask), -1, axis=1)
        self._images = {"multi_modal_inputs": multi_modal_inputs(batch, len(lengths))} if batch.images else {}

    def _spread(self, flat: NDArray[Any]) -> NDArray[Any]:
        padded = np.zeros(self.real.shape, flat.dtype)
        padded[self.real] = np.pad(flat, (0, int(self.real.sum()) - len(flat)))
        return padded

    def at_targets(self, values: NDArray[Any]) -> Floats:
        padded = np.zeros(self.real.shape, np.float32)
        padded[self.targets] = values
        return padded

    def read_targets(self, logprobs: Any) -> Floats:
        """As in Snowflake's SDK, a row may have any length that covers its predictions."""
        try:
            rows = list(logprobs if isinstance(logprobs, list | tuple) else np.asarray(logprobs, np.float32))
            found = [
                np.asarray(row, np.float32).reshape(-1)[np.flatnonzero(targets)]
                for row, targets in zip(rows, self.targets, strict=True)
            ]
        except (IndexError, TypeError, ValueError) as error:
            raise UnreadableLogprobsError(
                f"The service's log-probs do not cover the {len(self.real)} rows of up to "
                f"{self.real.shape[1]} tokens that it was sent: {error}."
            ) from None
        return np.concatenate(found)

    def model_inputs(self, temperature: float) -> dict[str, Any]:
        inputs = {
            "input_ids": self.token_ids,
            "attention_mask": self.real.astype(np.int64),
            "position_ids": np.tile(np.arange(self.real.shape[1]), (len(self.real), 1)),
            "use_cache": False,
            **self._images,
        }
        return (
            inputs
            if temperature == 1
            else inputs | {"temperature": np.full(self.real.shape, temperature, np.float32)}
        )

    def forward_payload(self, temperature: float) -> dict[str, Any]:
        labels = np.where(self.targets, np.roll(self.token_ids, -1, axis=1), IGNORED_LABEL)
        return {"args": (), "kwargs": self.model_inputs(temperature) | {"labels": labels}}


def fits_grpo(loss: Loss, batch: Batch) -> bool:
    """Whether Cortex's `grpo` can be made to have exactly this loss's gradient."""
    if type(loss) is not PPOLoss:
        return type(loss) is LinearLoss
    weights = batch.fields["weights"]
    # Weights ride on the advantages. A negative one would swap the clip's sides, and KL takes none.
    foldable = (weights * batch.fields["importance_weights"]).min(initial=0) >= 0
    return bool(foldable and (not loss.kl_coef or (not loss.kl_k2_gradient and len(np.unique(weights)) <= 1)))


def grpo_payload(batch: Batch, loss: Loss, temperature: float, num_ranks: int) -> dict[str, Any]:
    padded, count = Padded(batch, num_ranks), batch.num_targets
    # With the request's own token count, it does not matter whether the service takes ours or counts.
    config: dict[str, Any] = {"loss_agg_mode": "token-mean", "batch_num_tokens": count, "dp_size": num_ranks}
    weights = batch.fields["weights"].astype(np.float64) * count
    # Without old log-probs the ratio is 1 and its gradient the log-prob's, which makes a linear loss.
    columns: dict[str, NDArray[Any]] = {"advantages": weights}
    if isinstance(loss, PPOLoss):
        columns["advantages"] = weights * batch.fields["advantages"] * batch.fields["importance_weights"]
        columns["old_log_probs_shifted"] = batch.fields["old_logprobs"]
        config |= {"eps_clip": loss.clip_low, "eps_clip_higher": loss.clip_high}
        config |= {} if loss.dual_clip is None else {"c_clip": loss.dual_clip}
        if loss.kl_coef:
            columns["ref_log_probs_shifted"] = batch.fields["ref_logprobs"]
            kl_coef = loss.kl_coef * float(weights[0])
            config |= {"use_kl_loss": True, "kl_loss_coef": kl_coef, "kl_loss_type": loss.kl_estimator}
    context = {name: padded.at_targets(values) for name, values in columns.items()}
    return {
        "args": (),
        "kwargs": padded.model_inputs(temperature),
        "context": {"input_ids": padded.token_ids, "loss_mask": padded.targets, **context},
        "processing": {"loss_fn": "grpo", "post": ["compute_logprobs"], "config": config},
    }


def number(result: Mapping[str, Any], name: str) -> float | None:
    """A result's number is at the top or under `metrics`, and may be a list with an entry per rank."""
    value = result.get(name, (result.get("metrics") or {}).get(name))
    return None if value is None else float(np.asarray(value, np.float64).flat[0])


def loss_result(result: Mapping[str, Any], loss: Loss, batch: Batch, scale: float) -> LossResult:
    value = number(result, "avg_loss")
    if value is None:
        raise BackendError(f"The service's forward-backward result has no avg_loss, only {sorted(result)}.")
    value /= scale
    metrics = {"num_targets": float(batch.num_targets)}
    if isinstance(loss, PPOLoss):
        names = {
            "ratio": ("importance_weight", 1),
            "approx_kl": ("approx_kl", -1),
            "clip_fraction": ("clip_ratio", 1),
        }
        for ours, (theirs, sign) in names.items():
            if (found := number(result, theirs)) is not None:
                metrics[ours] = sign * found
        metrics |= {} if loss.kl_coef else {"policy_loss": value}
    return LossResult(value, metrics)


def _vllm_params(params: SamplingParams) -> dict[str, Any]:
    # No model has a default for these, and the service's own programs do not send them.
    rare = params.model_dump(include=VLLM_PENALTY_KEYS, exclude_defaults=True)
    if params.logit_bias:
        rare["logit_bias"] = {str(token): bias for token, bias in params.logit_bias}
    return params.model_dump(mode="json", include=VLLM_KEYS) | rare | {"logprobs": params.top_logprobs}


def generate_payload(sequences: Sequence[SequenceRequest]) -> dict[str, Any]:
    """Every parameter is spelt out, so that no default of the model's can apply."""
    spelt = {params: _vllm_params(params) for params in {row.params for row in sequences}}
    return {
        "prompts": [row.prompt.astype(np.int32) for row in sequences],
        "sampling_params": [
            spelt[row.params] | {"max_tokens": row.max_tokens, "seed": row.seed} for row in sequences
        ],
    }


def scoring_payload(batch: Batch, top_k: int) -> dict[str, Any]:
    return {
        "prompts": [row.astype(np.int32) for row in batch.rows(batch.token_ids)],
        "sampling_params": {"max_tokens": 1, "temperature": 0.0, "prompt_logprobs": top_k},
    }


def _own_logprobs(token_ids: Sequence[int], entries: Any) -> list[float]:
    """Each entry is a number, or maps token ids to their log-probs."""
    try:
        chosen = [
            entry[str(token)] if isinstance(entry, dict) else entry
            for token, entry in zip(token_ids, entries, strict=True)
        ]
        return [float(entry["logprob"] if isinstance(entry, dict) else entry) for entry in chosen]
    except (KeyError, TypeError, ValueError):
        raise UnreadableLogprobsError("The service's reply lacks a log-prob for some token.") from None


def _rows(result: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    rows = list(result.get("results") or ())
    if len(rows) != count:
        raise BackendError(f"The service answered {len(rows)} of {count} prompts.")
    return rows


def _likeliest(entry: Any, count: int) -> dict[int, float]:
    """An entry also has the token that is there, whether or not it is among the likeliest."""
    if not isinstance(entry, dict):
        raise UnreadableLogprobsError("The service's reply lacks the likeliest tokens.")
    pairs = zip(map(int, entry), _own_logprobs(list(entry), [entry] * len(entry)), strict=True)
    return {
        token: value for token, value in sorted(pairs, key=lambda pair: -pair[1])[:count] if value > -math.inf
    }


def generations(
    result: Mapping[str, Any], sequences: Sequence[SequenceRequest], weight_version: int | None
) -> list[Generation]:
    replies = []
    for row, asked in zip(_rows(result, len(sequences)), sequences, strict=True):
        if (reason := row.get("finish_reason")) not in ("stop", "length"):
            raise BackendError(f"The service ended a generation with {reason!r:.60}. Submit it again.")
        token_ids, count = np.asarray(row["token_ids"], np.int64).tolist(), asked.params.top_logprobs
        logprobs = _own_logprobs(token_ids, row.get("logprobs"))
        top = [_likeliest(entry, count) for entry in row["logprobs"]] if count else None
        replies.append(Generation(token_ids, logprobs, row.get("text"), reason, weight_version, None, top))
    return replies


def prompt_outputs(result: Mapping[str, Any], batch: Batch, top_k: int) -> Columns:
    """Unlike the trainer's, these are not shifted: entry `i` is token `i`'s, and entry 0 is empty."""
    entries = [
        entry for row in _rows(result, len(batch.lengths)) for entry in row.get("prompt_logprobs") or ()
    ]
    if len(entries) != len(batch.token_ids):
        raise UnreadableLogprobsError("The service's reply lacks a log-prob for some token.")
    entries = list(compress(entries, batch.loss_mask))
    outputs: Columns = {
        "logprobs": np.array(_own_logprobs(batch.token_ids[batch.loss_mask].tolist(), entries), np.float32)
    }
    if not top_k:
        return outputs
    tops = [_likeliest(entry, top_k) for entry in entries]
    if any(len(each) < top_k for each in tops):
        raise UnreadableLogprobsError(f"The service's reply has fewer than the {top_k} likeliest tokens.")
    return outputs | {
        "top_token_ids": np.array([list(each) for each in tops], np.int64),
        "top_logprobs": np.array([list(each.values()) for each in tops], np.float32),
    }
