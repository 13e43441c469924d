"""What verl asks of its actor and reference model, done through the client."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.torch_functional import get_constant_schedule_with_warmup, get_cosine_schedule_with_warmup

from arctic_core import ArcticRLClient, CheckpointError, Feature, folders
from arctic_plugins.adapter.exports import delete_export
from arctic_plugins.adapter.policy import Policy, entropy_for_logging, rate_by_step
from arctic_plugins.verl.loss import ActorLoss
from arctic_plugins.verl.tensors import response_samples, to_model_output

STATE_FILE = "verl_state.json"
STATE_VERSION = 1
EXPORT_FOLDER = "huggingface"


def _schedule(optim: Any) -> Callable[[int], float]:
    """verl's own schedule, which advances once per batch and not per mini-batch."""
    total, warmup = optim.total_training_steps, optim.lr_warmup_steps or 0
    warmup = warmup if warmup > 0 else int(optim.lr_warmup_steps_ratio * total)
    if optim.lr_scheduler_type == "cosine":
        shape = {key: optim[key] for key in ("min_lr_ratio", "num_cycles", "zero_indexed_step")}
        return rate_by_step(optim.lr, get_cosine_schedule_with_warmup, warmup, total, **shape)
    return rate_by_step(optim.lr, get_constant_schedule_with_warmup, warmup)


def delete_saved(policy: Policy, folder: Path) -> None:
    """What `Actor.save` wrote there."""
    delete_export(folder / EXPORT_FOLDER)
    (folder / STATE_FILE).unlink(missing_ok=True)
    policy.delete(folder)


class Actor:
    def __init__(self, config: DictConfig, client: ArcticRLClient, *, merge_lora: bool = False) -> None:
        """`config` is `actor_rollout_ref.actor`, once verl knows the number of training steps."""
        self._config = omega_conf_to_dataclass(config)
        self._client = client
        self._policy = Policy(client, merge_lora=merge_lora)
        self._loss = ActorLoss(self._config)
        self._lr_schedule = _schedule(self._config.optim)
        self._num_updates = 0
        self._saved: list[Path] = []
        self._num_to_keep: int | None = None

    def log_probs(self, data: TensorDict, *, reference: bool) -> TensorDict:
        samples, temperature = response_samples(data), tu.get(data, "temperature")
        wants_entropy = tu.get(data, "calculate_entropy", False)
        if reference or tu.get(data, "no_lora_adapter", False):
            entropy = wants_entropy and Feature.ENTROPY in self._client.capabilities.features
            scored = self._client.fwd_no_grad(samples, temperature, True, entropy=entropy).result()
        else:
            scored = self._policy.score(samples, temperature)
        columns = {"log_probs": scored.logprobs}
        if wants_entropy:
            columns["entropy"] = entropy_for_logging(scored)
        return tu.get_tensordict({name: to_model_output(rows) for name, rows in columns.items()})

    def update(self, data: TensorDict) -> TensorDict:
        """One optimizer step for each mini-batch of each epoch."""
        lr = self._lr_schedule(self._num_updates)
        keys = ("mini_batch_size", "epochs", "seed", "dataloader_kwargs")
        options = {key: tu.pop(data, key) for key in keys}
        metrics: defaultdict[str, list[float]] = defaultdict(list)
        for mini_batch in tu.make_iterator(data, **options):
            values = self._loss.backward(self._policy, mini_batch)
            step = self._policy.step(lr)
            values |= {"grad_norm": step.grad_norm, "skipped_steps": step.skipped}
            for name, value in values.items():
                metrics[name].append(float(value))
        self._num_updates += 1
        metrics["shared_tokens"] = [self._policy.shared_token_fraction(response_samples(data))]
        if "rollout_log_probs" in data:
            gaps = (data["old_log_probs"].values() - data["rollout_log_probs"].values()).abs()
            metrics["logprob_gap"] = [float(gaps[data["loss_mask"].values().bool()].mean())]
        metrics["skipped_steps"] = [sum(metrics["skipped_steps"])]
        metrics["lr"] = [self._lr_schedule(self._num_updates)]  # the next one, as verl logs it
        metrics["mfu"] = [float("nan")]  # verl insists on the key, but the backend's peak rate is unknown
        return tu.get_tensordict({}, {"metrics": dict(metrics)})

    def save(
        self, path: str, num_to_keep: int | None, tokenizer: Callable[[], tuple[Any, ...]] = tuple
    ) -> None:
        """`tokenizer` gives the tokenizer and chat template for an export, where they are not the model's."""
        folder = Path(path).absolute()
        self._client.save_checkpoint(folder).result()
        if "hf_model" in self._config.checkpoint.save_contents:
            self._policy.export(folder / EXPORT_FOLDER, *tokenizer())
        folder.mkdir(parents=True, exist_ok=True)
        state = {"format_version": STATE_VERSION, "num_updates": self._num_updates}
        folders.write_file(folder / STATE_FILE, json.dumps(state))
        self._saved = [*(saved for saved in self._saved if saved != folder), folder]
        self._num_to_keep = num_to_keep

    def prune(self) -> None:
        """A worker's part in verl's contract. Our trainer also prunes what was saved before a resume."""
        while self._num_to_keep and 0 < self._num_to_keep < len(self._saved):
            delete_saved(self._policy, self._saved.pop(0))

    def load(self, path: str) -> None:
        folder = Path(path).absolute()
        try:
            state = json.loads((folder / STATE_FILE).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{folder} is not a whole checkpoint of the Arctic backend: {error}. To start afresh, change "
                "trainer.default_local_dir or set trainer.resume_mode=disable."
            ) from error
        if state["format_version"] != STATE_VERSION:
            raise CheckpointError(f"{folder} was written by a newer release. Upgrade arctic-plugins.")
        contents = self._config.checkpoint.load_contents
        self._policy.load(folder, weights_only="optimizer" not in contents)
        self._num_updates = state["num_updates"] if "extra" in contents else 0
