"""A role's share of the model. One worker has all of it; `fsdp.py` divides it among several."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor

from arctic_core.api.sampler_engine import WeightPiece
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.precision import with_rounded

T = TypeVar("T")


class Shards:
    rank = 0
    world_size = 1

    def shard(self, model: CausalLM) -> None:
        """Leave this worker with only its share, on its device."""

    @contextmanager
    def collective_op(self) -> Iterator[None]:
        """Every worker enters this for the same op. If one fails inside, they all do."""
        yield

    def all_gather_scalar(self, value: float) -> list[float]:
        """Each worker's value, once all have got this far."""
        return [value]

    def barrier(self) -> None:
        self.all_gather_scalar(0.0)

    def broadcast(self, value: T) -> T:
        return value

    def with_weights(self, model: CausalLM, work: Callable[[], T]) -> T:
        """All the passes of an op, with the weights in the type that they compute in."""
        return with_rounded(model.module, model.rounded_names, model.dtype, work)

    def forward(self, run: Callable[[], T]) -> T:
        """One micro-batch's forward pass. Every worker must run as many."""
        return run()

    def backward(self, run: Callable[[], None], *, is_last: bool) -> None:
        """Its backward pass. Every worker must take the two kinds in the same order."""
        run()

    def finish_gradients(self) -> None:
        """Sums over the workers what the backward passes have not."""

    def local(self, tensor: Tensor) -> Tensor:
        return tensor

    def own_rows(self, whole: Tensor, like: Tensor) -> Tensor:
        return whole

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor

    def pieces(self, tensors: Mapping[str, Any]) -> list[WeightPiece]:
        """This worker's rows. Among all workers, each row appears once."""
        return [WeightPiece(name, 0, tensor) for name, tensor in tensors.items()]
