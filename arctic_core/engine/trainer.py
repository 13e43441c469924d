"""The trainer: gradients, AdamW on fp32 weights, and what a checkpoint holds."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypedDict

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from arctic_core.api.batch import Batch
from arctic_core.api.config import ArcticRLClientConfig, OptimizerConfig
from arctic_core.api.losses import Loss
from arctic_core.api.results import CheckpointResult, LossResult, StepResult
from arctic_core.api.sampler_engine import Shapes, WeightPiece, differences
from arctic_core.api.samples import Columns, Ints
from arctic_core.engine.checkpoint.export import export
from arctic_core.engine.checkpoint.store import CheckpointStore, SavedCheckpoint
from arctic_core.engine.devices import free_memory, working_memory
from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.loaded_model import dtype_name, total_norm
from arctic_core.engine.loading.fused_lora import share_gradients
from arctic_core.engine.loading.lora import adapter_off
from arctic_core.engine.memory.activation_checkpointing import ActivationCheckpointing
from arctic_core.engine.memory.activation_reuse import ActivationCache
from arctic_core.engine.micro_batches import MicroBatch, micro_batches
from arctic_core.engine.model.long_prefix import PrefixKV
from arctic_core.engine.model.sparse_embeddings import use_sparse_gradients
from arctic_core.engine.optimizer import ADAM_STATE, MOMENTS, AdamW
from arctic_core.engine.scorer import Chunk, Head, Scorer
from arctic_core.errors import CheckpointError, StateError

# The rest is for a layer's temporaries, logits and the gathered weights.
FREE_MEMORY_SHARE = 0.5


class Weights(TypedDict):
    shapes: Shapes
    pieces: list[WeightPiece]
    """This rank's rows. They are live: the next step changes them."""
    version: int


