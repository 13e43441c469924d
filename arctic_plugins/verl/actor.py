"""What verl asks of its actor and reference model, done through the client."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass

from arctic_core import ArcticRLClient, Feature
from arctic_plugins.adapter.policy import Policy, entropy_for_logging
from arctic_plugins.verl import optimizers
from arctic_plugins.verl.distillation import DistillationLoss, Teachers
from arctic_plugins.verl.learner import Learner, delete_saved
from arctic_plugins.verl.loss import ActorLoss
from arctic_plugins.verl.tensors import response_samples, to_model_output


class Actor:
    def __init__(
        self,
        config: DictConfig,
        client: ArcticRLClient,
        *,
        merge_lora: bool = False,
        teachers: Teachers | None = None,
    ) -> None:
        """`config` is `actor_rollout_ref.actor`, once verl knows the number of training steps."""
        self._config = omega_conf_to_dataclass(config)
        self._client = client
        self._policy = Policy(client, merge_lora=merge_lora)
        self._loss = DistillationLoss(self._config, teachers) if teachers else ActorLoss(self._config)
        self._learner = Learner(
            self._policy, self._config.checkpoint, optimizers.schedule(self._config.optim)
        )
        self._saved: list[Path] = []
        self._num_to_keep: int | None = None

    def log_probs(self, data: TensorDict, *, reference: bool) -> TensorDict:
        samples, temperature = response_samples(data), tu.get(data, "temperature")
        wants_entropy = tu.get(data, "calculate_entropy", False)
        if reference or tu.get(data, "no_lora_adapter", False):
            entropy = wants_entropy and Feature.ENTROPY in self._client.capabilities.features
            scored = self._client.fwd_no_grad(samples, temperature, True, entropy=entropy).result()
        else:
            if not self._learner.num_updates:  # no step drops the scores while a critic warms up
                self._policy.forget_scores()
            scored = self._policy.score(samples, temperature)
        columns = {"log_probs": scored.logprobs}
        if wants_entropy:
            columns["entropy"] = entropy_for_logging(scored)
        return tu.get_tensordict({name: to_model_output(rows) for name, rows in columns.items()})

    def update(self, data: TensorDict) -> TensorDict:
        self._loss.prepare(data)
        metrics = self._learner.update(data, partial(self._loss.backward, self._policy))
        if "rollout_log_probs" in data:
            gaps = (data["old_log_probs"].values() - data["rollout_log_probs"].values()).abs()
            metrics["logprob_gap"] = [float(gaps[data["loss_mask"].values().bool()].mean())]
        return tu.get_tensordict({}, {"metrics": metrics})

    def save(
        self, path: str, num_to_keep: int | None, tokenizer: Callable[[], tuple[Any, ...]] = tuple
    ) -> None:
        self._learner.save(path, tokenizer)
        folder = Path(path).absolute()
        self._saved = [*(saved for saved in self._saved if saved != folder), folder]
        self._num_to_keep = num_to_keep

    def prune(self) -> None:
        """A worker's part in verl's contract. Our trainer also prunes what was saved before a resume."""
        while self._num_to_keep and 0 < self._num_to_keep < len(self._saved):
            delete_saved(self._policy, self._saved.pop(0))

    def load(self, path: str) -> None:
        self._learner.load(path)
