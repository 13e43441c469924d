"""Weights, gradients and optimizer state divided among workers by FSDP2."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from arctic_core.api.sampler_engine import WeightPiece
from arctic_core.engine.devices import keep_tensors_off_the_heap, release_memory, working_memory
from arctic_core.engine.distributed import fsdp_backports
from arctic_core.engine.distributed.roll_call import RollCall
from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.loading.text_part import other_towers, repeated_layers, text_decoder
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.precision import named_tensors, with_rounded
from arctic_core.errors import OtherWorkerError

T = TypeVar("T")

# Workers on CPUs share one memory, and for them gathering again is only a copy.
MAX_GATHERED_ON_CPU = 2 << 30


class _Root(nn.Module):
    """The engine leaves the model's own forward pass at the head, where FSDP would not see it end."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def gathered_budget(device_type: str, working_bytes: int, world_size: int) -> int:
    """The most that a model's weights and gradients may take to stay gathered through an op."""
    return min(working_bytes // world_size, MAX_GATHERED_ON_CPU) if device_type == "cpu" else working_bytes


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


def _take_values(module: nn.Module, replicated: list[str]) -> dict[str, Tensor]:
    """Leaves the weights on `meta`, since FSDP would move each whole one to the device to divide it."""
    values = named_tensors(module, remove_duplicate=False)
    blanks: dict[Tensor, nn.Parameter] = {}
    for name, tensor in values.items():
        is_weight = isinstance(tensor, nn.Parameter)
        device = "meta" if is_weight and name not in replicated else "cpu"
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if is_weight:  # a tied weight stays one
            blank = blanks.setdefault(tensor, nn.Parameter(blank, tensor.requires_grad))
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, blank)
    return values


class FsdpShards(Shards):
    def __init__(
        self, store: Any, rank: int, world_size: int, device: torch.device, timeout_s: float
    ) -> None:
        self.rank, self.world_size, self._device = rank, world_size, device
        self._units: list[Any] = []
        self._replicated: list[Any] = []
        self._roll_call = RollCall(device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout_s)
        )

    def shard(self, model: CausalLM) -> None:
        module, mesh = model.module, init_device_mesh(self._device.type, (self.world_size,))
        # A small model stays gathered through all of an op's micro-batches, which saves most of the traffic.
        size = sum(weight.nbytes * (1 + weight.requires_grad) for weight in module.parameters())
        budget = gathered_budget(self._device.type, working_memory(self._device), self.world_size)
        fits = size <= min(self.all_gather_scalar(budget))
        if self._device.type == "cpu" and not fits:  # gathered layers would leave holes between gradients
            keep_tensors_off_the_heap()
        self._is_mixed = model.dtype != torch.float32
        # FSDP gathers a layer in one type, so the few weights that must stay in fp32 are not divided.
        replicated = [
            name
            for name, weight in module.named_parameters()
            if weight.is_floating_point() and weight.dtype != model.dtype and name not in model.rounded_names
        ]
        values = _take_values(module, replicated)
        ignored = {module.get_parameter(name) for name in replicated}
        policy = MixedPrecisionPolicy(model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        divide: Any = partial(fully_shard, mesh=mesh, mp_policy=policy, ignored_params=ignored)
        layers = repeated_layers(module)
        # A tower that text never reaches is then never gathered, and gets no gradient and no weight decay.
        towers = [tower for tower in other_towers(module) if tower not in layers]
        if model.vision:  # workers encode different numbers of images, so that must take no collective
            layers, towers = repeated_layers(text_decoder(module)), []
        units = [divide(layer, reshard_after_forward=True) for layer in [*reversed(layers), *towers]]
        self._root: Any = divide(_Root(module), reshard_after_forward=False)
        self._units = [*units, self._root]
        self._root.to_empty(device=self._device)
        with torch.no_grad():
            for name, tensor in named_tensors(module, remove_duplicate=False).items():
                self.local(tensor).copy_(self.own_rows(values.pop(name), like=tensor))
        self._replicated = [module.get_parameter(name) for name in replicated]
        self._sum_gradients(mesh.get_group())
        self.keep_gathered(fits)
        release_memory()

    def _sum_gradients(self, group: Any) -> None:
        on_cpu = self._device.type == "cpu"
        gather = self._roll_call.announced(_all_gather_on_cpu if on_cpu else fsdp_backports.all_gather, group)
        reduce = self._roll_call.announced(
            _reduce_scatter_on_cpu if on_cpu else fsdp_backports.reduce_scatter, group
        )
        for unit in self._units:
            unit.set_custom_all_gather(gather)
            unit.set_custom_reduce_scatter(reduce)
            unit.set_gradient_divide_factor(1.0)  # the loss's weights already hold its mean
            unit.set_force_sum_reduction_for_comms(True)
        fsdp_backports.reduce_unused_weights(self._units)  # such as an expert that got no token here

    def keep_gathered(self, stays_gathered: bool) -> None:
        self._stays_gathered = stays_gathered
        for layer in self._units[:-1]:
            layer.set_reshard_after_forward(not stays_gathered)
            layer.set_reshard_after_backward(not stays_gathered)
        # The head is in the root, and runs between the root's forward and backward passes.
        self._root.set_reshard_after_backward(False, recurse=False)

    def all_gather_scalar(self, value: float) -> list[float]:
        return self._roll_call.values(value)

    @contextmanager
    def collective_op(self) -> Iterator[None]:
        try:
            yield
            self.barrier()
        except BaseException as error:
            if not isinstance(error, OtherWorkerError):
                traceback.clear_frames(error.__traceback__)  # to make room for the others' collectives
                with suppress(RuntimeError):  # the failure may be that a worker has died
                    self._roll_call.report_failure()
            if self._units:
                self._reset_after_failure()
            raise
        finally:
            for unit in self._units:
                unit.reshard()

    def _reset_after_failure(self) -> None:
        for weight in set(self._root.parameters()) - set(self._replicated):
            if not isinstance(weight, DTensor):  # gathered, with a gradient that was never reduced
                weight.grad = None
        fsdp_backports.reset_after_failure(self._root, self._units)

    def broadcast(self, value: T) -> T:
        self.barrier()
        box = [value]
        dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def with_weights(self, model: CausalLM, work: Callable[[], T]) -> T:
        buffers = model.rounded_names & dict(model.module.named_buffers()).keys()  # FSDP rounds the rest
        return with_rounded(model.module, buffers, model.dtype, work)

    def forward(self, run: Callable[[], T]) -> T:
        result: T = self._root(run)
        return result

    def backward(self, run: Callable[[], None], *, is_last: bool) -> None:
        # In bf16, FSDP would hold the unreduced sums where a failed pass cannot clear them.
        self._root.set_requires_gradient_sync(is_last or self._is_mixed or not self._stays_gathered)
        run()

    def finish_gradients(self) -> None:
        if trained := [weight for weight in self._replicated if weight.requires_grad]:
            own = [torch.zeros_like(each) if each.grad is None else each.grad for each in trained]
            total = torch.cat([each.flatten() for each in own])
            self.barrier()
            dist.all_reduce(total)
            for weight, gradient, part in zip(
                trained, own, total.split([each.numel() for each in own]), strict=True
            ):
                weight.grad = gradient.copy_(part.view_as(gradient))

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
