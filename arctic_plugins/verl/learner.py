"""What verl's trained models have in common: the schedule, the loop over mini-batches, and their folders."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensordict import TensorDict
from verl.utils import tensordict_utils as tu

from arctic_core import CheckpointError, folders
from arctic_plugins.adapter.exports import delete_export
from arctic_plugins.adapter.policy import TrainedModel
from arctic_plugins.verl.tensors import response_samples

STATE_FILE = "verl_state.json"
STATE_VERSION = 1
EXPORT_FOLDER = "huggingface"


def delete_saved(model: TrainedModel, folder: Path) -> None:
    """What `Learner.save` wrote there."""
    delete_export(folder / EXPORT_FOLDER)
    (folder / STATE_FILE).unlink(missing_ok=True)
    model.delete(folder)


class Learner:
    def __init__(self, model: TrainedModel, checkpoint: Any, lr_schedule: Callable[[int], float]) -> None:
        """`checkpoint` is verl's `CheckpointConfig`. The schedule advances once per batch, as in verl."""
        self.model = model
        self.num_updates = 0
        self._checkpoint = checkpoint
        self._lr_schedule = lr_schedule

    @property
    def learning_rate(self) -> float:
        return self._lr_schedule(self.num_updates)

    def update(
        self, data: TensorDict, backward: Callable[[TensorDict], dict[str, float]]
    ) -> dict[str, list[float]]:
        """One optimizer step for each mini-batch of each epoch. Returns the metrics."""
        keys = ("mini_batch_size", "epochs", "seed", "dataloader_kwargs")
        options = {key: tu.pop(data, key) for key in keys}
        metrics: defaultdict[str, list[float]] = defaultdict(list)
        for mini_batch in tu.make_iterator(data, **options):
            values = backward(mini_batch)
            step = self.model.step(self.learning_rate)
            values |= {"grad_norm": step.grad_norm, "skipped_steps": step.skipped}
            for name, value in values.items():
                metrics[name].append(float(value))
        self.num_updates += 1
        return metrics | {
            "shared_tokens": [self.model.shared_token_fraction(response_samples(data))],
            "skipped_steps": [sum(metrics["skipped_steps"])],
            "lr": [self.learning_rate],  # the next one, as verl logs it
            "mfu": [float("nan")],  # verl insists on the key, but the backend's peak rate is unknown
        }

    def save(self, path: str, tokenizer: Callable[[], tuple[Any, ...]] = tuple) -> None:
        """`tokenizer` gives the tokenizer and chat template for an export, where they are not the model's."""
        folder = Path(path).absolute()
        self.model.client.save_checkpoint(folder).result()
        if "hf_model" in self._checkpoint.save_contents:
            self.model.export(folder / EXPORT_FOLDER, *tokenizer())
        folder.mkdir(parents=True, exist_ok=True)
        state = {"format_version": STATE_VERSION, "num_updates": self.num_updates}
        folders.write_file(folder / STATE_FILE, json.dumps(state))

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
        contents = self._checkpoint.load_contents
        self.model.load(folder, weights_only="optimizer" not in contents)
        self.num_updates = state["num_updates"] if "extra" in contents else 0
