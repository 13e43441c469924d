"""Weights, gradients and optimizer state divided among workers by FSDP2."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from arctic_core.api.sampler_engine import WeightPiece
from arctic_core.engine.devices import release_memory, working_memory
from arctic_core.engine.distributed import fsdp_backports
from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.loading.text_part import other_towers
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.errors import OtherWorkerError

T = TypeVar("T")


class _Root(nn.Module):
    """The engine leaves the model's own forward pass at the head, where FSDP would not see it end."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class _AfterHealthCheck:
    """One of FSDP's collectives, entered only when every worker is known to be about to."""

    def __init__(self, health_check: Callable[[], Any], collective: Callable[..., Any]) -> None:
        self._health_check, self._collective = health_check, collective

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self._health_check()
        return self._collective(output_tensor, input_tensor, **options)


def _exchange(outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
    others = [rank for rank in range(dist.get_world_size()) if rank != dist.get_rank()]
    transfers: list[Any] = [dist.irecv(incoming[rank], rank) for rank in others]
    transfers += [dist.isend(outgoing[rank], rank) for rank in others]
    for transfer in transfers:
        transfer.wait()


def _all_gather_on_cpu(output: Tensor, own: Tensor, **_: Any) -> None:
    """gloo's own all-gather and reduce-scatter take twice as long, as they copy through staging buffers."""
    parts = output.chunk(dist.get_world_size())
    if parts[dist.get_rank()].data_ptr() != own.data_ptr():
        parts[dist.get_rank()].copy_(own)
    _exchange([own] * len(parts), parts)


def _reduce_scatter_on_cpu(output: Tensor, whole: Tensor, **_: Any) -> None:
    parts = whole.chunk(dist.get_world_size())
    received = [
        part if rank == dist.get_rank() else torch.empty_like(part) for rank, part in enumerate(parts)
    ]
    _exchange(parts, received)
    torch.add(received[0], received[1], out=output)
    for part in received[2:]:
        output += part


class FsdpShards(Shards):
    """A worker that fails, as for lack of memory, says so at the next health check. So no collective is left
    half entered, the others stop too, and all keep their weights."""

    def __init__(
        self, store: Any, rank: int, world_size: int, device: torch.device, timeout_s: float
    ) -> None:
        self.rank, self.world_size, self._device = rank, world_size, device
        self._units: list[Any] = []
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout_s)
        )

    def shard(self, model: CausalLM) -> None:
        if model.logits_path == "replayed":  # a replay gathers every layer, and workers differ in how often
            model.logits_path = "full_forward"
        mesh = init_device_mesh(self._device.type, (self.world_size,))
        # A small model stays gathered through all of an op's micro-batches, which saves most of the traffic.
        size = sum(weight.nbytes * (1 + weight.requires_grad) for weight in model.module.parameters())
        with self.collective_op():
            fits = size <= min(self.all_gather_scalar(working_memory(self._device)))
        layers = [layer for layer in model.module.modules() if isinstance(layer, GradientCheckpointingLayer)]
        # A tower that text never reaches is then never gathered, and gets no gradient and no weight decay.
        towers = [tower for tower in other_towers(model.module) if tower not in layers]
        units: list[Any] = [
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
            for layer in [*reversed(layers), *towers]
        ]
        # The head is in the root, and runs after the root's forward pass.
        self._root: Any = fully_shard(_Root(model.module), mesh=mesh, reshard_after_forward=False)
        self._units = [*units, self._root]
        on_cpu = self._device.type == "cpu"
        gather: Any = _all_gather_on_cpu if on_cpu else fsdp_backports.all_gather
        reduce: Any = _reduce_scatter_on_cpu if on_cpu else fsdp_backports.reduce_scatter
        for unit in self._units:
            unit.set_custom_all_gather(_AfterHealthCheck(self.barrier, gather))
            unit.set_custom_reduce_scatter(_AfterHealthCheck(self.barrier, reduce))
            unit.set_gradient_divide_factor(1.0)  # the loss's weights already hold its mean
            unit.set_force_sum_reduction_for_comms(True)
        fsdp_backports.reduce_unused_weights(self._units)  # such as an expert that got no token here
        self.keep_gathered(fits)
        model.device = self._device
        release_memory()

    def keep_gathered(self, stays_gathered: bool) -> None:
        self._stays_gathered = stays_gathered
        for layer in self._units[:-1]:
            layer.set_reshard_after_forward(not stays_gathered)
        self._root.set_reshard_after_backward(not stays_gathered)

    def _health_check(self, value: float, *, failed: bool) -> Tensor:
        answers = torch.empty(self.world_size * 2, dtype=torch.float64)
        fsdp_backports.all_gather(answers, torch.tensor([value, failed], dtype=torch.float64))
        return answers.view(self.world_size, 2)

    def all_gather_scalar(self, value: float) -> list[float]:
        values, failed = self._health_check(value, failed=False).T.tolist()
        if any(failed):
            raise OtherWorkerError(f"Worker {failed.index(1)} failed.")
        return list(values)

    @contextmanager
    def collective_op(self) -> Iterator[None]:
        try:
            yield
            self.barrier()
        except BaseException as error:
            if not isinstance(error, OtherWorkerError):
                with suppress(RuntimeError):  # the failure may be that a worker has died
                    self._health_check(0.0, failed=True)
            if self._units:
                self._reset_after_failure()
            raise
        finally:
            for unit in self._units:
                unit.reshard()

    def _reset_after_failure(self) -> None:
        for weight in self._root.parameters():
            if not isinstance(weight, DTensor):  # gathered, with a gradient that was never reduced
                weight.grad = None
        fsdp_backports.reset_after_failure(self._root, self._units)

    def broadcast(self, value: T) -> T:
        self.barrier()
        box = [value]
        dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def forward(self, run: Callable[[], T], *, is_last: bool) -> T:
        self._root.set_requires_gradient_sync(is_last or not self._stays_gathered)
        result: T = self._root(run)
        return result

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def _first_row(self, tensor: Tensor) -> int:
        return self.rank * -(-len(tensor) // self.world_size)

    def own_rows(self, whole: Tensor, like: Tensor) -> Tensor:
        return whole[self._first_row(like) :][: len(like.to_local())] if isinstance(like, DTensor) else whole

    def all_gather(self, tensor: Tensor) -> Tensor:
        self.barrier()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def pieces(self, tensors: Mapping[str, Any]) -> list[WeightPiece]:
        return [
            WeightPiece(name, self._first_row(tensor), tensor.to_local())
            if isinstance(tensor, DTensor)
            else WeightPiece(name, 0, tensor)
            for name, tensor in tensors.items()
            if isinstance(tensor, DTensor) or self.rank == 0
        ]
