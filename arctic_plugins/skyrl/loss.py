"""Accumulates the gradient of SkyRL's policy loss or value loss for one mini-batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from skyrl.backends.skyrl_train.training_batch import TrainingInputBatch
from skyrl.backends.skyrl_train.utils.ppo_utils import PolicyLossRegistry, compute_approx_kl, ppo_critic_loss
from skyrl.backends.skyrl_train.utils.torch_utils import masked_mean
from skyrl.backends.skyrl_train.workers import worker_utils
from torch import Tensor

from arctic_core import Sample
from arctic_plugins.adapter.policy import Policy, TrainedModel, entropy_for_logging
from arctic_plugins.skyrl.tensors import response_samples, to_columns

ROW = "arctic_row"


def _micro_batches(trainer_config: Any, batch: Any) -> Any:
    numbered: Any = TrainingInputBatch({**batch, ROW: torch.arange(len(batch))})
    numbered.metadata = batch.metadata
    sizes = trainer_config.micro_train_batch_size_per_gpu, trainer_config.max_tokens_per_microbatch
    return worker_utils.get_microbatch_iterator(numbered, *sizes)


class PolicyLoss:
    """SkyRL's own function on its own micro-batches, on which entropy and the covariance losses depend."""

    def __init__(self, trainer_config: Any) -> None:
        self._trainer = trainer_config
        self._algorithm = trainer_config.algorithm
        self._function = PolicyLossRegistry.get(self._algorithm.policy_loss_type)
        # SkyRL treats this one as supervised learning, without KL or entropy.
        self._regularised = self._algorithm.policy_loss_type != "cross_entropy"

    def backward(self, policy: Policy, batch: Any) -> dict[str, float]:
        samples, temperature = response_samples(batch), self._algorithm.temperature
        logged_entropies = entropy_for_logging(policy.score(samples, temperature))

        def skyrl_loss(
            _: Sequence[Sample], logprobs: list[Tensor], entropies: Sequence[Any] = logged_entropies
        ) -> tuple[Tensor, dict[str, float]]:
            losses, metrics = [], defaultdict(list)
            for part in (parts := list(_micro_batches(self._trainer, batch))):
                rows, width = part[ROW].tolist(), batch["loss_mask"].shape[1]
                padded = [to_columns([each[row] for row in rows], width) for each in (logprobs, entropies)]
                fraction = (
                    1 / len(parts) if self._trainer.strategy == "megatron" else len(rows) / len(samples)
                )
                loss, values = self._terms(part, padded[0], padded[1], fraction)
                losses.append(loss)
                for name, value in (values | {"response_length": width}).items():
                    metrics[name].append(value)
            return torch.stack(losses).sum(), worker_utils.reduce_metrics(metrics, sum_loss_metrics=True)

        with torch.random.fork_rng([]):  # clip_cov draws tokens, and must draw the same after a resume
            torch.default_generator.manual_seed(self._trainer.seed + policy.num_steps)
            bonus = self._regularised and self._algorithm.use_entropy_loss
            return policy.backward(samples, skyrl_loss, temperature, entropy=bonus).metrics

    def _terms(
        self, part: Any, logprobs: Tensor, entropies: Tensor, fraction: float
    ) -> tuple[Tensor, dict[str, Any]]:
        algorithm, mask, sampled = self._algorithm, part["loss_mask"], part.get("rollout_logprobs")
        loss, own = self._function(
            logprobs,
            part.get("action_log_probs"),
            part["advantages"],
            config=algorithm,
            loss_mask=mask,
            rollout_logprobs=sampled,
        )
        if not self._regularised:
            return loss, {"loss": loss.item()}
        entropy = masked_mean(entropies, mask)
        metrics = {"policy_loss": loss.item(), "policy_entropy": entropy.item()}
        metrics |= {f"loss_metrics/{name}": value for name, value in own.items()}
        metrics |= worker_utils.compute_minibatch_rollout_logprob_diff_metrics(logprobs, sampled, mask)
        if algorithm.use_entropy_loss:
            loss = loss - fraction * algorithm.entropy_loss_coef * entropy
        if algorithm.use_kl_loss:
            reference = part["base_action_log_probs"]
            per_token = compute_approx_kl(logprobs, reference, mask, algorithm.kl_estimator_type)
            kl = masked_mean(per_token, mask, dim=-1).mean()
            loss = loss + fraction * algorithm.kl_loss_coef * kl
            metrics["policy_kl"] = kl.item()
        return loss, metrics | {"final_loss": loss.item()}


class ValueLoss:
    """SkyRL's own function on its own micro-batches, weighted as its critic worker weights them."""

    def __init__(self, trainer_config: Any) -> None:
        self._trainer = trainer_config

    def backward(self, critic: TrainedModel, batch: Any) -> dict[str, float]:
        parts = list(_micro_batches(self._trainer, batch))
        is_by_tokens = self._trainer.max_tokens_per_microbatch > 0

        def value_loss(_: Sequence[Sample], rows: list[Tensor]) -> tuple[Tensor, dict[str, float]]:
            losses, metrics = [], defaultdict(list)
            padded = to_columns(rows, batch["loss_mask"].shape[1])
            for part in parts:
                values, mask = padded[part[ROW]], part["loss_mask"]
                loss, clipped = ppo_critic_loss(
                    values, part["values"], part["returns"], self._trainer.algorithm, mask
                )
                losses.append(loss * (len(part) / len(batch) if is_by_tokens else 1 / len(parts)))
                metrics["critic_loss"].append((losses[-1] if is_by_tokens else loss).item())
                metrics["values_mean"].append(masked_mean(values, mask).item())
                if clipped is not None:
                    metrics["values_clipfrac"].append(clipped)
            return torch.stack(losses).sum(), worker_utils.reduce_metrics(metrics)

        return critic.backward(response_samples(batch), value_loss).metrics
