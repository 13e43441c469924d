"""What FSDP2 and torch.distributed have in torch 2.13, for the releases before it.

The private names here are only reached on those releases, in which they can no longer change.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def reduce_unused_weights(units: list[Any]) -> None:
    """A weight that one worker did not use gets a zero gradient there, so that all reduce the same ones."""
    for unit in units:
        if hasattr(unit, "set_reduce_scatter_unused_params"):
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        else:
            unit.register_forward_hook(_start_gradients_at_zero)


def _start_gradients_at_zero(unit: Any, _: Any, output: Any) -> None:
    def fill(_: Tensor) -> None:  # after FSDP's own hook has gathered the weights
        for weight in unit.parameters():
            if weight.requires_grad and weight.grad is None and not isinstance(weight, DTensor):
                weight.grad = torch.zeros_like(weight)

    if output is None:  # the root's, around the start-up probes
        return
    hidden = output if isinstance(output, Tensor) else output[0]
    if hidden.requires_grad:
        hidden.register_hook(fill)


def reset_after_failure(root: Any, units: list[Any]) -> None:
    """Makes FSDP forget a forward or backward pass that an exception cut short."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    state_of: Any = fully_shard.state  # type: ignore[attr-defined]
    for state in map(state_of, units):
        state._training_state = TrainingState.IDLE
        if group := state._fsdp_param_group:
            group._training_state = TrainingState.IDLE
            group.finalize_backward()
    shared = state_of(root)
    shared._comm_ctx.post_forward_order = []
    shared._state_ctx.iter_forward_root = None
    shared._state_ctx.post_backward_final_callback_queued = False
