"""Replaces the `WorkerDispatch` of SkyRL's SFT trainer. It passes each call to the backend."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from skyrl.backends.skyrl_train.distributed.dispatch import WorkerOutput
from torch import Tensor

from arctic_core import UnsupportedError
from arctic_plugins.adapter import supervised
from arctic_plugins.skyrl.sft.run import SFTRun
from arctic_plugins.skyrl.sft.tensors import to_columns, to_samples

LOSS = "cross_entropy"


def _check_loss(loss_fn: str | None) -> None:
    if loss_fn != LOSS:
        raise UnsupportedError(
            f"SFT on the Arctic backend has no loss_fn={loss_fn!r}. Use {LOSS!r}, and put each token's "
            "weight in the batch's loss_mask."
        )


class ArcticSFTDispatch:
    def __init__(self, run: Callable[[], SFTRun], dp_size: int) -> None:
        """`run` starts the backend when it is first called, so that none waits for the data to load."""
        self._run, self._dp_size = run, dp_size

    def dp_size(self, model: str) -> int:
        return self._dp_size

    def _logprobs(self, data: Any) -> Tensor:
        samples = to_samples(data, torch.ones(len(data["sequences"]), data.metadata["response_length"]))
        return to_columns(data, self._run().policy.client.fwd_no_grad(samples).result().logprobs)

    def _token_outputs(self, data: Any, is_wanted: bool) -> list[dict[str, Any]]:
        """As SkyRL's workers give them: as many of a row's last columns as it has targets."""
        if not is_wanted:
            return [{} for _ in data["sequences"]]
        outputs = []
        for logprobs, weights in zip(self._logprobs(data), data["loss_mask"], strict=True):
            start = len(weights) - int((weights > 0).sum())
            columns = {"logprobs": logprobs, "elementwise_loss": -logprobs * weights}
            outputs.append({name: values[start:].tolist() for name, values in columns.items()})
        return outputs

    def forward(
        self,
        model: str,
        data: Any,
        loss_fn: str | None = None,
        loss_fn_config: Any = None,
        *,
        return_per_token_outputs: bool = True,
    ) -> WorkerOutput:
        if loss_fn is None:
            return WorkerOutput(loss_fn_outputs=[{"logprobs": row.tolist()} for row in self._logprobs(data)])
        _check_loss(loss_fn)
        run = self._run()
        with run.reporter.timing("validation"):
            loss = supervised.evaluate(run.policy, to_samples(data, data["loss_mask"]))
        outputs = self._token_outputs(data, return_per_token_outputs)
        return WorkerOutput(loss_fn_outputs=outputs, metrics={"loss": loss})

    def forward_backward(
        self,
        model: str,
        data: Any,
        loss_fn: str | None = None,
        loss_fn_config: Any = None,
        *,
        return_per_token_outputs: bool = True,
    ) -> WorkerOutput:
        _check_loss(loss_fn)
        run, outputs = self._run(), self._token_outputs(data, return_per_token_outputs)
        metrics = {"loss": run.backward(to_samples(data, data["loss_mask"])), "lr": run.learning_rate}
        metrics["response_length"] = data.metadata["response_length"]
        return WorkerOutput(loss_fn_outputs=outputs, metrics=metrics)

    def optim_step(self, model: str) -> float:
        return self._run().step()

    def save_checkpoint(self, model: str, ckpt_dir: str, tokenizer: Any = None) -> None:
        self._run().save(Path(ckpt_dir).absolute())

    def load_checkpoint(
        self,
        model: str,
        ckpt_dir: str,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
    ) -> None:
        self._run().policy.load(Path(ckpt_dir).absolute(), weights_only=not load_optimizer_states)

    def save_hf_model(self, model: str, export_dir: str, tokenizer: Any) -> None:
        run = self._run()
        with run.reporter.timing("saving"):
            run.policy.export(Path(export_dir).absolute(), tokenizer)

    def finalize_pending_saves(self, model: str) -> None:
        """A save is whole when it returns."""

    def release_optimizer_state_files(self, model: str) -> None:
        """The backend keeps none."""
