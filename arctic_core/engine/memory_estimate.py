"""The memory that a worker needs, worked out from its model's config alone.

This is the least with which it can run a full micro-batch. Where there is more, the engine uses it: for
activations in place of recomputing them, for kept scoring passes, and for the sampler's cache.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from arctic_core.api.config import ArcticRLClientConfig, JobConfig, LoraConfig
from arctic_core.api.jobs import SAMPLER_FEATURES, Role
from arctic_core.engine.decoding.cache_budget import CACHE_SHARE
from arctic_core.engine.devices import WORKING_MEMORY_SHARE, pick_dtype, working_memory
from arctic_core.engine.distributed.fsdp import gathered_budget
from arctic_core.engine.loading import lora, pretrained
from arctic_core.engine.loading.text_part import other_towers, output_head, repeated_layers
from arctic_core.engine.model.causal_lm import ENOUGH_CPU_TOKENS
from arctic_core.engine.model.packing import CHEAP_CUT
from arctic_core.engine.optimizer import MOMENTS
from arctic_core.engine.scorer import LOGITS_PER_CHUNK
from arctic_core.engine.vllm.arguments import FEATURES, engine_arguments
from arctic_core.engine.vllm.choice import installed_version
from arctic_core.errors import ArcticError

FP32 = torch.float32.itemsize
# Python, PyTorch and transformers in a process that has trained, with its heap's gaps. Measured on Linux.
LIBRARY_BYTES = 1100 << 20
# An allowance for CUDA's context, its kernels' workspaces and NCCL's buffers. It has not been measured.
CUDA_BYTES = 2 << 30
# How many fp32 tensors of a chunk's size the head holds at once, in scoring and in training.
LOGIT_COPIES = {False: 2, True: 3}


@dataclass(frozen=True)
class Device:
    type: str
    num_bytes: int
    dtype: torch.dtype
    """What `dtype="auto"` means on it."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """One of this machine's. The CPU's memory is within the limits of a container."""
        dtype = pick_dtype(ArcticRLClientConfig(model_name="any"), device)
        return cls(device.type, int(working_memory(device) / WORKING_MEMORY_SHARE), dtype)


@dataclass(frozen=True)
class Weights:
    """Numbers of parameters."""

    trained: int
    frozen: int

    @classmethod
    def of(cls, weights: Iterable[Tensor]) -> Self:
        sizes = [(each.numel(), each.requires_grad) for each in weights]
        return cls(*(sum(size for size, trained in sizes if trained is kind) for kind in (True, False)))

    @property
    def total(self) -> int:
        return self.trained + self.frozen


@dataclass(frozen=True)
class Widths:
    """How many numbers an average layer has for each token."""

    hidden: int
    outputs: int
    """Of its projections and its attention. Autograd saves about as many."""
    norm_inputs: int
    """Norms save these in fp32."""
    keys_and_values: int

    @classmethod
    def of(cls, text: Any, layers: list[Any]) -> Self:
        num_heads = getattr(text, "num_attention_heads", 1)
        num_kv_heads = getattr(text, "num_key_value_heads", None) or num_heads
        key = (
            getattr(text, "qk_head_dim", None)
            or getattr(text, "head_dim", None)
            or text.hidden_size // num_heads
        )
        value = getattr(text, "v_head_dim", None) or key
        parts = [(path.rpartition(".")[2], part) for layer in layers for path, part in layer.named_modules()]
        outputs = sum(_num_outputs(part, getattr(text, "num_experts_per_tok", 1)) for _, part in parts)
        by_head = {"q_norm": num_heads * key, "k_norm": num_kv_heads * key}
        norms = [by_head.get(name, text.hidden_size) for name, part in parts if "Norm" in type(part).__name__]
        return cls(
            hidden=text.hidden_size,
            outputs=outputs // len(layers) + num_heads * value,
            norm_inputs=sum(norms) // len(layers),
            keys_and_values=num_kv_heads * (key + value),
        )


@dataclass(frozen=True)
class ModelShape:
    weights: Weights
    largest_layer: Weights
    outside_layers: Weights
    num_layers: int
    widths: Widths
    vocab_size: int
    architecture: Any


def model_shape(config: ArcticRLClientConfig) -> ModelShape:
    adapter = config.lora and config.lora.replace(adapter_path=None)
    vision = config.images, config.freeze_vision_tower
    return _model_shape(config.model_name, config.trust_remote_code, config.head, adapter, *vision)


@cache
def _model_shape(
    name: str, trust: bool, head: str, adapter: LoraConfig | None, images: bool, is_tower_frozen: bool
) -> ModelShape:
    config = ArcticRLClientConfig(
        model_name=name, trust_remote_code=trust, images=images, freeze_vision_tower=is_tower_frozen
    )
    architecture = pretrained.load_architecture(config)
    text = architecture.get_text_config()
    with pretrained.as_model_error(config):
        module = pretrained.meta_model(config, architecture, whole=images)
        towers = {part for tower in other_towers(module) for part in tower.modules()}
        layers = [layer for layer in repeated_layers(module) if layer not in towers] or [module]
        widths = Widths.of(text, layers)  # before an adapter adds projections of its own
        if adapter:
            # With the adapter in place, this tries any adapted routers in a pass, which `meta` cannot run.
            with torch.device("meta"), suppress(RuntimeError):
                lora.add_adapter(module, config, adapter, for_training=False)
        for part in towers if is_tower_frozen or not images else ():  # text alone never reaches them
            part.requires_grad_(False)
        if head != "lm":
            del output_head(module).weight
    # With images, a tower stays gathered, as the embeddings do.
    in_layers = {weight for part in (*layers, *(() if images else towers)) for weight in part.parameters()}
    return ModelShape(
        weights=Weights.of(module.parameters()),
        largest_layer=max((Weights.of(layer.parameters()) for layer in layers), key=lambda each: each.total),
        outside_layers=Weights.of(set(module.parameters()) - in_layers),
        num_layers=len(layers),
        widths=widths,
        vocab_size=text.vocab_size if head == "lm" else 1,
        architecture=text,
    )


def _num_outputs(part: Any, experts_per_token: int) -> int:
    if isinstance(part, nn.Linear | Conv1D):
        return int(part.nf if isinstance(part, Conv1D) else part.out_features)
    # Each of a token's experts also gets its own copy of the input.
    stacked = [each for each in part.parameters(recurse=False) if each.ndim == 3 and min(each.shape) > 1]
    return sum(experts_per_token * sum(each.shape[1:]) for each in stacked)


@dataclass(frozen=True)
class Footprint:
    """One worker's bytes on each of its devices, without what its process takes whatever it runs."""

    held: dict[str, int]
    """What stays between ops, by what it is for."""
    working: dict[str, int]
    """What an op takes on top."""
    on_host: int = 0
    """What a GPU's worker keeps in the host's memory."""
    loading: int = 0
    """What passes through the host's memory at once while the worker starts."""

    @property
    def parts(self) -> dict[str, int]:
        return {name: size for name, size in (self.held | self.working).items() if size}

    @property
    def total(self) -> int:
        return sum(self.parts.values())


