"""Accumulates the gradient of verl's actor loss for one mini-batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, compute_policy_loss_vanilla, get_policy_loss_fn
from verl.utils import tensordict_utils as tu
from verl.utils.metric import Metric
from verl.workers.utils.losses import ppo_loss

from arctic_core import ArcticRLClient, Sample
from arctic_plugins.adapter import verl_loss_names
from arctic_plugins.adapter.policy import Policy
from arctic_plugins.verl.tensors import response_samples, to_model_output, to_samples


def as_numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item.aggregate() if isinstance(item, Metric) else item for key, item in metrics.items()}


class ActorLoss:
    """verl's own function, run here. Where that would need a scoring pass, `vanilla` runs on the backend."""

    def __init__(self, actor: Any) -> None:
        """`actor` is verl's `ActorConfig`."""
        self._actor = actor
        # By the function, because a user may register one of their own under verl's name.
        self._on_backend = get_policy_loss_fn(actor.policy_loss.loss_mode) is compute_policy_loss_vanilla
        self._ppo = verl_loss_names.ppo_loss(vars(actor))

    def prepare(self, batch: TensorDict) -> None:
        """Adds what the loss needs to a whole batch, before that is cut into mini-batches."""

    def backward(self, policy: Policy, data: TensorDict) -> dict[str, float]:
        # A mini-batch of padding rows alone has no tokens; its loss is 0 rather than 0/0.
        num_tokens = max(1, int(data["loss_mask"].values().sum()))
        tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=num_tokens)
        return self.accumulate(policy, data, tu.get(data, "temperature"))

    def accumulate(self, policy: Policy, data: TensorDict, temperature: float) -> dict[str, float]:
        """For a mini-batch that has the counts by which verl's losses divide."""
        # Some losses read log-probs outside the mask, so every response token is scored.
        samples = response_samples(data)
        if self._on_backend and not policy.has_scored(samples, temperature):
            return self._in_one_pass(policy.client, data, temperature)

        def verl_loss(_: Sequence[Sample], *columns: list[Tensor]) -> tuple[Tensor, dict[str, Any]]:
            outputs = dict(zip(("log_probs", "entropy"), map(to_model_output, columns), strict=False))
            loss, metrics = ppo_loss(self._actor, outputs, data)
            return loss, as_numbers(metrics)

        result = policy.backward(samples, verl_loss, temperature, entropy=self._ppo.needs_entropy)
        return result.metrics | {"loss": result.loss}

    def _in_one_pass(self, client: ArcticRLClient, data: TensorDict, temperature: float) -> dict[str, float]:
        mask = data["response_mask"].unbind()
        fields = {
            ours: data[theirs].unbind() for ours, theirs in verl_loss_names.FIELDS.items() if theirs in data
        }
        fields["weights"] = self._aggregation_weights(data, mask)
        result = client.fwd_bwd(to_samples(data, mask, fields), self._ppo, temperature).result()
        return verl_loss_names.metrics(result, self._ppo)

    def _aggregation_weights(self, data: TensorDict, mask: Sequence[Tensor]) -> list[Tensor]:
        """verl's aggregation is linear, so its gradient is each token's weight."""
        padded_mask = torch.nn.utils.rnn.pad_sequence(list(mask), batch_first=True).bool()
        terms = torch.zeros(padded_mask.shape, requires_grad=True)
        total = agg_loss(
            terms,
            padded_mask,
            self._actor.loss_agg_mode,
            batch_num_tokens=tu.get(data, "batch_num_tokens"),
            global_batch_size=tu.get(data, "global_batch_size"),
            loss_scale_factor=self._actor.loss_scale_factor,
        )
        (weights,) = torch.autograd.grad(total, terms)
        return [row[: len(own)] for row, own in zip(weights, mask, strict=True)]
