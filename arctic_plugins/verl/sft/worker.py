"""Replaces verl's `TrainingWorker` and its engine. It holds no model, and passes each call to the backend."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils as tu
from verl.workers.utils.losses import sft_loss

from arctic_core import Sample
from arctic_plugins.adapter import supervised
from arctic_plugins.adapter.rescue import Rescue
from arctic_plugins.adapter.supervised_reporter import HELD_OUT_LOSS, SupervisedReporter
from arctic_plugins.verl.learner import Learner
from arctic_plugins.verl.loss import as_numbers
from arctic_plugins.verl.sft.upstream import WorkerGroupHooks
from arctic_plugins.verl.tensors import to_model_output


def _weighted_samples(data: TensorDict) -> list[Sample]:
    """As in verl's loss, every target of the global batch counts the same."""
    supervised.refuse_images(any(tu.get(data, "multi_modal_inputs", ())))
    num_tokens = max(1, data["loss_mask"].values().sum().item())
    tu.assign_non_tensor(data, dp_size=1, batch_num_tokens=num_tokens)
    weights = [mask / num_tokens for mask in data["loss_mask"].unbind()]
    return supervised.weighted_samples(data["input_ids"].unbind(), weights)


class ArcticSFTWorker:
    """To verl's loop it is the only rank, so that each batch is the global one."""

    def __init__(self, reporter: SupervisedReporter) -> None:
        self.engine = self
        self.global_step = 0
        self.loss_fn: Any = partial(sft_loss, config=None)  # type: ignore[arg-type]
        self._reporter = reporter
        self._validation_losses: list[float] = []

    def connect(self, learner: Learner, rescue: Rescue, loader: Any, tokenizer: tuple[Any, ...]) -> None:
        """`tokenizer` is that of an export, with its chat template."""
        self._learner, self._rescue, self._loader, self._tokenizer = learner, rescue, loader, tokenizer

    def set_loss_fn(self, loss_fn: Callable[..., Any]) -> None:
        self.loss_fn = loss_fn

    @property
    def _has_verls_loss(self) -> bool:
        return getattr(self.loss_fn, "func", self.loss_fn) is sft_loss

    def _own_loss(
        self, data: TensorDict, _: object, logprobs: Sequence[Any]
    ) -> tuple[Tensor, dict[str, Any]]:
        outputs = {"log_probs": to_model_output(logprobs)}
        loss, metrics = self.loss_fn(model_output=outputs, data=data, dp_group=None)
        return loss, as_numbers(metrics)

    def train_batch(self, data: TensorDict) -> Any:
        self._reporter.finish_step()
        learner, model, samples = self._learner, self._learner.model, _weighted_samples(data)
        with self._reporter.timing("training"):
            if self._has_verls_loss:
                metrics = {"loss": supervised.backward(model, samples)}
            else:  # which may read log-probs outside the mask
                result = model.backward(
                    [Sample(row.token_ids) for row in samples], partial(self._own_loss, data)
                )
                metrics = result.metrics | {"loss": result.loss}
            with self._rescue.updating(self.global_step + 1, self._loader, None):
                metrics["grad_norm"] = model.step(learner.learning_rate).grad_norm
                learner.num_updates += 1
        self.global_step += 1
        self._validation_losses.clear()
        # verl logs the next rate, and insists on `mfu` although the backend's peak rate is unknown.
        metrics |= {"lr": learner.learning_rate, "mfu": float("nan")}
        figures = metrics | {"shared_tokens": model.shared_token_fraction(samples)}
        self._reporter.add(self.global_step, {f"train/{name}": value for name, value in figures.items()})
        return tu.get_tensordict({}, {"metrics": metrics})

    def infer_batch(self, data: TensorDict) -> Any:
        model, samples = self._learner.model, _weighted_samples(data)
        with self._reporter.timing("validation"), torch.no_grad():
            if self._has_verls_loss:
                loss = supervised.evaluate(model, samples)
            else:
                scores = model.client.fwd_no_grad(Sample(row.token_ids) for row in samples).result()
                loss = float(self._own_loss(data, samples, scores.logprobs)[0])
        self._validation_losses.append(loss)
        self._reporter.add(self.global_step, {HELD_OUT_LOSS: statistics.fmean(self._validation_losses)})
        return tu.get_tensordict({}, {"metrics": {"loss": loss}})

    def save_checkpoint(self, local_path: str, **_: Any) -> None:
        self._learner.save(local_path, lambda: self._tokenizer)

    def load_checkpoint(self, local_path: str) -> None:
        self._learner.load(local_path)

    def get_data_parallel_rank(self) -> int:
        return 0

    def get_data_parallel_size(self) -> int:
        return 1

    def get_data_parallel_group(self) -> None:
        return None

    def is_mp_src_rank_with_outputs(self) -> bool:
        return True

    def reset(self) -> None:
        """The trainer starts the backend once it knows that the run may go ahead."""

    def step_profile(self) -> None:
        """verl calls this even without a profiler."""


class ArcticSFTWorkerGroup(WorkerGroupHooks, ArcticSFTWorker):
    """For verl's Ray trainer, which expects futures."""

    def train_batch(self, data: TensorDict) -> Any:
        output = super().train_batch(data)
        return SimpleNamespace(get=lambda: output)

    def infer_batch(self, data: TensorDict) -> Any:
        output = super().infer_batch(data)
        return SimpleNamespace(get=lambda: output)
