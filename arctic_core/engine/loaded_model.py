"""What every role has: a model on a device, which can sleep and be compared with another role's."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.jobs import Capabilities, Feature
from arctic_core.api.sampler_engine import Fingerprint
from arctic_core.engine.devices import release_memory
from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.loading import scalar_head
from arctic_core.engine.loading.pretrained import load_tokenizer
from arctic_core.engine.memory.lending import SharedWeights
from arctic_core.engine.memory.offload import Offloaded
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.probe import choose_paths


def total_norm(tensors: Iterable[Tensor]) -> float:
    # Row by row and then in fp64: one fp32 sum over a whole embedding is off in the fourth digit.
    squares = [
        torch.linalg.vector_norm(torch.atleast_1d(tensor), dim=-1, dtype=torch.float32)
        .double()
        .square()
        .sum()
        for tensor in tensors
    ]
    return float(torch.stack(squares).sum().sqrt())


def bit_checksum(tensor: Tensor) -> int:
    bits = tensor.flatten()
    return int(
        bits.view({2: torch.int16, 4: torch.int32}.get(bits.element_size(), torch.uint8)).sum(
            dtype=torch.int64
        )
    )


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


class LoadedModel:
    is_trained = False

    def __init__(
        self,
        config: ArcticRLClientConfig,
        device: torch.device,
        shards: Shards | None = None,
        *,
        for_sampling: bool = False,
    ) -> None:
        self.config = config
        self.shards = shards or Shards()
        self._offloaded: Offloaded | None = None
        self._shared = SharedWeights()
        with self.shards.collective_op():
            self.model = CausalLM(
                config, device, fp32_weights=self.is_trained, deferred=self.shards.world_size > 1
            )
            self.tokenizer = load_tokenizer(config)
            self.shards.shard(self.model)
            probes = partial(self.shards.forward, partial(self._probe, for_sampling=for_sampling))
            with torch.no_grad():
                self.shards.with_weights(self.model, probes)
        if device.type == "cuda" and self.model.shares_prompts:
            # Only here, because torch's compiler is slow to import.
            from arctic_core.engine.gpu_kernels import choose_gpu_kernels

            with self.shards.collective_op():
                choose_gpu_kernels(self.model, self.shards, for_sampling=for_sampling)

    def _probe(self, *, for_sampling: bool) -> None:
        def on_all_workers(holds: bool) -> bool:
            return all(self.shards.all_gather_scalar(holds))

        with nullcontext() if self.config.head == "lm" else scalar_head.removed(self.model.module):
            choose_paths(self.model, on_all_workers, for_sampling=for_sampling)

    def capabilities(self) -> Capabilities:
        return Capabilities(
            vocab_size=self.model.vocab_size,
            max_seq_len=self.model.max_seq_len,
            has_tokenizer=self.tokenizer is not None,
            shares_prompts=self.model.shares_prompts,
            features=frozenset(Feature),
            image_token_id=self.model.vision.placeholder if self.model.vision else None,
        )

    def fingerprint(self, dtypes: Mapping[str, str] | None = None) -> Fingerprint:
        """Of this worker's rows, once rounded to `dtypes`. A norm alone would not show a missed update."""
        pieces = self.shards.pieces(self.model.tensors())
        checksums: dict[str, tuple[str, int | None]] = {}
        for name, _, rows in pieces:
            dtype = (dtypes or {}).get(name) or dtype_name(rows)
            checksums[name] = dtype, bit_checksum(rows.to(getattr(torch, dtype)))
        return total_norm(piece.rows for piece in pieces if piece.rows.is_floating_point()), checksums

    def empty_cache(self) -> None:
        self.model.forget_images()
        release_memory()

    def sleep(self) -> None:
        if self._offloaded is None:
            self.empty_cache()
            self._shared.make_own()
            with torch.no_grad():
                self._offloaded = Offloaded(map(self.shards.local, self._held_tensors()))
            release_memory()

    def wake(self) -> None:
        if self._offloaded is not None:
            self._offloaded.restore()
            self._offloaded = None

    def _held_tensors(self) -> list[Tensor]:
        return list(self.model.module.parameters())