def footprint(job: JobConfig, device: Device) -> Footprint:
    worker = _Worker(job, device)
    return {Role.TRAINING: worker.trainer, Role.LOG_PROB: worker.scorer, Role.SAMPLING: worker.sampler}[
        job.role
    ]()


class _Worker:
    def __init__(self, job: JobConfig, device: Device) -> None:
        self._config, self._device, self._shape = job.config, device, model_shape(job.config)
        self._max_seq_len = pretrained.max_seq_len(job.config, self._shape.architecture)
        self._num_shards = job.gpus_per_worker if job.role is Role.SAMPLING else job.num_workers
        dtype = device.dtype if job.config.dtype == "auto" else getattr(torch, job.config.dtype)
        self._itemsize: int = dtype.itemsize
        # Without `max_seq_len`, rows are taken to fit a micro-batch. A longer row goes alone.
        self._longest_row, limit = job.config.max_seq_len or 0, _micro_batch_limit(job.config, device)
        self._num_tokens = max(limit, self._longest_row)
        self._with_prefix = limit + self._longest_row
        """A long prefix's pass waits for the backward passes of its micro-batches."""
        self._saved_by_layer = (
            self._shape.widths.outputs * self._itemsize + self._shape.widths.norm_inputs * FP32
        )
        self._cache_bytes_per_token = (
            self._shape.num_layers * self._shape.widths.keys_and_values * self._itemsize
        )

    def trainer(self) -> Footprint:
        shape, itemsize = self._shape, self._itemsize
        master = FP32 * shape.weights.trained // self._num_shards
        weights = master + itemsize * shape.weights.frozen // self._num_shards
        offloaded = len(MOMENTS) * master * (self._config.offload_optimizer and self._device.type != "cpu")
        held = {"weights": weights, "gradients": master, "optimizer": len(MOMENTS) * master - offloaded}
        recomputes = self._config.activation_checkpointing is not False
        by_layer = shape.widths.hidden * itemsize if recomputes else self._saved_by_layer
        activations = shape.num_layers * self._with_prefix * by_layer
        activations += 2 * self._longest_row * self._cache_bytes_per_token  # a prefix's, and their gradients
        # The head is done with a micro-batch before the backward pass reaches the layers.
        activations += max(2 * self._num_tokens * self._saved_by_layer, self._logits(is_trained=True))
        if self._num_shards > 1:
            copies = self._gathered(is_trained=True)
        else:
            copies = itemsize * shape.weights.trained * (itemsize != FP32)
        return self._footprint(held, {"copies of weights": copies, "activations": activations}, offloaded)

    def scorer(self) -> Footprint:
        copies = self._gathered(is_trained=False) if self._num_shards > 1 else 0
        activations = self._forward() + self._longest_row * self._cache_bytes_per_token
        return self._footprint(self._frozen(), {"copies of weights": copies, "activations": activations})

    def sampler(self) -> Footprint:
        config, length = self._config, self._max_seq_len
        if not uses_vllm(config, self._device):
            cache = int(
                (self._longest_row or min(length, self._num_tokens))
                * self._cache_bytes_per_token
                / CACHE_SHARE
            )
            return self._footprint(self._frozen(), {"cache": cache, "activations": self._forward()})
        # vLLM starts only with room for the longest row that the model takes, within its share of the device.
        cache = (config.max_cache_tokens or length) * self._cache_bytes_per_token // self._num_shards
        share = engine_arguments(config, "auto", length)["gpu_memory_utilization"]
        outside = int((1 - share) * self._device.num_bytes) * (self._device.type != "cpu")
        working = {
            "cache": cache,
            "activations": self._forward(),
            "outside vLLM's share": max(0, outside - CUDA_BYTES),
        }
        return Footprint(self._frozen(), working)

    def _footprint(self, held: dict[str, int], working: dict[str, int], on_host: int = 0) -> Footprint:
        loads_whole = self._num_shards == 1 and self._device.type != "cpu"
        return Footprint(held, working, on_host, held["weights"] * loads_whole)

    def _frozen(self) -> dict[str, int]:
        return {"weights": self._itemsize * self._shape.weights.total // self._num_shards}

    def _forward(self) -> int:
        return max(self._num_tokens * self._saved_by_layer, self._logits(is_trained=False))

    def _logits(self, *, is_trained: bool) -> int:
        count = min(LOGITS_PER_CHUNK[self._device.type], self._num_tokens * self._shape.vocab_size)
        return count * FP32 * LOGIT_COPIES[is_trained]

    def _gathered(self, *, is_trained: bool) -> int:
        """FSDP's whole copies of weights and of their gradients, and its buffers for exchanging them."""
        shape, itemsize = self._shape, self._itemsize
        whole, layer, root = shape.weights, shape.largest_layer, shape.outside_layers
        stored = itemsize * whole.total + is_trained * (2 * FP32 - itemsize) * whole.trained
        working = int(self._device.num_bytes * WORKING_MEMORY_SHARE)
        stays = stored <= gathered_budget(self._device.type, working, self._num_shards)
        weights = itemsize * (whole.total + layer.total if stays else root.total + 3 * layer.total)
        unreduced = whole.trained if stays and itemsize == FP32 else root.trained + layer.trained
        return weights + is_trained * (itemsize * unreduced + FP32 * layer.trained)


def _micro_batch_limit(config: ArcticRLClientConfig, device: Device) -> int:
    limit, longest = config.max_tokens_per_micro_batch, config.max_seq_len
    if longest and device.type == "cpu":  # where a micro-batch ends as soon as little would be repeated
        return min(limit, max(ENOUGH_CPU_TOKENS, int(longest / CHEAP_CUT)) + longest)
    return limit


def uses_vllm(config: ArcticRLClientConfig, device: Device) -> bool:
    """As far as that shows before it starts."""
    if config.sampler == "auto" and device.type == "cuda":
        with suppress(ArcticError):
            installed_version()
            return config.features & SAMPLER_FEATURES <= FEATURES
    return config.sampler == "vllm"
