"""Trades computation for activation memory, layer by layer.

transformers' own activation checkpointing needs train mode, and so dropout; this works in eval mode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from arctic_core.engine.devices import working_memory
from arctic_core.engine.model import CausalLM
from arctic_core.errors import ConfigError

# What a typical layer saves for its backward pass, per token, in units of the hidden size.
SAVED_WIDTHS_PER_LAYER = 16


def _recipe_for(saved: Tensor) -> Callable[[], Tensor]:
    """Products and SiLUs are nearly half of the activations, and autograd keeps their inputs anyway."""
    node: Any = saved.grad_fn
    kind = node and node.name()
    if kind == "MulBackward0" and all(source for source, _ in node.next_functions):
        return lambda: node._saved_self * node._saved_other
    if kind == "SiluBackward0":
        return lambda: torch.nn.functional.silu(node._saved_self)
    kept = saved.detach()
    return lambda: kept


def _layers(model: CausalLM) -> list[GradientCheckpointingLayer]:
    return [layer for layer in model.module.modules() if isinstance(layer, GradientCheckpointingLayer)]


def activation_bytes_per_token(model: CausalLM) -> int:
    width: int = getattr(model.architecture, "hidden_size", 1)
    return max(1, len(_layers(model))) * SAVED_WIDTHS_PER_LAYER * width * model.dtype.itemsize


def enable_recomputation(model: CausalLM) -> None:
    """Under "auto", whole layers are recomputed only where their activations would not fit."""
    setting, layers = model.config.activation_checkpointing, _layers(model)
    if setting is True and not layers:
        raise ConfigError(
            f"activation_checkpointing=True, but {model.config.model_name!r} marks no layers for it. "
            'Use "auto".'
        )
    num_that_fit = working_memory(model.device) / activation_bytes_per_token(model)
    max_kept_tokens = {True: 0, False: torch.inf, "auto": num_that_fit}[setting]

    def run(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        if hidden.shape[:-1].numel() > max_kept_tokens:
            return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
        with torch.autograd.graph.saved_tensors_hooks(_recipe_for, lambda recipe: recipe()):
            return forward(*arguments, **keywords)

    for layer in layers:
        layer.forward = partial(run, layer.forward)
