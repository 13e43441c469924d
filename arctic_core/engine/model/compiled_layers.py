"""torch.compile on each decoder layer, which fuses its norms, rotations, casts and activations.

The layers of a model share their graphs. Those end at attention, which runs as it would without them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as shape_config

from arctic_core.engine.loading.text_part import repeated_layers

# Of one function: for each kind of layer, with and without gradients and the adapter. Others run uncompiled.
MAX_GRAPHS = 32


def compile_layers(module: nn.Module, backend: str = "inductor") -> Callable[[], None]:
    """Returns a function that undoes this, also after a layer's `forward` has been wrapped again.

    Each graph is compiled by the first pass that needs it, and its kernels are tuned for that pass's size.
    """
    is_on = True
    replaced: list[tuple[nn.Module, Any, Any]] = []

    def replace(part: nn.Module, forward: Callable[..., Any]) -> None:
        replaced.append((part, vars(part).get("forward"), forward))
        part.forward = forward

    def run(plain: Callable[..., Any], compiled: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        if not is_on or hidden.shape[-2] == 1:  # which would need graphs of its own
            return plain(*arguments, **keywords)
        with (
            torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS, specialize_float=True),
            # Otherwise a count of tokens that happens to equal a width is taken to equal it always.
            shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return compiled(*arguments, **keywords)

    for layer in repeated_layers(module):
        for part in filter(_has_experts, layer.children()):
            replace(part, torch.compiler.disable(part.forward))
        # Dynamic from the start: a checkpointed layer must run again by the graph that it first ran by.
        compiled = torch.compile(layer.forward, backend=backend, dynamic=True)
        replace(layer, partial(run, layer.forward, compiled))

    def undo() -> None:
        nonlocal is_on
        is_on = False
        for part, earlier, ours in replaced:
            if vars(part).get("forward") is ours:
                del part.forward
                if earlier is not None:
                    part.forward = earlier

    return undo


def _has_experts(part: nn.Module) -> bool:
    """Routing makes shapes and loops depend on the data. transformers stacks experts, or lists them."""
    return any(weight.ndim == 3 or "experts." in name for name, weight in part.named_parameters())
