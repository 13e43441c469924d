"""What every role has: a model on a device, which can sleep and be compared with another role's."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from arctic_core.config import ArcticRLClientConfig
from arctic_core.engine.devices import release_memory
from arctic_core.engine.loading import load_tokenizer
from arctic_core.engine.model import CausalLM
from arctic_core.engine.probe import choose_paths
from arctic_core.jobs import Capabilities, Feature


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


def differences(own: Mapping[str, Tensor], shapes: Mapping[str, Iterable[int]]) -> str:
    """Names the tensors that are missing from `shapes`, extra or of another shape. Empty if none are."""
    problems = {
        "missing": [name for name in own if name not in shapes],
        "unexpected": [name for name in shapes if name not in own],
        "wrong shape": [name for name in own if name in shapes and tuple(shapes[name]) != own[name].shape],
    }
    return "; ".join(f"{kind}: {', '.join(names[:5])}" for kind, names in problems.items() if names)


class Resident:
    def __init__(
        self, config: ArcticRLClientConfig, device: torch.device, *, for_sampling: bool = False
    ) -> None:
        self.config = config
        # The reference model computes exactly as the trainer does, so that KL starts at 0.
        self.model = CausalLM(config, device, fp32_weights=not for_sampling)
        self.tokenizer = load_tokenizer(config)
        self._asleep = False
        choose_paths(self.model, for_sampling=for_sampling)

    def capabilities(self) -> Capabilities:
        return Capabilities(
            vocab_size=self.model.vocab_size,
            max_seq_len=self.model.max_seq_len,
            has_tokenizer=self.tokenizer is not None,
            shares_prompts=self.model.shares_prompts,
            features=frozenset(Feature),
        )

    def fingerprint(
        self, dtypes: Mapping[str, str] | None = None
    ) -> tuple[float, dict[str, tuple[str, int]]]:
        """The weights' norm, and each tensor's type and checksum once rounded to `dtypes`.

        A norm alone would not show a missed update at an RL learning rate.
        """
        checksums = {}
        tensors = self.model.tensors()
        for name, tensor in tensors.items():
            dtype = (dtypes or {}).get(name) or str(tensor.dtype).removeprefix("torch.")
            bits = tensor.to(getattr(torch, dtype)).flatten()
            bits = bits.view({2: torch.int16, 4: torch.int32}.get(bits.element_size(), torch.uint8))
            checksums[name] = dtype, int(bits.sum(dtype=torch.int64))
        return total_norm(tensor for tensor in tensors.values() if tensor.is_floating_point()), checksums

    def empty_cache(self) -> None:
        release_memory()

    def sleep(self) -> None:
        self._asleep = True
        self._move_to(torch.device("cpu"))
        release_memory()

    def wake(self) -> None:
        if self._asleep:
            self._move_to(self.model.device)
            self._asleep = False

    def _move_to(self, device: torch.device) -> None:
        self.model.module.to(device)
