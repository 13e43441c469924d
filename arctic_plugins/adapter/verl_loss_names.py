"""verl's vanilla loss in our terms. The old client takes the same names, so nothing here imports verl."""

from collections.abc import Mapping
from typing import Any

from arctic_core import ConfigError, LossResult, PPOLoss
from arctic_core.adapter_kit import KL_ESTIMATORS

FIELDS = {
    "advantages": "advantages",
    "old_logprobs": "old_log_probs",
    "ref_logprobs": "ref_log_prob",
    "importance_weights": "rollout_is_weights",
}
# verl puts "actor/" before each, also where that doubles it.
METRICS = {
    "policy_loss": "actor/pg_loss",
    "clip_fraction": "actor/pg_clipfrac",
    "dual_clip_fraction": "actor/pg_clipfrac_lower",
    "approx_kl": "actor/ppo_kl",
    "entropy_loss": "actor/entropy_loss",
    "kl_loss": "kl_loss",
}


def ppo_loss(actor: Mapping[str, Any]) -> PPOLoss:
    """From verl's actor config. Its aggregation is left to the samples' weights."""
    given = {key: value for key, value in actor.items() if value is not None}
    kl_type, clip = given.get("kl_loss_type", "low_var_kl"), given.get("clip_ratio", 0.2)
    estimator = KL_ESTIMATORS.get(kl_type.removesuffix("+"))
    if estimator is None and given.get("use_kl_loss"):
        raise ConfigError(f"kl_loss_type={kl_type!r} is not one of {', '.join(KL_ESTIMATORS)}.")
    dual_clip = given.get("clip_ratio_c", 3.0)
    return PPOLoss(
        aggregation="token-sum",
        clip_low=given.get("clip_ratio_low", clip),
        clip_high=given.get("clip_ratio_high", clip),
        dual_clip=None if dual_clip == float("inf") else dual_clip,
        kl_coef=given.get("kl_loss_coef", 0.001) if given.get("use_kl_loss") else 0.0,
        kl_estimator=estimator or "k3",
        kl_k2_gradient=kl_type.endswith("+"),
        entropy_coef=given.get("entropy_coeff", 0.0),
        report_entropy=given.get("calculate_entropy", False),
    )


def metrics(result: LossResult, loss: PPOLoss) -> dict[str, float]:
    found = {theirs: result.metrics[ours] for ours, theirs in METRICS.items() if ours in result.metrics}
    return found | {"loss": result.loss} | ({"kl_coef": loss.kl_coef} if loss.kl_coef else {})
