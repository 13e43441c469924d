"""The trainer: gradients, AdamW on fp32 weights, and what a checkpoint holds."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from arctic_core.batch import Batch
from arctic_core.config import ArcticRLClientConfig, OptimizerConfig
from arctic_core.engine.checkpoints import CheckpointStore, SavedCheckpoint
from arctic_core.engine.export import merge_adapter, write_adapter, write_model
from arctic_core.engine.recompute import enable_recomputation
from arctic_core.engine.resident import differences, total_norm
from arctic_core.engine.scorer import Scorer
from arctic_core.errors import CheckpointError, StateError
from arctic_core.folders import new_folder
from arctic_core.losses import Loss
from arctic_core.results import CheckpointResult, LossResult, StepResult
from arctic_core.samples import Floats

ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class Trainer(Scorer):
    def __init__(self, config: ArcticRLClientConfig, device: torch.device) -> None:
        super().__init__(config, device)
        enable_recomputation(self.model)
        self.global_step = 0
        self._parameters: dict[str, Any] = {
            name: parameter
            for name, parameter in self.model.module.named_parameters()
            if parameter.requires_grad
        }
        self._optimizer = torch.optim.AdamW(self._parameters.values(), fused=True)
        self._store = CheckpointStore(config)
        self._has_gradient = False
        # The client also tracks this, but cannot know of a failure in another attached client.
        self._gradient_is_partial = False

    def forward_without_adapter(self, **arguments: Any) -> tuple[Floats, Floats | None]:
        assert self.model.adapter is not None
        with self.model.adapter.disable_adapter():
            return self.forward(**arguments)

    def forward_backward(self, batch: Batch, loss: Loss, temperature: float) -> LossResult:
        self.wake()
        try:
            result = self._accumulate(batch, loss, temperature)
        except BaseException:
            self._gradient_is_partial = True
            raise
        self._has_gradient = True
        return result

    def _accumulate(self, batch: Batch, loss: Loss, temperature: float) -> LossResult:
        fields = {name: self.model.on_device(values) for name, values in batch.fields.items()}
        sums: defaultdict[str, Tensor] = defaultdict(lambda: self.model.on_device(0.0).double())
        num_tokens = 0
        for micro_batch in self._micro_batches(batch):
            states, chunks = self._predicting_states(micro_batch)
            state_gradients = []
            for chunk in chunks:
                # Going back through the head chunk by chunk frees each chunk's logits before the next.
                own_states = states[chunk.states].detach().requires_grad_()
                targets = self.model.on_device(chunk.targets)
                inputs = {name: values[targets] for name, values in fields.items()}
                inputs |= self._score(own_states, chunk, temperature, loss.needs_entropy)
                total, shares = loss.totals(inputs, batch.num_targets)
                total.backward()
                state_gradients.append(own_states.grad)
                for name, share in shares.items():
                    sums[name] += share
            if states.requires_grad:  # not under an adapter on the head alone
                states.backward(torch.cat([each for each in state_gradients if each is not None]))
            num_tokens += self.model.num_tokens(micro_batch.rows)
        totals = {name: float(total) for name, total in sums.items()}
        counts = {"num_targets": float(batch.num_targets), "num_computed_tokens": float(num_tokens)}
        return LossResult(totals.pop("loss", 0.0), totals | counts)

    def discard_gradients(self) -> None:
        # Buffers that are freed and made again amid activations fragment the heap.
        self._optimizer.zero_grad(set_to_none=False)
        self._has_gradient = self._gradient_is_partial = False

    def step(self, learning_rate: float | None, optimizer: OptimizerConfig | None = None) -> StepResult:
        if self._gradient_is_partial:
            self.discard_gradients()
            raise StateError(
                "No step was taken, because an earlier fwd_bwd failed. The partial gradient is dropped; "
                "submit the whole batch again."
            )
        if not self._has_gradient:
            raise StateError("There is no gradient to apply. Call fwd_bwd before each step.")
        self.wake()
        settings = optimizer or self.config.optimizer
        rate = settings.learning_rate(self.global_step) if learning_rate is None else learning_rate
        gradients = self._gradients()
        norm = total_norm(gradients)
        if skipped := not math.isfinite(norm):
            self.discard_gradients()
            return StepResult(norm, self.global_step, rate, skipped)
        if settings.max_grad_norm is not None and norm > settings.max_grad_norm:
            torch._foreach_mul_(gradients, settings.max_grad_norm / (norm + 1e-6))
        self._optimizer.param_groups[0].update(
            settings.model_dump(include={"betas", "eps", "weight_decay"}), lr=rate
        )
        self._optimizer.step()
        self.global_step += 1
        self.discard_gradients()
        return StepResult(norm, self.global_step, rate, skipped)

    def _gradients(self) -> list[Tensor]:
        """A weight that has ever had a gradient has one at every step, if only zeros, also after a load."""
        untouched = all(parameter.grad is None for parameter in self._parameters.values())
        for parameter in self._optimizer.state or (self._parameters.values() if untouched else ()):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]

    def empty_cache(self) -> None:
        if not self._has_gradient:
            self._optimizer.zero_grad(set_to_none=True)
        super().empty_cache()

    def weights(self) -> tuple[dict[str, Tensor], int]:
        """The live tensors, which the next step changes, and their version."""
        return self.model.tensors(), self.global_step

    def save_checkpoint(self, path: str | None, sampler_state: dict[str, Any] | None) -> CheckpointResult:
        moments = {
            f"{name}/{key}": self._optimizer.state[parameter][key]
            for name, parameter in self._parameters.items()
            if parameter in self._optimizer.state
            for key in ADAM_STATE
        }
        parts = {"model": self.model.tensors(), "optimizer": moments}
        return CheckpointResult(
            self._store.save(path, parts, self.global_step, sampler_state), self.global_step
        )

    def load_checkpoint(self, path: str | None, weights_only: bool) -> tuple[CheckpointResult, Any]:
        """Also returns the sampler's random state. Nothing changes unless the whole checkpoint fits."""
        saved = self._store.open(path)
        weights, own = saved.tensors("model"), self.model.tensors()
        if problems := differences(own, {name: tensor.shape for name, tensor in weights.items()}):
            raise CheckpointError(
                f"The checkpoint in {saved.folder} is of {saved.manifest.model_name!r} and does not fit "
                f"model_name={self.config.model_name!r} with lora={self.config.lora!r}. Tensors {problems}."
            )
        if (lora := self.config.lora) and saved.manifest.lora_alpha != lora.alpha:
            raise CheckpointError(
                f"The adapter in {saved.folder} has alpha={saved.manifest.lora_alpha}, and this client has "
                f"{lora.alpha}. Set lora.alpha to match."
            )
        moments = {} if weights_only else self._saved_moments(saved)
        for name, tensor in own.items():
            tensor.copy_(weights[name])
        self.discard_gradients()
        self._optimizer.zero_grad(set_to_none=True)
        self._optimizer.state.clear()
        for parameter, state in moments.items():
            self._optimizer.state[parameter] = {
                key: state[key].to(parameter.device, copy=True) for key in state
            }
        self.global_step = 0 if weights_only else saved.manifest.global_step
        if not weights_only:
            self._store.continue_run(saved)
        sampler_state = None if weights_only else saved.manifest.sampler_state
        return CheckpointResult(str(saved.folder), self.global_step), sampler_state

    def _saved_moments(self, saved: SavedCheckpoint) -> dict[Any, dict[str, Tensor]]:
        tensors = saved.tensors("optimizer")
        names = {key.rpartition("/")[0] for key in tensors} & self._parameters.keys()
        expected = {
            f"{name}/{key}": torch.empty(()) if key == "step" else self._parameters[name]
            for name in names
            for key in ADAM_STATE
        }
        if problems := differences(expected, {key: tensor.shape for key, tensor in tensors.items()}):
            raise CheckpointError(
                f"The optimizer state in {saved.folder} does not fit. Tensors {problems}. "
                "Pass weights_only=True to load without it."
            )
        return {
            self._parameters[name]: {key: tensors[f"{name}/{key}"] for key in ADAM_STATE} for name in names
        }

    def delete_checkpoint(self, path: str) -> None:
        self._store.delete(path)

    def export_hf(self, path: str, adapter_only: bool = False) -> CheckpointResult:
        with new_folder(path) as draft:
            if self.model.adapter is None:
                write_model(draft, self.model.module, self.tokenizer)
            else:
                write_adapter(draft, self.model.adapter)
                if not adapter_only:
                    merge_adapter(self.config, draft)
        return CheckpointResult(path, self.global_step)

    def _move_to(self, device: torch.device) -> None:
        super()._move_to(device)
        for state in self._optimizer.state.values():
            state.update({key: tensor.to(device) for key, tensor in state.items()})
