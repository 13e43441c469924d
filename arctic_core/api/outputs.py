"""What a forward pass can return. Entry `i` of every output is about token `i`."""

from collections.abc import Iterable
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

from arctic_core.errors import InputError

HeadName = Literal["lm", "value", "reward"]
# With `top_k`, a language model also gives these, each with that many entries per token, likeliest first.
TOP_K_OUTPUTS = {"top_token_ids": np.int64, "top_logprobs": np.float32}
MAX_TOP_K = 256
# A sample's column with a row of token ids for each token, and the output with their log-probs in its place.
CANDIDATE_IDS, CANDIDATE_LOGPROBS = "candidate_ids", "candidate_logprobs"


class Head(NamedTuple):
    outputs: tuple[str, ...]
    """The first is what a pass returns by default."""
    shift: int
    """A token's outputs come from the hidden state this many positions before it."""


HEADS: dict[HeadName, Head] = {
    "lm": Head(("logprobs", "entropy", CANDIDATE_LOGPROBS), shift=1),
    "value": Head(("values",), shift=1),
    "reward": Head(("rewards",), shift=0),
}


def checked_outputs(names: Iterable[str], head: HeadName) -> tuple[str, ...]:
    chosen, offered = tuple(dict.fromkeys(names)), HEADS[head].outputs
    if not chosen or not set(chosen) <= set(offered):
        raise InputError(
            f"The outputs {list(chosen)} are needed, and a model with head={head!r} has {list(offered)}."
        )
    return chosen


def input_columns(outputs: Iterable[str]) -> tuple[str, ...]:
    """What the samples must have for a pass to give these outputs."""
    return (CANDIDATE_IDS,) if CANDIDATE_LOGPROBS in outputs else ()


def checked_top_k(name: str, top_k: int, vocab_size: int) -> int:
    limit = min(MAX_TOP_K, vocab_size)
    if not isinstance(top_k, Integral) or not 0 <= top_k <= limit:
        raise InputError(f"{name}={top_k!r} must be a whole number from 0 to {limit}.")
    return int(top_k)
