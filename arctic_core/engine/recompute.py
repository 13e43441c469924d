"""Activation checkpointing that works in eval mode; transformers' own needs train mode, and so dropout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from arctic_core.engine.devices import working_memory
from arctic_core.engine.model import CausalLM
from arctic_core.errors import ConfigError

# What a typical layer saves for its backward pass, per token, in units of the hidden size.
SAVED_WIDTHS_PER_LAYER = 24


def enable_recomputation(model: CausalLM) -> None:
    """Under "auto", only for micro-batches whose activations would not fit the working memory."""
    setting = model.config.activation_checkpointing
    layers = [layer for layer in model.module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if setting is True and not layers:
        raise ConfigError(
            f'activation_checkpointing=True, but {model.config.model_name!r} marks no layers for it. Use "auto".'
        )
    if setting is False or not layers:
        return
    width = getattr(model.architecture, "hidden_size", 1)
    bytes_per_token = len(layers) * SAVED_WIDTHS_PER_LAYER * width * model.dtype.itemsize
    max_kept_tokens = 0 if setting is True else working_memory(model.device) // bytes_per_token

    def run(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        if torch.is_grad_enabled() and hidden.shape[:-1].numel() > max_kept_tokens:
            return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
        return forward(*arguments, **keywords)

    for layer in layers:
        layer.forward = partial(run, layer.forward)
