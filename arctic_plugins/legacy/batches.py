"""The old padded `{batch, meta, processing}` payload. Rows are `[pad | prompt | response | pad]`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arctic_core import InputError, PPOLoss, Sample, UnsupportedError
from arctic_plugins.adapter import verl_loss_names

FIELDS = {**verl_loss_names.FIELDS, "loss_mask": "response_mask"}
AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm", "seq-mean-token-mean")
POST_PROCESSORS = {"apply_temperature", "compute_entropy_and_logprobs", "compute_logprobs"}
# Where column `i` is about token `i + 1`, a row's last token has this: as good as 0, but above any log-prob.
# So log-probs that come back show their own alignment, however their rows were picked or ordered.
NO_NEXT_TOKEN = 2.0**-100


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
        self._counts = self._real.cumsum(1)
        self._last = self._real & (self._counts == self._counts[:, -1:])
        positions = self.tensors.get("position_ids")
        if positions is not None and not torch.equal(positions[self._real], self._counts[self._real] - 1):
            raise UnsupportedError(
                "position_ids must count each row's tokens from 0. Send one sequence a row."
            )
        # Also where the old programs leave out `apply_temperature`: their ratios would not start at 1.
        temperature = self.meta.get("temperature")
        self.temperature = 1.0 if temperature is None else float(temperature)
        self.is_token_aligned = bool(self.meta.get("zorro_train_enable"))

    def _samples(self, columns: Mapping[str, Tensor]) -> list[Sample]:
        return [
            Sample(token_ids[real], **{name: column[row][real] for name, column in columns.items()})
            for row, (token_ids, real) in enumerate(zip(self._token_ids, self._real, strict=True))
        ]

    def scoring_samples(self) -> list[Sample]:
        scored = self._counts > 1
        if self.is_token_aligned and "prompts" in self.tensors:
            scored[:, : self.tensors["prompts"].shape[1]] = False
        return self._samples({"loss_mask": scored})

    def pad(self, rows: Sequence[Any]) -> Tensor:
        """Column `i` is about token `i` under ZoRRo, and otherwise about token `i + 1`."""
        padded = torch.zeros(self._real.shape)
        padded[self._real] = torch.from_numpy(np.concatenate(rows))
        return padded if self.is_token_aligned else padded.roll(-1, 1)

    def pad_logprobs(self, rows: Sequence[Any]) -> Tensor:
        padded = self.pad(rows)
        return padded if self.is_token_aligned else padded.masked_fill(self._last, NO_NEXT_TOKEN)

    def _token_aligned(self, name: str, column: Tensor, mask: Tensor) -> Tensor:
        """`verl_grpo` takes column `i` to be about token `i`, unless the row itself shows otherwise."""
        marked = ((column == NO_NEXT_TOKEN) & self._last).any(1, keepdim=True)
        filled = (column != 0) & self._real
        has_prompt = (filled & (mask.cumsum(1) == 0)).any(1, keepdim=True)
        fills_shifted = any(
            (filled & ~span).any() and not (filled & ~span.roll(-1, 1)).any()
            for span in (mask, self._real & (self._counts > 1))
        )
        if (marked & ~has_prompt & mask).any() or (fills_shifted and not marked.any()):
            raise InputError(
                f"{name} is one column early: column i is about token i + 1, as fwd_no_grad returns it. "
                "Pass that result whole, or apply .roll(1, dims=1) before you cut or mask it."
            )
        return column.roll(1, 1).where(marked, column)

    def _column(self, name: str) -> Tensor:
        """The old verl adapter leaves some at the response's width."""
        column, (num_rows, width) = self.tensors[name], self._real.shape
        widths = [width]
        if "responses" in self.tensors:
            widths.append(self.tensors["responses"].shape[-1])
        if "prompts" in self.tensors:
            widths.append(width - self.tensors["prompts"].shape[-1])
        if column.ndim != 2 or len(column) != num_rows or column.shape[1] not in widths:
            raise InputError(
                f"{name} has shape {tuple(column.shape)}, but input_ids has {(num_rows, width)}. "
                "Make it as wide as input_ids, or as the batch's responses."
            )
        return torch.nn.functional.pad(column.float(), (width - column.shape[1], 0))

    def training(self) -> tuple[list[Sample], PPOLoss]:
        actor = self.meta.get("actor_config") or {}
        loss_mode = (self.meta.get("policy_loss_config") or {}).get("loss_mode", "vanilla")
        kind = self.processing.get("loss_fn"), loss_mode
        if kind != ("verl_grpo", "vanilla"):
            raise UnsupportedError(
                f"The old client has only loss_fn='verl_grpo' with loss_mode='vanilla', not {kind}. "
                "arctic_core's fwd_bwd takes any loss."
            )
        if self.temperature != 1 and "apply_temperature" not in (self.processing.get("post") or ()):
            raise InputError(
                f"meta has temperature={self.temperature}. Add apply_temperature to processing.post."
            )
        if config := self.processing.get("config"):
            raise InputError(f"verl_grpo does not read processing.config={config}. Use meta['actor_config'].")
        loss = verl_loss_names.ppo_loss(actor).replace(report_entropy=False)
        needed = ["response_mask", *(FIELDS[name] for name in loss.required_fields)]
        if missing := [name for name in needed if name not in self.tensors]:
            raise InputError(f"verl_grpo with this actor_config needs {', '.join(missing)} in the batch.")
        if self.meta.get("rollout_is_weights") is not None:
            self.tensors.setdefault("rollout_is_weights", torch.as_tensor(self.meta["rollout_is_weights"]))
        columns = {ours: self._column(theirs) for ours, theirs in FIELDS.items() if theirs in self.tensors}
        mask = columns["loss_mask"].bool()
        if "loss_mask" in self.tensors and not self._column("loss_mask").bool().equal(mask):
            raise InputError("loss_mask differs from response_mask, which alone counts. Make them equal.")
        for name in {"old_logprobs", "ref_logprobs"} & set(loss.required_fields):
            columns[name] = self._token_aligned(FIELDS[name], columns[name], mask)
        if (mode := actor.get("loss_agg_mode", "token-mean")) not in AGGREGATIONS:
            raise InputError(f"loss_agg_mode={mode!r} is not one of {', '.join(AGGREGATIONS)}.")
        # The loss averages over this call, which may be only a part of the batch that `meta` counts.
        own, key = (mask, "batch_num_tokens") if mode == "token-mean" else (mask.any(1), "global_batch_size")
        scale = float(own.sum() / total) if (total := self.meta.get(key)) else 1.0
        if mode.endswith("-norm"):
            scale /= actor.get("loss_scale_factor") or mask.shape[1]
        samples = self._samples(columns | {"weights": mask * scale})
        return samples, loss.replace(aggregation=mode.removesuffix("-norm"))
