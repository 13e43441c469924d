"""Accumulates the gradient of verl's actor loss for one mini-batch."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.core_algos import agg_loss, get_policy_loss_fn
from verl.utils import tensordict_utils as tu
from verl.utils.metric import Metric
from verl.workers.utils.losses import ppo_loss

from arctic_core import ArcticRLClient, ConfigError, PPOLoss, Sample
from arctic_plugins.verl.tensors import response_samples, to_model_output, to_samples

KL_ESTIMATORS: dict[str, Any] = {
    "kl": "k1",
    "k1": "k1",
    "abs": "abs",
    "mse": "k2",
    "k2": "k2",
    "low_var_kl": "k3",
    "k3": "k3",
}
FIELDS = {
    "advantages": "advantages",
    "old_logprobs": "old_log_probs",
    "ref_logprobs": "ref_log_prob",
    "importance_weights": "rollout_is_weights",
}
# Ours to verl's. verl puts "actor/" before each, also where that doubles it.
METRICS = {
    "policy_loss": "actor/pg_loss",
    "clip_fraction": "actor/pg_clipfrac",
    "dual_clip_fraction": "actor/pg_clipfrac_lower",
    "approx_kl": "actor/ppo_kl",
    "entropy_loss": "actor/entropy_loss",
    "kl_loss": "kl_loss",
}


class ActorLoss:
    """`vanilla` runs on the backend in one pass. Any other policy loss is verl's own function, run here."""

    def __init__(self, actor: Any) -> None:
        """`actor` is verl's `ActorConfig`."""
        self._actor = actor
        self._on_backend = actor.policy_loss.loss_mode == "vanilla"
        get_policy_loss_fn(actor.policy_loss.loss_mode)
        estimator = KL_ESTIMATORS.get(actor.kl_loss_type.removesuffix("+"))
        if estimator is None and actor.use_kl_loss:
            raise ConfigError(
                f"kl_loss_type={actor.kl_loss_type!r} is not one of {', '.join(KL_ESTIMATORS)}."
            )
        self._ppo = PPOLoss(
            aggregation="token-sum",
            clip_low=actor.clip_ratio if actor.clip_ratio_low is None else actor.clip_ratio_low,
            clip_high=actor.clip_ratio if actor.clip_ratio_high is None else actor.clip_ratio_high,
            dual_clip=None if actor.clip_ratio_c == float("inf") else actor.clip_ratio_c,
            kl_coef=actor.kl_loss_coef if actor.use_kl_loss else 0.0,
            kl_estimator=estimator or "k3",
            kl_k2_gradient=actor.kl_loss_type.endswith("+"),
            entropy_coef=actor.entropy_coeff,
            report_entropy=actor.calculate_entropy,
        )

    def backward(self, client: ArcticRLClient, data: TensorDict) -> dict[str, float]:
        temperature = tu.get(data, "temperature")
        # A mini-batch of padding rows alone has no tokens; its loss is 0 rather than 0/0.
        num_tokens = max(1, int(data["loss_mask"].values().sum()))
        tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=num_tokens)
        mask = data["response_mask"].unbind()
        fields = {ours: data[theirs].unbind() for ours, theirs in FIELDS.items() if theirs in data}
        fields["weights"] = self._aggregation_weights(data, mask)

        if self._on_backend:
            result = client.fwd_bwd(to_samples(data, mask, fields), self._ppo, temperature).result()
            metrics = {
                theirs: result.metrics[ours] for ours, theirs in METRICS.items() if ours in result.metrics
            }
            return (
                metrics
                | {"loss": result.loss}
                | ({"kl_coef": self._ppo.kl_coef} if self._ppo.kl_coef else {})
            )

        def verl_loss(_: Sequence[Sample], logprobs: list[Tensor]) -> tuple[Tensor, dict[str, Any]]:
            loss, metrics = ppo_loss(self._actor, {"log_probs": to_model_output(logprobs)}, data)
            return loss, {
                key: item.aggregate() if isinstance(item, Metric) else item for key, item in metrics.items()
            }

        # Some losses read log-probs outside the mask, so every response token is scored.
        result = client.fwd_bwd(response_samples(data), verl_loss, temperature).result()
        metrics = result.metrics | {"loss": result.loss}
        if self._ppo.needs_entropy:
            # Entropy needs the whole distribution, which only the backend has.
            fields["advantages"] = [torch.zeros(len(row)) for row in mask]
            bonus = client.fwd_bwd(
                to_samples(data, mask, fields), self._ppo.replace(kl_coef=0), temperature
            ).result()
            metrics["loss"] += bonus.loss
            metrics[METRICS["entropy_loss"]] = bonus.metrics.get("entropy_loss", 0.0)
        return metrics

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
