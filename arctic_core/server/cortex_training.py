"""Cortex's padded, shifted training payloads as our batches and losses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt

from arctic_core.api.batch import Batch
from arctic_core.api.jobs import Capabilities
from arctic_core.api.losses import CrossEntropyLoss, Loss, PPOLoss
from arctic_core.api.samples import Floats, Sample, checked_samples, checked_temperature
from arctic_core.api.validated import Settings
from arctic_core.errors import InputError
from arctic_core.wire.cortex import IGNORED_LABEL, KL_ESTIMATORS
from arctic_core.wire.frames import BFloat16

if TYPE_CHECKING:
    from torch import Tensor

GRPO_COLUMNS = {
    "advantages": "advantages",
    "old_log_probs_shifted": "old_logprobs",
    "ref_log_probs_shifted": "ref_logprobs",
    "rollout_is_weights": "importance_weights",
}
MODEL_INPUTS = {"input_ids", "attention_mask", "position_ids", "use_cache", "labels", "temperature"}
INTEGER_INPUTS = ("input_ids", "position_ids", "labels")
SCALE_KEYS = ("dp_size", "batch_num_tokens", "global_batch_size")
CONTEXT_KEYS = {
    "grpo": {*GRPO_COLUMNS, *SCALE_KEYS},
    "weighted_cross_entropy": {"logprob_weights_shifted"},
    "causal_cross_entropy": set(),
}


class GrpoConfig(Settings):
    """The part of the service's `grpo` config that this server computes. Any other key is refused."""

    error_type = InputError

    eps_clip: float = 0.2
    eps_clip_higher: float | None = None
    c_clip: float | None = None
    use_kl_loss: bool = False
    kl_loss_coef: float = 0.001
    kl_loss_type: Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"] = "low_var_kl"
    loss_agg_mode: Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean"] = "token-mean"
    importance_sampling_level: Literal["token"] = "token"
    entropy_coeff: Literal[0] = 0
    dp_size: PositiveInt | None = None
    batch_num_tokens: PositiveFloat | None = None
    global_batch_size: PositiveFloat | None = None


class GrpoLoss(PPOLoss):
    """With the service's metrics, and its ratio of exactly 1 where there are no old log-probs."""

    on_policy: bool = False

    @property
    def required_fields(self) -> tuple[str, ...]:
        return tuple(name for name in super().required_fields if name != "old_logprobs" or not self.on_policy)

    def token_terms(self, inputs: Mapping[str, "Tensor"]) -> tuple["Tensor", dict[str, "Tensor"]]:
        terms, metrics = super().token_terms({"old_logprobs": inputs["logprobs"].detach(), **inputs})
        return terms, {
            "approx_kl": -metrics["approx_kl"],
            "importance_weight": metrics["ratio"],
            "clip_ratio": metrics["clip_fraction"],
            "entropy": -inputs["logprobs"],
        }


@dataclass(frozen=True)
class Rows:
    """A payload's model inputs, checked against the service's rules."""

    token_ids: NDArray[Any]
    real: NDArray[np.bool_]
    labelled: NDArray[np.bool_]
    temperature: float
    capabilities: Capabilities

    @classmethod
    def of(cls, inputs: Mapping[str, Any], capabilities: Capabilities, num_ranks: int) -> "Rows":
        _refuse_others(inputs, MODEL_INPUTS, "model inputs")
        for name, value in inputs.items():
            if name != "use_cache" and not isinstance(value, np.ndarray | BFloat16):
                raise InputError(f"{name} must be a tensor, not a {type(value).__name__}.")
            if name in INTEGER_INPUTS and (found := np.asarray(value).dtype) != np.int64:
                raise InputError(f"{name} must be an int64 tensor, not {found}.")
        token_ids = np.asarray(inputs["input_ids"])
        if token_ids.ndim != 2 or len(token_ids) < num_ranks or not token_ids.size:
            raise InputError(
                "input_ids must be [rows, width] with a row "
                f"for each of {num_ranks} GPUs, not {token_ids.shape}."
            )
        columns = np.arange(token_ids.shape[1])
        real = _like(token_ids, inputs, "attention_mask", 1) != 0
        if (real != (columns < real.sum(1, keepdims=True))).any():
            raise InputError("attention_mask must pad on the right only.")
        if (_like(token_ids, inputs, "position_ids", columns) != columns)[real].any():
            raise InputError("position_ids must count up from 0 in each row.")
        has_next = np.roll(real, -1, axis=1) & (columns < columns[-1])
        following = np.roll(token_ids, -1, axis=1)
        labels = _like(token_ids, inputs, "labels", np.where(has_next, following, IGNORED_LABEL))
        labelled = labels != IGNORED_LABEL
        if (labelled & ~(has_next & (labels == following))).any():
            raise InputError("Column i of labels must be token i + 1, or -100.")
        temperatures = np.unique(_like(token_ids, inputs, "temperature", 1.0)[real])
        if len(temperatures) > 1:
            raise InputError("This server takes one temperature per request.")
        temperature = checked_temperature(float(temperatures.sum() or 1))
        return cls(token_ids, real, labelled, temperature, capabilities)

    def samples(self, targets: NDArray[np.bool_], columns: Mapping[str, NDArray[Any]]) -> list[Sample]:
        if (targets & ~self.labelled).any():
            raise InputError(
                "Column i of loss_mask is about token i + 1, so it must be 0 where none follows."
            )
        aligned = {
            name: np.roll(values, 1, axis=1) for name, values in {"loss_mask": targets, **columns}.items()
        }
        samples = (
            Sample(
                self.token_ids[row, :length],
                **{name: values[row, :length] for name, values in aligned.items()},
            )
            for row, length in enumerate(self.real.sum(1))
        )
        return checked_samples(samples, self.capabilities)

    def pad(self, logprobs: Floats) -> Floats:
        padded = np.zeros(self.real.shape, np.float32)
        padded[self.labelled] = logprobs
        return padded


