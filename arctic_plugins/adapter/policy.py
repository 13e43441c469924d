"""What the adapters have in common on the training side."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from arctic_core import (
    ArcticRLClient,
    Batch,
    CheckpointError,
    ConfigError,
    Feature,
    ForwardResult,
    Image,
    LossResult,
    Model,
    Prompt,
    Sample,
    StepResult,
    folders,
)
from arctic_core.adapter_kit import row_key
from arctic_plugins.adapter import exports


def samples_from_tails(
    rows: Sequence[Any], images: Sequence[Sequence[Image]] = (), **tails: Sequence[Any]
) -> list[Sample]:
    """Each of `tails` is a field of `Sample`, with an array for each row that covers only the row's end.

    `images` has a list for each row. Their tokens have no log-probs, so they leave the `loss_mask`.
    """

    def whole(tail: Any, length: int) -> NDArray[np.float32]:
        values = np.zeros(length, np.float32)
        values[length - len(tail) :] = torch.as_tensor(tail).detach().float().numpy()
        return values

    def sample(index: int, row: Any) -> Sample:
        fields = {name: whole(column[index], len(row)) for name, column in tails.items()}
        if own := images[index] if images else ():
            fields["loss_mask"] *= Prompt(row, own).keyed_ids >= 0
        return Sample(row, images=own, **fields)

    return [sample(index, row) for index, row in enumerate(rows)]


def rate_by_step(
    lr: float, scheduler: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Callable[[int], float]:
    """A framework's own scheduler as a function, so that a resumed run needs only the step count."""
    built = scheduler(torch.optim.SGD([torch.zeros(())], lr=lr), *arguments, **keywords)
    if not hasattr(built, "lr_lambdas"):
        raise ConfigError(f"The scheduler {type(built).__name__} depends on more than the step. Use another.")
    return lambda step: float(lr * built.lr_lambdas[0](step))


def entropy_for_logging(scores: ForwardResult) -> list[NDArray[np.float32]]:
    """Where the backend has no entropy, a sampled token's negative log-prob estimates it without bias."""
    return scores.entropies or [-row for row in scores.logprobs]


class TrainedModel:
    """A trainer, with a memory of what its present weights have scored. Nothing else may step it."""

    def __init__(self, client: Model, outputs: Sequence[str], *, adapter_only: bool = False) -> None:
        self.client = client
        self.num_steps = 0
        self._adapter_only = adapter_only
        self._outputs = outputs
        self._scored: dict[tuple[bytes, bytes, float], dict[str, Any]] = {}

    @staticmethod
    def _key(sample: Sample, temperature: float) -> tuple[bytes, bytes, float]:
        return row_key(sample.keyed_ids), sample.loss_mask.tobytes(), temperature

    def has_scored(self, samples: Sequence[Sample], temperature: float) -> bool:
        return all(self._key(sample, temperature) in self._scored for sample in samples)

    def score(self, samples: Sequence[Sample], temperature: float = 1.0) -> ForwardResult:
        keys = [self._key(sample, temperature) for sample in samples]
        if new := {key: sample for key, sample in zip(keys, samples, strict=True) if key not in self._scored}:
            found = self.client.fwd_no_grad(new.values(), temperature, outputs=self._outputs).result()
            for index, key in enumerate(new):
                self._scored[key] = {name: rows[index] for name, rows in found.outputs.items()}
        return ForwardResult({name: [self._scored[key][name] for key in keys] for name in self._outputs})

    def backward(
        self,
        samples: Sequence[Sample],
        loss: Callable[..., Any],
        temperature: float = 1.0,
        *,
        entropy: bool = False,
    ) -> LossResult:
        """Accumulate the gradient of a framework's own loss function."""
        scores = self.score(samples, temperature)
        return self.client.fwd_bwd(samples, loss, temperature, entropy=entropy, scores=scores).result()

    def shared_token_fraction(self, samples: Sequence[Sample]) -> float:
        """The share of tokens that the backend saves because these rows have them in common."""
        batch = Batch.of(samples)
        shared = 1 - batch.num_unique_tokens / max(1, len(batch.token_ids))
        return self.client.capabilities.shares_prompts * shared

    def forget_scores(self) -> None:
        self._scored.clear()

    def step(self, learning_rate: float) -> StepResult:
        self.forget_scores()
        result = self.client.step(learning_rate).result()
        self.num_steps = result.global_step
        return result

    def load(self, folder: Path, *, weights_only: bool = False) -> None:
        self.forget_scores()
        self.num_steps = self.client.load_checkpoint(folder, weights_only=weights_only).result().global_step

    def export(self, folder: Path, tokenizer: Any = None, chat_template: str | None = None) -> None:
        def write(draft: Path) -> None:
            self.client.export_hf(draft, adapter_only=self._adapter_only).result()
            if tokenizer is not None:
                exports.write_tokenizer(draft, tokenizer, chat_template)

        exports.place_export(folder, write)

    def delete(self, folder: Path) -> None:
        """Through the client, because the folder may only point to a checkpoint on a service."""
        with suppress(CheckpointError):  # it is gone already, or was never whole
            self.client.delete_checkpoint(folder).result()
        folders.remove_if_empty(folder)


class Policy(TrainedModel):
    """It scores with entropies if the backend has them, because both frameworks log them."""

    client: ArcticRLClient

    def __init__(self, client: ArcticRLClient, *, merge_lora: bool = False) -> None:
        outputs = ["logprobs", *["entropy"] * (Feature.ENTROPY in client.capabilities.features)]
        super().__init__(client, outputs, adapter_only=bool(client.config.lora and not merge_lora))
