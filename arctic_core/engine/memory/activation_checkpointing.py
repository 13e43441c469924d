"""Trades computation for activation memory, layer by layer.

transformers' own activation checkpointing needs train mode, and so dropout; this works in eval mode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from arctic_core.engine.loading.text_part import repeated_layers, text_decoder
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.saved_tensors import recomputing
from arctic_core.errors import ConfigError

# What a typical layer saves for its backward pass, per token, in units of the hidden size.
SAVED_WIDTHS_PER_LAYER = 16
# On fewer tokens, what a layer saves whatever their number would distort a measurement.
FEWEST_MEASURED_TOKENS = 32
# Of the budget, what a vision tower may take before the decoder runs.
IMAGE_SHARE = 0.5


class ActivationCheckpointing:
    """Under "auto", whole layers are recomputed only where their activations would not fit."""

    def __init__(self, model: CausalLM) -> None:
        self._setting, layers = model.config.activation_checkpointing, repeated_layers(model.module)
        if self._setting is True and not layers:
            raise ConfigError(
                f"activation_checkpointing=True, but {model.config.model_name!r} marks no layers for it. "
                'Use "auto".'
            )
        self.budget = 0
        """The bytes that the activations of the running op may take."""
        self.num_held_tokens = 0
        """Those of the passes that are waiting for their backward pass, such as a long prefix's."""
        width: int = getattr(model.architecture, "hidden_size", 1)
        self._typical = SAVED_WIDTHS_PER_LAYER * width * model.dtype.itemsize
        self._num_layers = max(1, getattr(model.architecture, "num_hidden_layers", None) or len(layers))
        self._measured: dict[nn.Module, int] = {}
        self.image_bytes = 0
        """What the vision tower has saved in the present pass, and in those that are waiting."""
        of_text = repeated_layers(text_decoder(model.module)) if model.vision else layers
        for layer in layers:
            run = partial(self._run, layer) if layer in of_text else self._run_on_image
            layer.forward = partial(run, layer.forward)

    @property
    def bytes_per_token(self) -> int:
        """A layer that has not run yet is taken to be like the largest that has."""
        sizes = self._measured.values()
        return sum(sizes) + max(0, self._num_layers - len(sizes)) * max(sizes, default=self._typical)

    def _run_on_image(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """An image has many more patches than tokens, so the tower's activations are counted apart."""
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        size = SAVED_WIDTHS_PER_LAYER * hidden.nbytes
        is_too_large = self.image_bytes + size > IMAGE_SHARE * self.budget
        if torch.is_grad_enabled() and (is_too_large if self._setting == "auto" else self._setting):
            self.image_bytes += hidden.nbytes
            return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
        self.image_bytes += size * torch.is_grad_enabled()
        return forward(*arguments, **keywords)

    def _run(self, layer: nn.Module, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        num_tokens = hidden.shape[:-1].numel()
        is_too_large = (
            num_tokens + self.num_held_tokens
        ) * self.bytes_per_token > self.budget - self.image_bytes
        if is_too_large if self._setting == "auto" else self._setting:
            return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
        if layer in self._measured or num_tokens < FEWEST_MEASURED_TOKENS:
            with recomputing():
                return forward(*arguments, **keywords)
        saved: list[Tensor] = []
        with recomputing(saved.append):
            output = forward(*arguments, **keywords)
        self._measured[layer] = _own_bytes(saved, layer) // num_tokens
        saved.clear()
        return output


def _own_bytes(saved: list[Tensor], layer: nn.Module) -> int:
    wholes = {each if each._base is None else each._base for each in saved}
    return sum(each.nbytes for each in wholes - set(layer.parameters()))