def _refuse_others(given: Iterable[str], known: Iterable[str], kind: str) -> None:
    if unknown := sorted(set(given) - set(known)):
        raise InputError(f"This server cannot honour the {kind} {unknown}.")


def _like(
    token_ids: NDArray[Any], tensors: Mapping[str, Any], name: str, default: Any = None
) -> NDArray[Any]:
    if name not in tensors and default is not None:
        return np.broadcast_to(default, token_ids.shape)
    if name not in tensors or np.shape(tensors[name]) != token_ids.shape:
        raise InputError(f"The request needs {name}, with the shape of input_ids, {token_ids.shape}.")
    if isinstance(tensors[name], list | tuple):
        raise InputError(f"{name} must be a tensor, not a list.")
    return np.asarray(tensors[name])


def _check_processing(context: Mapping[str, Any], processing: Mapping[str, Any], rows: Rows) -> None:
    _refuse_others(processing, ("loss_fn", "post", "config"), "processing keys")
    name = processing.get("loss_fn")
    if not isinstance(name, str) or name not in CONTEXT_KEYS or (name != "grpo" and processing.get("config")):
        raise InputError(
            f"{name!r:.80} with this config is not a registered loss function. Send labels, or use grpo."
        )
    if processing.get("post") != ["compute_logprobs"]:
        raise InputError("This server takes processing.post=['compute_logprobs'], and no other.")
    _refuse_others(context, {*CONTEXT_KEYS[name], "input_ids", "loss_mask"}, "context keys")
    if not (_like(rows.token_ids, context, "loss_mask") >= 0).all():
        raise InputError("loss_mask must hold numbers that are not negative.")


def training_batch(payload: Mapping[str, Any], rows: Rows, num_ranks: int) -> tuple[Batch, Loss]:
    _refuse_others(payload, ("args", "kwargs", "context", "processing"), "keys")
    if payload.get("args"):
        raise InputError("args must be empty. Name each model input in kwargs.")
    context, processing = payload.get("context") or {}, payload.get("processing") or {}
    if not (context or processing) and "labels" in payload["kwargs"]:
        return _weighted_batch(rows, rows.labelled / max(1, int(rows.labelled.sum())))
    _check_processing(context, processing, rows)
    mask = np.asarray(context["loss_mask"], np.float32)
    if processing["loss_fn"] == "grpo":
        read = _grpo_batch(context, processing.get("config") or {}, rows, num_ranks)
    elif processing["loss_fn"] == "causal_cross_entropy":
        read = _weighted_batch(rows, mask / (mask.sum() or 1))
    else:
        weights = _like(rows.token_ids, context, "logprob_weights_shifted")
        if weights[mask == 0].any():
            raise InputError("logprob_weights_shifted must be 0 outside loss_mask.")
        read = _weighted_batch(rows, weights)
    # The service takes each log-prob's token from this copy.
    if (_like(rows.token_ids, context, "input_ids") != rows.token_ids).any():
        raise InputError("The context's input_ids must be those of kwargs.")
    return read


def _weighted_batch(rows: Rows, weights: NDArray[Any]) -> tuple[Batch, Loss]:
    loss = CrossEntropyLoss(aggregation="token-sum")
    return loss.batch(rows.samples(weights != 0, {"weights": weights})), loss


def _grpo_batch(
    context: Mapping[str, Any], given: Mapping[str, Any], rows: Rows, num_ranks: int
) -> tuple[Batch, Loss]:
    scales = {key: context[key] for key in SCALE_KEYS if key in context}
    if any(given.get(key, value) != value for key, value in scales.items()):
        raise InputError(f"The context and the config disagree on {sorted(scales)}.")
    config = GrpoConfig.parse({**given, **scales})
    mask = _like(rows.token_ids, context, "loss_mask")
    if ((mask != 0) & (mask != 1)).any():
        raise InputError("grpo needs a loss_mask of 0 and 1.")
    columns = {
        ours: _like(rows.token_ids, context, name) for name, ours in GRPO_COLUMNS.items() if name in context
    }
    loss = GrpoLoss(
        aggregation=config.loss_agg_mode,
        clip_low=config.eps_clip,
        clip_high=config.eps_clip if config.eps_clip_higher is None else config.eps_clip_higher,
        dual_clip=config.c_clip,
        kl_coef=config.kl_loss_coef if config.use_kl_loss else 0,
        kl_estimator=KL_ESTIMATORS[config.kl_loss_type],
        on_policy="old_logprobs" not in columns,
    )
    batch = loss.batch(rows.samples(mask != 0, columns))
    by_token = config.loss_agg_mode == "token-mean"
    if denominator := config.batch_num_tokens if by_token else config.global_batch_size:
        # Each rank would divide its sum by this and multiply by dp_size, and the ranks be averaged.
        own = batch.num_targets if by_token else int(mask.any(1).sum())
        factor = own / denominator * (config.dp_size or num_ranks) / num_ranks
        weights = batch.fields["weights"] * np.float32(factor)
        batch = replace(batch, fields=batch.fields | {"weights": weights})
    return batch, loss
