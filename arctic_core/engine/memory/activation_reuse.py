"""Activations of a scoring forward pass, cached for the backward pass over the same rows.

Both frameworks, and every loss function, score a batch and then train on it. Only a micro-batch with
exactly the same rows is reused, so the gradient has the same bits either way.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor

from arctic_core.api.row_keys import row_key
from arctic_core.api.samples import Ints
from arctic_core.engine.memory.activation_checkpointing import ActivationCheckpointing
from arctic_core.engine.model.causal_lm import CausalLM

Activations = tuple[Tensor, list[Ints]]

# Of the activations' budget. A micro-batch that was not cached needs its own on top.
CACHE_FRACTION = 0.5


class ActivationCache:
    def __init__(self, model: CausalLM, checkpointing: ActivationCheckpointing, *, allowed: bool) -> None:
        self._model, self._checkpointing = model, checkpointing
        self._share = allowed * CACHE_FRACTION
        # A kept pass may hold a rounded copy of the weights of its own.
        rounded = (each for name, each in model.module.named_parameters() if name in model.rounded_names)
        self._bytes_per_pass = sum(each.numel() for each in rounded) * model.dtype.itemsize
        self._cached: dict[tuple[bytes, ...], Activations] = {}
        self._num_bytes = 0
        self._scored: set[int] = set()
        # Memory is spent only once a program has trained on what it scored.
        self._is_worthwhile = self._was_wanted = False

    @staticmethod
    def _key(rows: Sequence[Ints]) -> tuple[bytes, ...]:
        return tuple(map(row_key, rows))

    def should_keep(self, rows: Sequence[Ints]) -> bool:
        self._scored.add(hash(self._key(rows)))
        cost: int = self._model.num_tokens(rows) * self._checkpointing.bytes_per_token + self._bytes_per_pass
        fits = self._is_worthwhile and self._num_bytes + cost <= self._share * self._checkpointing.budget
        self._num_bytes += cost * fits
        return fits

    def keep(self, rows: Sequence[Ints], states: Activations) -> None:
        self._cached[self._key(rows)] = states
        self._num_bytes += self._checkpointing.image_bytes

    def narrow_to(self, micro_batches: Iterable[Sequence[Ints]]) -> None:
        """Frees all but these, which are about to be trained on. They are read only if any was scored."""
        keys = set(map(self._key, micro_batches)) if self._scored else set()
        self._was_wanted |= not self._scored.isdisjoint(map(hash, keys))
        self._cached = {key: states for key, states in self._cached.items() if key in keys}
        self._num_bytes = 0

    def take(self, rows: Sequence[Ints]) -> Activations | None:
        return self._cached.pop(self._key(rows), None)

    def clear(self) -> None:
        self.narrow_to(())

    def end_step(self) -> None:
        self._is_worthwhile, self._was_wanted = self._was_wanted, False
        self._scored.clear()
        self.clear()
