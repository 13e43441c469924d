"""The old padded `{batch, meta, processing}` payload. Rows are `[pad | prompt | response | pad]`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arctic_core import InputError, PPOLoss, Sample, UnsupportedError
from arctic_plugins import verl_terms

FIELDS = {**verl_terms.FIELDS, "loss_mask": "response_mask"}
POST_PROCESSORS = {"apply_temperature", "compute_entropy_and_logprobs", "compute_logprobs"}


class PaddedBatch:
    def __init__(self, payload: Mapping[str, Any], processing: Mapping[str, Any] | None = None) -> None:
        if "input_ids" not in (payload.get("batch") or ()):
            raise InputError("The payload must be {batch, meta, processing}, with batch['input_ids'].")
        self.meta = payload.get("meta") or {}
        self.processing = processing or payload.get("processing") or {}
        if unknown := sorted(set(self.processing.get("post") or ()) - POST_PROCESSORS):
            raise UnsupportedError(
                f"There are no post-processors {unknown}. Use arctic_core's loss functions."
            )
        self.tensors = {
            key: torch.as_tensor(value) for key, value in payload["batch"].items() if value is not None
        }
        self._token_ids = self.tensors["input_ids"]
        self._real = self.tensors.get("attention_mask", torch.ones_like(self._token_ids)).bool()
        if self._token_ids.ndim != 2 or self._real.shape != self._token_ids.shape:
            raise InputError("input_ids and attention_mask must both be [rows, columns].")
        positions = self.tensors.get("position_ids")
        if positions is not None and not torch.equal(
            positions[self._real], self._real.cumsum(1)[self._real] - 1
        ):
            raise UnsupportedError(
                "position_ids must count each row's tokens from 0. Send one sequence a row."
            )
        # Also where the old programs leave out `apply_temperature`: their ratios would not start at 1.
        self.temperature = float(self.meta.get("temperature") or 1.0)
        self.is_token_aligned = bool(self.meta.get("zorro_train_enable"))

    def _samples(self, columns: Mapping[str, Tensor]) -> list[Sample]:
        return [
            Sample(token_ids[real], **{name: column[row][real] for name, column in columns.items()})
            for row, (token_ids, real) in enumerate(zip(self._token_ids, self._real, strict=True))
        ]

    def scoring_samples(self) -> list[Sample]:
        scored = self._real.cumsum(1) > 1
        if self.is_token_aligned and "prompts" in self.tensors:
            scored[:, : self.tensors["prompts"].shape[1]] = False
        return self._samples({"loss_mask": scored})

    def pad(self, rows: Sequence[Any]) -> Tensor:
        """Column `i` is about token `i` under ZoRRo, and otherwise about token `i + 1`."""
        padded = torch.zeros(self._real.shape)
        padded[self._real] = torch.from_numpy(np.concatenate(rows))
        return padded if self.is_token_aligned else padded.roll(-1, 1)

    def _column(self, name: str) -> Tensor:
        """The old verl adapter leaves some at the response's width."""
        column, (num_rows, width) = self.tensors[name], self._real.shape
        if column.ndim != 2 or len(column) != num_rows or column.shape[1] > width:
            raise InputError(
                f"{name} has shape {tuple(column.shape)}, but input_ids has {(num_rows, width)}."
            )
        return torch.nn.functional.pad(column.float(), (width - column.shape[1], 0))

    def training(self) -> tuple[list[Sample], PPOLoss]:
        actor = self.meta.get("actor_config") or {}
        kind = (
            self.processing.get("loss_fn"),
            (self.meta.get("policy_loss_config") or {}).get("loss_mode", "vanilla"),
        )
        if kind != ("verl_grpo", "vanilla"):
            raise UnsupportedError(
                f"The old client has only loss_fn='verl_grpo' with loss_mode='vanilla', not {kind}. "
                "arctic_core's fwd_bwd takes any loss."
            )
        if self.temperature != 1 and "apply_temperature" not in (self.processing.get("post") or ()):
            raise InputError(
                f"meta has temperature={self.temperature}. Add apply_temperature to processing.post."
            )
        loss = verl_terms.ppo_loss(actor).replace(report_entropy=False)
        needed = ["response_mask", *(FIELDS[name] for name in loss.required_fields)]
        if missing := [name for name in needed if name not in self.tensors]:
            raise InputError(f"verl_grpo with this actor_config needs {', '.join(missing)} in the batch.")
        if self.meta.get("rollout_is_weights") is not None:
            self.tensors.setdefault("rollout_is_weights", torch.as_tensor(self.meta["rollout_is_weights"]))
        columns = {ours: self._column(theirs) for ours, theirs in FIELDS.items() if theirs in self.tensors}
        return self._samples(columns | {"weights": self._weights(actor, columns["loss_mask"])}), loss

    def _weights(self, actor: Mapping[str, Any], mask: Tensor) -> Tensor:
        counts, mode = mask.sum(1, keepdim=True), actor.get("loss_agg_mode", "token-mean")
        num_rows = float(self.meta.get("global_batch_size") or counts.count_nonzero())
        divisors = {
            "token-mean": float(self.meta.get("batch_num_tokens") or counts.sum()),
            "seq-mean-token-sum": num_rows,
            "seq-mean-token-sum-norm": num_rows * (actor.get("loss_scale_factor") or mask.shape[1]),
            "seq-mean-token-mean": num_rows * counts,
        }
        if mode not in divisors:
            raise InputError(f"loss_agg_mode={mode!r} is not one of {', '.join(divisors)}.")
        return mask / torch.as_tensor(divisors[mode]).clamp(min=1)
