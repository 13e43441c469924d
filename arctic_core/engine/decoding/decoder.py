"""A decoder holds the running sequences' KV cache and gives the logits of each one's next token."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.kv_cache import PAGE_TOKENS, num_pages
from arctic_core.engine.model.causal_lm import CausalLM

NOT_FINITE = (
    "The model gave NaN or infinite logits. If training has diverged, load a checkpoint and lower the "
    "learning rate."
)


@dataclass(eq=False)
class Continuation:
    """A sequence, as far as a decoder needs to know it."""

    prompt: Ints
    prompt_key: str
    max_tokens: int
    token_ids: list[int] = field(default_factory=list)
    position_shift: int = 0
    """From a reply token's index to its position. With M-RoPE, an image takes fewer positions than tokens."""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    @property
    def all_token_ids(self) -> Ints:
        return np.concatenate([self.prompt, np.array(self.token_ids, np.int64)])

    @property
    def num_reply_pages(self) -> int:
        """With room to grow by a page, without which a sequence would start only to be preempted."""
        return num_pages(min(len(self.token_ids) + PAGE_TOKENS, self.max_tokens))


Row = TypeVar("Row", bound=Continuation)


class Decoder(ABC, Generic[Row]):
    joins_running_batch: bool
    """Whether sequences that start at different times share a forward pass."""

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self.running: list[Row] = []
        """In the order in which they started."""
        self.budget = sys.maxsize
        """The tokens that the KV cache may hold."""

    @property
    @abstractmethod
    def num_held_tokens(self) -> int:
        """The memory that the KV cache has taken."""

    @abstractmethod
    def num_that_fit(self, waiting: Sequence[Row]) -> int:
        """How many of these, from the first on, can start now."""

    @abstractmethod
    def can_advance(self, num_steps: int) -> bool:
        """Whether the budget has room for that many more tokens of each running sequence."""

    @abstractmethod
    def start(self, joining: list[Row]) -> Tensor:
        """Prefill these, with the tokens that they have, and return their logits. If it raises, none runs."""

    @abstractmethod
    def advance(self) -> Tensor:
        """Feed each running sequence its latest token, and return logits in the order of `running`."""

    @abstractmethod
    def release(
        self, rows: Collection[Row], next_prompt_key: str | None = None, *, sound: bool = True
    ) -> None:
        """Free these and their prompts, but for the prompt that is needed next. Sound ones may be cached."""

    @abstractmethod
    def clear(self) -> None:
        """Free everything."""

    def trim(self, *, idle: bool) -> None:
        """Free what is only kept in case it is needed, as far as it is over its share."""
