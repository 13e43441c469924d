"""What a forward pass can return. Entry `i` of every output is about token `i`."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from arctic_core.errors import InputError

HeadName = Literal["lm", "value", "reward"]


class Head(NamedTuple):
    outputs: tuple[str, ...]
    """The first is what a pass returns by default."""
    shift: int
    """A token's outputs come from the hidden state this many positions before it."""


HEADS: dict[HeadName, Head] = {
    "lm": Head(("logprobs", "entropy"), shift=1),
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
