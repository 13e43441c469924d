"""Turns logits into tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from arctic_core.api.samples import Ints
from arctic_core.api.sampling_params import SamplingParams
from arctic_core.engine.devices import to_device

# Below this, dividing by the temperature can overflow, and the draw is the likeliest token anyway.
GREEDY_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class DrawInputs:
    """What one row brings to a draw besides its logits."""

    generator: np.random.Generator
    seen: Ints | None
    """The prompt and the reply so far, where a penalty needs them."""
    banned: Sequence[int]
    prompt_length: int = 0


class Drawn(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    """NaN where no token could be drawn."""
    likeliest: list[dict[int, float]] | None


def reads_every_token(params: SamplingParams) -> bool:
    """Whether the host must see each draw before the next."""
    counts_tokens = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    return bool(counts_tokens or params.top_logprobs)


def draw(logits: Tensor, params: SamplingParams, rows: Sequence[DrawInputs]) -> Drawn:
    """A token for each row. Nothing but `top_logprobs` waits for a GPU."""
    greedy = params.temperature < GREEDY_TEMPERATURE
    temperature = 1.0 if greedy else params.temperature
    tempered = _log_softmax(logits, temperature)
    penalized = _penalize(logits, params, rows)
    adjusted = tempered if penalized is logits else _log_softmax(penalized, temperature)
    if greedy:
        tokens = adjusted.argmax(-1, keepdim=True)
        processed = adjusted.gather(1, tokens)
    else:
        weights = _truncate(adjusted.exp(), params)
        tokens, total = _gumbel_sample(weights, [row.generator for row in rows])
        processed = adjusted.gather(1, tokens) - total.log()
    logprobs = processed if params.logprobs_mode == "processed" else tempered.gather(1, tokens)
    likeliest = None
    if params.top_logprobs:
        if params.logprobs_mode == "processed":
            tempered = adjusted if greedy else (adjusted - total.log()).where(weights > 0, -math.inf)
        likeliest = _likeliest(tempered, params.top_logprobs)
    return Drawn(tokens[:, 0], logprobs.where(processed.isfinite(), math.nan)[:, 0], likeliest)


def _likeliest(logprobs: Tensor, count: int) -> list[dict[int, float]]:
    values, tokens = (each.tolist() for each in logprobs.topk(count))
    return [
        {token: value for token, value in zip(*row, strict=True) if value > -math.inf}
        for row in zip(tokens, values, strict=True)
    ]


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _penalize(logits: Tensor, params: SamplingParams, rows: Sequence[DrawInputs]) -> Tensor:
    """The bias, then the repetition penalty, then the frequency and presence penalties (vLLM's order)."""
    penalty = params.repetition_penalty
    if penalty == 1 and not params.has_additive_terms and not any(row.banned for row in rows):
        return logits
    logits = logits.clone()
    if biases := dict(params.logit_bias):
        logits[:, to_device(list(biases), logits.device)] += to_device(list(biases.values()), logits.device)
    for scores, row in zip(logits, rows, strict=True):
        if row.seen is not None and penalty != 1:
            seen = to_device(row.seen, logits.device)
            before = scores[seen]
            scores[seen] = torch.where(before > 0, before / penalty, before * penalty)
        if row.seen is not None and (params.frequency_penalty or params.presence_penalty):
            drawn, counts = np.unique(row.seen[row.prompt_length :], return_counts=True)
            amounts = (counts * params.frequency_penalty + params.presence_penalty).astype(np.float32)
            scores[to_device(drawn, logits.device)] -= to_device(amounts, logits.device)
        if row.banned:
            scores.index_fill_(0, to_device(list(row.banned), logits.device), -math.inf)
    return logits


def _truncate(weights: Tensor, params: SamplingParams) -> Tensor:
    """Zero the tokens outside min-p, then top-k, then top-p (vLLM's order). Ties with a kept token stay."""
    vocab_size = weights.shape[1]
    if params.min_p:
        weights = weights * (weights >= params.min_p * weights.amax(-1, keepdim=True))
    if 0 < params.top_k < vocab_size:
        weights = weights * (weights >= weights.topk(params.top_k).values[:, -1:])
    if params.top_p < 1:
        total = weights.sum(-1, keepdim=True)
        # Tokens this light cannot add up to the dropped share, so only the heavier ones need sorting.
        is_candidate = weights >= total * (1 - params.top_p) / vocab_size
        num_candidates = int(is_candidate.sum(-1).max()) if weights.is_cpu else vocab_size
        heaviest = weights.topk(max(1, num_candidates)).values
        last_kept = (heaviest.cumsum(-1) < params.top_p * total).sum(-1, keepdim=True)
        weights = weights * (weights >= heaviest.gather(1, last_kept.clamp(max=heaviest.shape[1] - 1)))
    return weights


def _gumbel_sample(weights: Tensor, generators: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
    """Draw in proportion to `weights`: first a block of the vocabulary, then a token in it.

    Each stage takes the largest weight divided by exponential noise. Unlike a search of the cumulative
    sum, that almost never changes its pick over rounding, so a seed gives the same sample in any batch.
    Two stages need noise for only twice the square root of the vocabulary.
    """
    count, vocab_size = weights.shape
    side = math.isqrt(vocab_size - 1) + 1
    blocks = pad(weights, (0, side * side - vocab_size)).view(count, side, side)
    drawn = np.stack([generator.standard_exponential((2, side)) for generator in generators], axis=1)
    block_noise, token_noise = to_device(drawn, weights.device).clamp(min=1e-300)
    block_weights = blocks.sum(-1)
    block = (block_weights / block_noise).argmax(-1)
    within = (blocks[torch.arange(count, device=weights.device), block] / token_noise).argmax(-1)
    return (block * side + within).clamp(max=vocab_size - 1)[:, None], block_weights.sum(-1, keepdim=True)