class Trainer(Scorer):
    is_trained = True

    def __init__(
        self, config: ArcticRLClientConfig, device: torch.device, shards: Shards | None = None
    ) -> None:
        super().__init__(config, device, shards)
        self._checkpointing = ActivationCheckpointing(self.model)
        may_keep = self.shards.world_size == 1 and config.activation_checkpointing is not True
        self._activations = ActivationCache(self.model, self._checkpointing, allowed=may_keep)
        if self.shards.world_size == 1 and device.type == "cpu" and not self.model.rounded_names:
            use_sparse_gradients(self.model.module)
        self._is_reference = False
        self.global_step = 0
        self._parameters: dict[str, Any] = {
            name: parameter
            for name, parameter in self.model.module.named_parameters()
            if parameter.requires_grad
        }
        self._optimizer = AdamW(self.shards, offload=config.offload_optimizer)
        self._store = CheckpointStore(config, self.shards)
        self.outbox: Any = None
        """What a weight transfer has laid out for the sampler to fetch."""
        self._has_gradient = False
        # The client also tracks this, but cannot know of a failure in another attached client.
        self._gradient_is_partial = False

    def forward_without_adapter(
        self, batch: Batch, temperature: float, outputs: tuple[str, ...], top_k: int
    ) -> Columns:
        self._is_reference = True
        self._forget_stale_images()
        try:
            with adapter_off(self.model.module):
                return self.forward(batch, temperature, outputs, top_k)
        finally:
            self._is_reference = False
            self._forget_stale_images()

    def _forget_stale_images(self) -> None:
        """When the trained weights change. What a frozen tower has made stays good."""
        if self.model.vision and self.model.vision.encoder.is_trained:
            self.model.forget_images()

    def _run_passes(self, own: list[MicroBatch], head: Head) -> None:
        self._checkpointing.budget = self._activation_budget()
        super()._run_passes(own, head)

    def _activation_budget(self) -> int:
        """Gradients and moments that do not exist yet will come out of what is free now."""
        moments = 0 if self.config.offload_optimizer and self.model.device.type != "cpu" else len(MOMENTS)
        with torch.no_grad():
            to_come = sum(
                self.shards.local(each).nbytes
                * ((each.grad is None) + moments * (each not in self._optimizer.state))
                for each in self._parameters.values()
            )
        free = free_memory(self.model.device) - to_come
        return min(working_memory(self.model.device), int(free * FREE_MEMORY_SHARE))

    def _hidden_states(
        self, rows: list[Ints], past: PrefixKV | None, record: PrefixKV | None, num_held_tokens: int
    ) -> tuple[Tensor, list[Ints]]:
        self._checkpointing.num_held_tokens = num_held_tokens
        if not num_held_tokens:
            self._checkpointing.image_bytes = 0
        if past or record:
            return self.model.hidden_states(rows, past, record)
        if torch.is_grad_enabled():
            return self._activations.take(rows) or self.model.hidden_states(rows)
        if self._is_reference or self._encodes_across_passes or not self._activations.should_keep(rows):
            return self.model.hidden_states(rows)
        with torch.enable_grad():
            self._activations.keep(rows, states := self.model.hidden_states(rows))
        return states

    @property
    def _encodes_across_passes(self) -> bool:
        """Without prompt sharing, the rows of one image fill several micro-batches."""
        vision = self.model.vision
        return bool(vision and vision.encoder.is_trained and not self.model.shares_prompts)

    def _encoding_once(self, own: list[MicroBatch]) -> AbstractContextManager[None]:
        if not (self.model.vision and self._encodes_across_passes):
            return nullcontext()
        by_pass = (np.concatenate(each.rows) for each in own)
        return self.model.vision.encoder.across(np.unique(keys[keys < 0]).tolist() for keys in by_pass)

    def forward_backward(self, batch: Batch, loss: Loss, temperature: float) -> LossResult:
        try:
            with self.model.holding(batch.images):
                result = self._accumulate(batch, loss, temperature)
            self.shards.barrier()  # another worker may have failed in its last micro-batch
        except BaseException:
            self._gradient_is_partial = True
            raise
        self._has_gradient = True
        return result

    def _accumulate(self, batch: Batch, loss: Loss, temperature: float) -> LossResult:
        fields = {name: self.model.on_device(values) for name, values in batch.fields.items()}
        sums: defaultdict[str, Tensor] = defaultdict(lambda: self.model.on_device(0.0).double())

        def head(states: Tensor, chunks: list[Chunk]) -> Tensor:
            state_gradients: list[Any] = [states.detach()[:0]]
            for chunk in chunks:
                # Going back through the head chunk by chunk frees each chunk's logits before the next.
                own_states = states[chunk.states].detach().requires_grad_()
                targets = self.model.on_device(chunk.targets)
                inputs = {name: values[targets] for name, values in fields.items()}
                inputs |= self._score(own_states, chunk, temperature, loss.required_outputs)
                total, shares = loss.totals(inputs, batch.num_targets)
                total.backward()
                state_gradients.append(own_states.grad)
                for name, share in shares.items():
                    sums[name] += share
            return torch.cat(state_gradients)

        own = micro_batches(batch, self.model)
        self._activations.narrow_to(each.rows for each in own)
        with self._encoding_once(own):
            self._run_passes(own, head)
        num_tokens = sum(each.num_tokens(self.model) for each in own)
        totals = {name: float(total) for name, total in sums.items()}
        counts = {"num_targets": float(batch.num_targets), "num_computed_tokens": float(num_tokens)}
        return LossResult(totals.pop("loss", 0.0), totals | counts)

    def _free_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def discard_gradients(self) -> None:
        # Buffers that are freed and made again amid activations fragment the heap.
        if gradients := [self.shards.local(each.grad) for each in self._with_gradients().values()]:
            torch._foreach_zero_(gradients)
        self._has_gradient = self._gradient_is_partial = False
        self._activations.end_step()

    def step(self, learning_rate: float | None, optimizer: OptimizerConfig | None = None) -> StepResult:
        if self._gradient_is_partial:
            self.discard_gradients()
            raise StateError(
                "No step was taken, because an earlier fwd_bwd failed. The partial gradient is dropped; "
                "submit the whole batch again."
            )
        if not self._has_gradient:
            raise StateError("There is no gradient to apply. Call fwd_bwd before each step.")
        settings = optimizer or self.config.optimizer
        rate = settings.learning_rate(self.global_step) if learning_rate is None else learning_rate
        self.shards.finish_gradients()
        self._fill_in_gradients()
        trained = self._with_gradients()
        gradients = {name: each.grad for name, each in trained.items()}
        state = self._optimizer.state_for(trained.values())
        staging, scratch = self._optimizer.staging(state), self._shared.scratch()
        is_fused = self.config.lora and self.config.lora.fused
        distinct = share_gradients(gradients, self.shards.local) if is_fused else gradients
        own_norm = total_norm(piece.rows for piece in self.shards.pieces(distinct))
        norm = math.hypot(*self.shards.all_gather_scalar(own_norm))
        if skipped := not math.isfinite(norm):
            self.discard_gradients()
            return StepResult(norm, self.global_step, rate, skipped)
        if settings.max_grad_norm is not None and norm > settings.max_grad_norm:
            scale = settings.max_grad_norm / (norm + 1e-6)
            torch._foreach_mul_(list(map(self.shards.local, gradients.values())), scale)
        for weights in self._shared.writable(state, scratch):
            self._optimizer.step({each: state[each] for each in weights}, staging, settings, rate)
        self.global_step += 1
        self._forget_stale_images()
        self.discard_gradients()
        return StepResult(norm, self.global_step, rate, skipped)

    def _fill_in_gradients(self) -> None:
        """A weight that has ever had a gradient has one at every step, if only zeros, also after a load."""
        untouched = all(parameter.grad is None for parameter in self._parameters.values())
        for parameter in self._optimizer.state or (self._parameters.values() if untouched else ()):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _with_gradients(self) -> dict[str, Any]:
        return {name: each for name, each in self._parameters.items() if each.grad is not None}

    def empty_cache(self) -> None:
        self._activations.clear()
        if not self._has_gradient:
            self._free_gradients()
        super().empty_cache()

    def _shapes(self) -> Shapes:
        return {name: tuple(tensor.shape) for name, tensor in self.model.tensors().items()}

    def weights(self) -> Weights:
        if self.config.colocate:  # the sampler's turn on this device is next
            self.empty_cache()
        pieces = self.shards.pieces(self.model.tensors())
        return {"shapes": self._shapes(), "pieces": pieces, "version": self.global_step}

    def lend(self, piece: WeightPiece, dtypes: Mapping[str, str]) -> WeightPiece:
        """For a sampler in this process that wants `dtypes`. On a CPU, that spares it a copy of the model."""
        name, _, rows = piece
        weight: Any = self._parameters.get(name)
        is_whole = weight is not None and weight.shape == rows.shape
        if not is_whole or rows.device.type != "cpu" or dtype_name(rows) != dtypes.get(name):
            return piece
        keeps_gradient = weight in self._optimizer.state and not self.config.colocate
        return self._shared.lend(weight, piece, needs_gradient=keeps_gradient and weight.grad is None)

    def _named_moments(self, moments: Mapping[Any, Mapping[str, Tensor]]) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": moments[parameter][key]
            for name, parameter in self._parameters.items()
            if parameter in moments
            for key in ADAM_STATE
        }

    def save_checkpoint(self, path: str | None, sampler_state: dict[str, Any] | None) -> CheckpointResult:
        parts = {"model": self.model.tensors(), "optimizer": self._named_moments(self._optimizer.state)}
        return CheckpointResult(
            self._store.save(path, parts, self.global_step, sampler_state), self.global_step
        )

    def load_checkpoint(self, path: str | None, weights_only: bool) -> tuple[CheckpointResult, Any]:
        """Also returns the sampler's random state. Nothing changes unless the whole checkpoint fits."""
        saved = self._store.open(path)
        for part in ("model",) if weights_only else ("model", "optimizer"):
            saved.verify(part, self.shards)
        self.shards.barrier()
        self._check_weights_fit(saved)
        trained = [] if weights_only else self._saved_parameters(saved)
        self._shared.make_own()
        self.shards.barrier()
        self.discard_gradients()
        self._free_gradients()
        moments = self._optimizer.state = self._optimizer.state_for(trained)
        self.model.forget_images()
        saved.read_into("model", self.model.tensors(), self.shards)
        if trained:
            saved.read_into("optimizer", self._named_moments(moments), self.shards)
        self.global_step = 0 if weights_only else saved.record.global_step
        self._store.catalogue.continue_from(saved, weights_only=weights_only)
        sampler_state = None if weights_only else saved.record.sampler_state
        return CheckpointResult(str(saved.folder), self.global_step), sampler_state

    def _check_weights_fit(self, saved: SavedCheckpoint) -> None:
        problems = differences(self._shapes(), saved.shapes("model"))
        self._store.catalogue.check_origin(saved, [f"tensors {problems}"] if problems else [])

    def _saved_parameters(self, saved: SavedCheckpoint) -> list[Any]:
        """Those for which it has Adam's state."""
        shapes = saved.shapes("optimizer")
        names = {key.rpartition("/")[0] for key in shapes} & self._parameters.keys()
        expected = {
            f"{name}/{key}": () if key == "step" else self._parameters[name].shape
            for name in names
            for key in ADAM_STATE
        }
        if problems := differences(expected, shapes):
            raise CheckpointError(
                f"The optimizer state in {saved.folder} does not fit. Tensors {problems}. "
                "Pass weights_only=True to load without it."
            )
        return [parameter for name, parameter in self._parameters.items() if name in names]

    def delete_checkpoint(self, path: str) -> None:
        self._store.delete(path)

    def export_hf(self, path: str, adapter_only: bool = False) -> CheckpointResult:
        try:
            export(self, path, adapter_only=adapter_only)
        except SafetensorError as error:  # its word for a full disk
            raise CheckpointError(
                f"Cannot export to {path}: {error}. Give a folder on a disk with room."
            ) from error
        return CheckpointResult(path, self.global_step)

    def _held_tensors(self) -> list[Tensor]:
        gradients = [each.grad for each in self._with_gradients().values()]
        moments = self._named_moments(self._optimizer.state).values()
        on_device = [each for each in moments if each.device.type == self.model.device.type]
        return [*super()._held_tensors(), *gradients, *on_device]
