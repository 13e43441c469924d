"""Embeddings whose backward pass adds only the rows that were used.

A dense gradient is a new table of zeros for each micro-batch, which on a CPU costs a twentieth of a step.
"""

import torch
from torch import nn


def use_sparse_gradients(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Embedding) and layer.weight.requires_grad:
            layer.sparse = True
            layer.weight.register_post_accumulate_grad_hook(_keep_dense)


def _keep_dense(weight: torch.Tensor) -> None:
    """Autograd adds sparse rows to a dense gradient in place, but would keep a first one sparse."""
    if weight.grad is not None and weight.grad.is_sparse:
        weight.grad = torch.zeros_like(weight).add_(weight.grad)
