"""On-policy distillation: the teachers' scores of a batch, and verl's own loss on them.

verl asks its teachers about each rollout as it ends. Here they score the batch that is about to train, so
that shared prompts are computed once, and so that no score depends on which rollouts ended together.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad
from verl.trainer.distillation import distillation_ppo_loss
from verl.trainer.distillation.fsdp.losses import compute_forward_kl_topk
from verl.utils import tensordict_utils as tu

from arctic_core import ArcticRLClient, InputError, Sample
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.verl import frozen_models
from arctic_plugins.verl.loss import ActorLoss, as_numbers
from arctic_plugins.verl.tensors import response_samples, to_model_output

# Stands for a probability that has been rounded to nothing.
LEAST_MASS = 1e-12


class Teachers:
    def __init__(self, config: DictConfig, client: ArcticRLClient) -> None:
        self.config = frozen_models.distillation_config(config)
        self.top_k = frozen_models.top_k(self.config)
        names = frozen_models.teacher_names(self.config)
        self._models = {key: client.model(name) for key, name in names.items()}

    @classmethod
    def of(cls, config: DictConfig, client: ArcticRLClient) -> "Teachers | None":
        return cls(config, client) if frozen_models.is_on(config, frozen_models.DISTILLS) else None

    def score(self, data: TensorDict) -> None:
        """Adds `teacher_ids` and `teacher_logprobs` in verl's layout. As there, the temperature is 1."""
        samples = response_samples(data)
        rows: dict[int, tuple[Any, Any]] = {}
        for key, indices in self._rows_by_teacher(data).items():
            own = [samples[index] for index in indices]
            scores = self._models[key].fwd_no_grad(own, top_k=self.top_k).result().outputs
            if self.top_k:
                ids, logprobs = scores["top_token_ids"], scores["top_logprobs"]
            else:
                ids = [np.array(sample.token_ids)[:, None] for sample in own]
                logprobs = [row[:, None] for row in scores["logprobs"]]
            rows.update(zip(indices, zip(ids, logprobs, strict=True), strict=True))
        columns = zip(*(rows[index] for index in range(len(samples))), strict=True)
        data["teacher_ids"], data["teacher_logprobs"] = map(to_model_output, columns)

    def _rows_by_teacher(self, data: TensorDict) -> dict[str, list[int]]:
        if len(self._models) == 1:  # as in verl, whatever its key is
            return {key: list(range(len(data))) for key in self._models}
        column = self.config.teacher_key
        values = tu.get(data, column)
        if not isinstance(values, list | Tensor):
            values = [values] * len(data)
        rows = defaultdict(list)
        for index, value in enumerate(values):
            key = value.item() if hasattr(value, "item") else value
            if key not in self._models:
                raise InputError(
                    f"A row has {column}={key!r}, and the teachers' keys are {list(self._models)}. Add a "
                    "teacher for it, or set distillation.teacher_key to the column that has those."
                )
            rows[key].append(index)
        return rows


class DistillationLoss(ActorLoss):
    def __init__(self, actor: Any, teachers: Teachers) -> None:
        super().__init__(actor)
        self._teachers = teachers

    def prepare(self, batch: TensorDict) -> None:
        self._teachers.score(batch)

    def accumulate(self, policy: Policy, data: TensorDict, temperature: float) -> dict[str, float]:
        if not data["response_mask"].values().any():  # verl would take the least of no tokens' losses
            return super().accumulate(policy, data, temperature)
        if (
            "rollout_is_weights" in data
        ):  # verl pads all other inputs of its policy gradient, and fails on this
            data["rollout_is_weights"] = data["rollout_is_weights"].to_padded_tensor(0.0)
        samples, top_k = response_samples(data), self._teachers.top_k
        names = ["logprobs", *["entropy"] * self._ppo.needs_entropy, *["candidate_logprobs"] * (top_k > 0)]
        if top_k:
            samples = [
                replace(sample, columns={"candidate_ids": ids.roll(1, 0)})
                for sample, ids in zip(samples, data["teacher_ids"].unbind(), strict=True)
            ]
            scores = policy.client.fwd_no_grad(samples, temperature, outputs=names, top_k=top_k).result()
        else:
            scores = policy.score(samples, temperature)

        def verl_loss(_: Sequence[Sample], *columns: list[Tensor]) -> tuple[Tensor, dict[str, Any]]:
            given = dict(zip(names, columns, strict=True))
            given["log_probs"] = given.pop("logprobs")
            if top_k:
                candidates, likeliest = given.pop("candidate_logprobs"), scores.outputs["top_token_ids"]
                teachers = [row.roll(1, 0) for row in data["teacher_logprobs"].unbind()]
                rows = list(map(self._top_k_outputs, samples, candidates, teachers, likeliest))
                given |= {name: [row[name] for row in rows] for name in rows[0]}
            outputs = {name: to_model_output(column) for name, column in given.items()}
            loss, metrics = distillation_ppo_loss(self._actor, self._teachers.config, outputs, data)
            return loss, as_numbers(metrics)

        result = policy.client.fwd_bwd(samples, verl_loss, temperature, outputs=names, scores=scores).result()
        return result.metrics | {"loss": result.loss}

    def _top_k_outputs(
        self, sample: Sample, student: Tensor, teacher: Tensor, likeliest: Any
    ) -> dict[str, Tensor]:
        """What verl makes of one row's logits, from the two models' log-probs of the teacher's top k."""
        start, config = int(sample.loss_mask.argmax()), self._teachers.config
        student, teacher = student[start:], teacher[start:]
        columns = torch.arange(student.shape[1]).expand(student.shape)
        nested = partial(torch.nested.as_nested_tensor, layout=torch.jagged)
        logits = _as_logits(student)[None]
        found: Any = compute_forward_kl_topk(logits, nested([teacher]), nested([columns]), config, "thd")
        outputs = {name: rows[0] for name, rows in found.items()}

        # Its two figures for the overlap need the student's own top k, which those logits do not show.
        ids = sample.columns["candidate_ids"][start:]
        is_shared = torch.tensor((ids[:, :, None] == likeliest[start:, None]).any(-1))
        floor = config.distillation_loss.log_prob_min_clamp
        ours, theirs = (
            each if floor is None else each.clamp(min=floor) for each in (student.detach(), teacher)
        )
        outputs["overlap_count"] = count = is_shared.sum(-1)
        gains = theirs.exp() * (ours - theirs) * is_shared
        outputs["overlap_token_advantage"] = gains.sum(-1) / count.clamp(min=1)
        return {name: pad(row, (start, 0)) for name, row in outputs.items()}


def _as_logits(logprobs: Tensor) -> Tensor:
    """Adds one token that has the mass of all others. A softmax then changes neither values nor gradient."""
    rest = 1 - logprobs.exp().sum(-1, keepdim=True)
    # The floor is for the value alone: without its gradient, the sum would no longer be constant.
    rest = rest.detach().clamp(min=LEAST_MASS) + (rest - rest.detach())
    return torch.cat([logprobs, rest.log()], -1)
