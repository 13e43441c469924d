"""Trades computation for activation memory, layer by layer.

transformers' own activation checkpointing needs train mode, and so dropout; this works in eval mode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from arctic_core.engine.devices import working_memory
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.saved_tensors import recomputing
from arctic_core.errors import ConfigError

# What a typical layer saves for its backward pass, per token, in units of the hidden size.
SAVED_WIDTHS_PER_LAYER = 16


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
    max_saved_tokens = {True: 0, False: torch.inf, "auto": num_that_fit}[setting]

    def run(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        if hidden.shape[:-1].numel() > max_saved_tokens:
            return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
        with recomputing():
            return forward(*arguments, **keywords)

    for layer in layers:
        layer.forward = partial(run, layer.forward)
