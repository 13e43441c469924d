"""Turns on the compiled kernels for a GPU, each only once it has matched the plain ones there."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.loading.text_part import repeated_layers, text_decoder
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.compiled_layers import compile_layers
from arctic_core.engine.model.flex_attention import FlexTreeAttention
from arctic_core.engine.model.tree_attention import TreeAttention
from arctic_core.engine.probe import INEXACT, described, report

# A prompt and two replies that end within attention's blocks, and fill some of them.
PROMPT_LENGTH, REPLY_LENGTH = 150, 60
# Of the states and of a gradient. Wrong kernels are off by far more; in bf16 a token may change its expert.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.3}


def _results(model: CausalLM, shards: Shards) -> list[Tensor]:
    """The last states and, in training, the gradient of the first layer that is trained."""
    length = min(PROMPT_LENGTH + REPLY_LENGTH, model.max_seq_len)
    rng = np.random.default_rng(0)
    rows = rng.integers(model.vocab_size // 4, model.vocab_size * 3 // 4, (2, length))
    rows[1, : max(1, length - REPLY_LENGTH)] = rows[0, : max(1, length - REPLY_LENGTH)]
    weights = [each for each in model.module.parameters() if each.requires_grad]
    layers = repeated_layers(text_decoder(model.module))
    by_layer = ([each for each in layer.parameters() if each.requires_grad] for layer in layers)
    first_trained = next(filter(None, by_layer), [])

    def run() -> Tensor:
        hidden = shards.forward(lambda: model.hidden_states(list(rows))[0].clone())
        if hidden.requires_grad:
            direction = model.on_device(rng.standard_normal(tuple(hidden.shape), np.float32)).to(hidden.dtype)
            shards.backward(lambda: hidden.backward(direction), is_last=True)
        return hidden.detach()

    try:
        with shards.collective_op(), torch.set_grad_enabled(bool(first_trained)):
            states = shards.with_weights(model, run).float()
        gradients = [shards.local(each.grad).flatten() for each in first_trained if each.grad is not None]
        return [states, torch.cat(gradients)] if gradients else [states]
    finally:
        for weight in weights:
            weight.grad = None


def _use_flex_attention(model: CausalLM) -> Callable[[], None]:
    model.tree_attention = FlexTreeAttention
    return lambda: setattr(model, "tree_attention", TreeAttention)


def choose_gpu_kernels(model: CausalLM, shards: Shards, *, for_sampling: bool) -> None:
    expected = _results(model, shards)

    def attempt(name: str, turn_on: Callable[[], Callable[[], None]]) -> None:
        turn_off, failure = turn_on(), None
        try:
            for found, plain in zip(_results(model, shards), expected, strict=True):
                if not (found - plain).norm() <= TOLERANCE[model.dtype] * plain.norm():
                    failure = INEXACT
        except Exception as error:
            failure = described(error)
        if any(shards.all_gather_scalar(bool(failure))):
            turn_off()
            report(model, f"runs more slowly, without {name}", "that", failure)

    attempt("FlexAttention", lambda: _use_flex_attention(model))
    if not for_sampling:  # compiling gains little on a decode step's few rows
        attempt("compiled layers", lambda: compile_layers(text_decoder(model.module)))
