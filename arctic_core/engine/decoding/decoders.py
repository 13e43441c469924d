"""Decoders hold the running sequences' KV cache and give the logits of each one's next token."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.kv_cache import (
    CachedPrompt,
    DecodeAttention,
    KVSlots,
    PrefillAttention,
    capacity,
)
from arctic_core.engine.decoding.prefix_cache import CachedSegment, PrefixCache
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.packing import PrefixTree

# Prompts up to this long share one KV buffer; past it, a buffer holds prompts of about one length.
MIN_PROMPT_CAPACITY = 32


@dataclass(eq=False)
class Continuation:
    """A sequence, as far as a decoder needs to know it."""

    prompt: Ints
    prompt_key: str
    max_tokens: int
    token_ids: list[int] = field(default_factory=list)
    finished: bool = False


Row = TypeVar("Row", bound=Continuation)


class Decoder(ABC, Generic[Row]):
    def __init__(self, model: CausalLM) -> None:
        self.model = model

    @property
    @abstractmethod
    def running(self) -> list[Row]: ...

    @abstractmethod
    def num_that_fit(self, waiting: Iterable[Row], max_cache_tokens: int) -> int:
        """How many of these, from the first on, could run to their end beside the running ones."""

    @abstractmethod
    def start(self, joining: list[Row]) -> Tensor:
        """Add these to the running ones, and return the logits of their first tokens."""

    @abstractmethod
    def advance(self) -> Tensor:
        """Feed each running sequence its latest token, and return logits in the order of `running`."""

    @abstractmethod
    def drop_finished(self, next_prompt_key: str | None) -> None:
        """Free the finished sequences and their prompts, but for the prompt that is needed next."""


def _prompt_capacity(prompt: Ints) -> int:
    return max(MIN_PROMPT_CAPACITY, capacity(len(prompt)))


def one_sequence_cache_tokens(model: CausalLM) -> int:
    """The most that one sequence can take, with its prompt and reply each rounded up to a capacity."""
    return MIN_PROMPT_CAPACITY + model.max_seq_len * 3 // 2


class SharedDecoder(Decoder[Row]):
    """All running sequences in one forward pass, with each distinct prompt computed and stored once."""

    def __init__(self, model: CausalLM, cache: PrefixCache | None = None) -> None:
        super().__init__(model)
        self._cache = cache
        self._prompts: dict[str, CachedPrompt] = {}
        self._prompt_kv: defaultdict[int, KVSlots[CachedPrompt]] = defaultdict(KVSlots)
        self._replies: KVSlots[Row] = KVSlots()

    @property
    def running(self) -> list[Row]:
        return self._replies.owners

    @property
    def storage(self) -> list[Tensor]:
        buffers: list[KVSlots[Any]] = [self._replies, *self._prompt_kv.values()]
        return [storage for buffer in buffers for layer in buffer.layers for storage in layer]

    @property
    def num_reserved_tokens(self) -> int:
        for_replies = self._replies.num_slots * capacity(
            max((row.max_tokens for row in self.running), default=0)
        )
        return for_replies + sum(buffer.num_slots * buffer.length for buffer in self._prompt_kv.values())

    def num_that_fit(self, waiting: Iterable[Row], max_cache_tokens: int) -> int:
        slots = Counter({length: len(buffer.owners) for length, buffer in self._prompt_kv.items()})
        known = set(self._prompts)
        longest_reply = max((row.max_tokens for row in self.running), default=0)
        count = 0
        for row in waiting:
            if row.prompt_key not in known:
                known.add(row.prompt_key)
                slots[_prompt_capacity(row.prompt)] += 1
            longest_reply = max(longest_reply, row.max_tokens)
            for_replies = capacity(len(self.running) + count + 1) * capacity(longest_reply)
            if (
                for_replies + sum(capacity(used) * length for length, used in slots.items())
                > max_cache_tokens
            ):
                break
            count += 1
        return count

    def start(self, joining: list[Row]) -> Tensor:
        places = {}
        for row in joining:
            if row.prompt_key not in self._prompts:
                prompt = self._prompts[row.prompt_key] = CachedPrompt(row.prompt_key, row.prompt)
                if self._cache is not None:
                    prompt.segment = self._cache.whole_prompt(row.prompt)
                    # Otherwise the last token is run in any case, for its logits.
                    prompt.source, prompt.num_known = self._cache.longest_prefix(row.prompt[:-1])
                buffer = self._prompt_kv[_prompt_capacity(row.prompt)]
                places[prompt] = buffer, len(buffer.owners)
                buffer.owners.append(prompt)
        self.running.extend(joining)
        self._replies.resize(capacity(len(self.running)), self._reply_capacity())
        for length, buffer in self._prompt_kv.items():
            buffer.resize(capacity(len(buffer.owners)), length)
        self._prefill(places)
        logits = [self._prompts[row.prompt_key].next_logits for row in joining]
        return torch.stack([row for row in logits if row is not None])

    def _prefill(self, places: dict[CachedPrompt, tuple[KVSlots[CachedPrompt], int]]) -> None:
        for prompt, (buffer, slot) in places.items():
            if prompt.segment is not None:
                buffer.fill(slot, prompt.segment)
                prompt.next_logits = prompt.segment.next_logits
        prompts = [prompt for prompt in places if prompt.segment is None]
        rows = [prompt.token_ids for prompt in prompts]
        for indices in self.model.micro_batches(
            rows, list(map(len, rows)), [each.num_known for each in prompts]
        ):
            tree = PrefixTree.of([rows[index] for index in indices])
            plan = PrefillAttention(tree, [places[prompts[index]] for index in indices], self.model.device)
            hidden = self.model.packed_hidden_states(
                tree.token_ids[plan.computed], tree.positions[plan.computed], plan
            )
            last = np.searchsorted(plan.computed, [path[-1] for path in tree.paths])
            logits = self.model.logits(hidden[self.model.on_device(last)])
            for index, row in zip(indices, logits, strict=True):
                prompts[index].next_logits = row.clone()

    def _reply_capacity(self, ahead: int = 0) -> int:
        return capacity(max(1, *(len(row.token_ids) for row in self.running)) + ahead)

    def advance(self) -> Tensor:
        return self.advance_from(self.model.on_device([row.token_ids[-1] for row in self.running]), 0)

    def advance_from(self, latest: Tensor, ahead: int) -> Tensor:
        """The same with tokens that the host has not seen: `ahead` more than the rows list."""
        self._replies.resize(self._replies.num_slots, max(self._replies.length, self._reply_capacity(ahead)))
        plan = DecodeAttention(
            list(self._prompt_kv.values()),
            self._replies,
            [self._prompts[row.prompt_key] for row in self.running],
            np.array([len(row.token_ids) + ahead - 1 for row in self.running]),
            self.model.device,
        )
        logits: Tensor = self.model.run_packed(latest, plan.positions, plan).logits[0]
        return logits.float()

    def _remember(self, cache: PrefixCache, slot: int, row: Row) -> None:
        prompt, length = self._prompts[row.prompt_key], len(row.prompt)
        if prompt.segment is None:
            buffer = self._prompt_kv[_prompt_capacity(row.prompt)]
            layers = buffer.copy_of(buffer.owners.index(prompt), prompt.num_known, length)
            prompt.segment = CachedSegment(
                row.prompt, prompt.num_known, layers, prompt.source, False, prompt.next_logits
            )
        segment = prompt.segment
        if fed := row.token_ids[:-1]:
            layers = self._replies.copy_of(slot, 0, len(fed))
            segment = CachedSegment(np.concatenate([row.prompt, fed]), length, layers, segment, is_reply=True)
        cache.add(segment)

    def drop_finished(self, next_prompt_key: str | None) -> None:
        for slot, row in enumerate(self.running):
            if row.finished and self._cache is not None:
                self._remember(self._cache, slot, row)
        self._replies.keep([not row.finished for row in self.running])
        needed = {next_prompt_key, *(row.prompt_key for row in self.running)}
        self._prompts = {key: prompt for key, prompt in self._prompts.items() if key in needed}
        for length, buffer in list(self._prompt_kv.items()):
            buffer.keep([prompt.key in needed for prompt in buffer.owners])
            if not buffer.owners:
                del self._prompt_kv[length]


@dataclass
class _Batch(Generic[Row]):
    """Sequences with the same prompt that started together, so that they never need padding."""

    rows: list[Row]
    cache: Any = None


class PlainDecoder(Decoder[Row]):
    """The model's own attention and cache, for models on which sharing would not be exact."""

    def __init__(self, model: CausalLM) -> None:
        super().__init__(model)
        self._batches: list[_Batch[Row]] = []

    @property
    def running(self) -> list[Row]:
        return [row for batch in self._batches for row in batch.rows]

    def num_that_fit(self, waiting: Iterable[Row], max_cache_tokens: int) -> int:
        running = self.running
        totals = np.cumsum([len(row.prompt) + row.max_tokens for row in (*running, *waiting)])
        return int(np.count_nonzero(totals[len(running) :] <= max_cache_tokens))

    def start(self, joining: list[Row]) -> Tensor:
        logits = []
        for _, rows in groupby(joining, key=lambda row: row.prompt_key):
            batch = _Batch(list(rows))
            self._batches.append(batch)
            logits.append(self._feed(batch, batch.rows[0].prompt[None]).expand(len(batch.rows), -1))
            self._select(batch, [0] * len(batch.rows))
        return torch.cat(logits)

    def advance(self) -> Tensor:
        logits = []
        for batch in self._batches:
            length = len(batch.rows[0].prompt) + len(batch.rows[0].token_ids)
            if length - 1 == self.model.rope_switch:
                batch.cache = None
            if batch.cache is None:
                token_ids = np.array([[*row.prompt, *row.token_ids] for row in batch.rows])
            else:
                token_ids = np.array([row.token_ids[-1:] for row in batch.rows])
            logits.append(self._feed(batch, token_ids))
        return torch.cat(logits)

    def _feed(self, batch: _Batch[Row], token_ids: Ints) -> Tensor:
        argument = self.model.cache_argument
        caching = {"use_cache": True, argument: batch.cache} if argument else {}
        inputs = {"input_ids": self.model.on_device(token_ids)}
        if batch.cache is None:  # without a mask, a few architectures build no causal one
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        with self.model.head_input(lambda hidden: hidden[:, -1:]):
            output = self.model.run(**inputs, **caching)
        batch.cache = output[argument] if argument else None
        logits: Tensor = output.logits[:, -1]
        return logits.float()

    def _select(self, batch: _Batch[Row], indices: list[int]) -> None:
        if batch.cache is not None:
            batch.cache.reorder_cache(self.model.on_device(indices))

    def drop_finished(self, next_prompt_key: str | None) -> None:
        for batch in self._batches:
            kept = [index for index, row in enumerate(batch.rows) if not row.finished]
            if 0 < len(kept) < len(batch.rows):
                self._select(batch, kept)
            batch.rows = [batch.rows[index] for index in kept]
        self._batches = [batch for batch in self._batches if batch.rows]
