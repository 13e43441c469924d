"""Decoding on the paged KV cache."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.samples import Ints
from arctic_core.engine.decoding.decoder import NOT_FINITE, Decoder, Row
from arctic_core.engine.decoding.kv_cache import PAGE_TOKENS, BlockTable, num_pages
from arctic_core.engine.decoding.paged_attention import DecodeAttention, PrefillAttention, Span
from arctic_core.engine.decoding.prefix_cache import PrefixCache
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.packing import PrefixTree
from arctic_core.errors import BackendError


@dataclass(eq=False)
class _Prefix:
    """Tokens, the slots of those that have been computed, and once all have, the logits that follow."""

    token_ids: Ints
    table: BlockTable
    next_logits: Tensor | None = None


class SharedDecoder(Decoder[Row]):
    """All running sequences in one forward pass, with each distinct prompt computed and stored once."""

    joins_running_batch = True

    def __init__(self, model: CausalLM, prefix_cache: PrefixCache | None = None) -> None:
        super().__init__(model)
        self.prefix_cache = prefix_cache or PrefixCache()
        self.clear()

    def clear(self) -> None:
        self.running = []
        self.prefix_cache.clear()
        self.kv = self.prefix_cache.kv
        self._prompts: dict[str, _Prefix] = {}
        self._tables: dict[Row, BlockTable] = {}

    @property
    def num_held_tokens(self) -> int:
        return self.kv.num_touched * PAGE_TOKENS

    def num_that_fit(self, waiting: Sequence[Row]) -> int:
        room = self.budget // PAGE_TOKENS
        room -= sum(self._pages_lacking(row, PAGE_TOKENS) for row in self.running)
        pinned, prompts = set(self.kv.pinned_pages().tolist()), set(self._prompts)
        num_computed = 0
        for count, row in enumerate(waiting):
            # Ticks stay short, and the later prompts find in the prefix cache what they share with these.
            if num_computed >= self.model.config.max_tokens_per_micro_batch:
                return count
            if row.prompt_key not in prompts:
                prompts.add(row.prompt_key)
                known, _ = self._cached(row.prompt)
                pinned.update(BlockTable(known).pages.tolist())
                room -= num_pages(len(row.prompt) - len(known))
                num_computed += len(row.prompt) - len(known)
            room -= row.num_reply_pages
            num_computed += len(row.token_ids)
            if len(pinned) > room:
                return count
        return len(waiting)

    def can_advance(self, num_steps: int) -> bool:
        lacking = sum(self._pages_lacking(row, num_steps) for row in self.running)
        return self.kv.num_pinned + lacking <= self.budget // PAGE_TOKENS

    def _pages_lacking(self, row: Row, num_steps: int) -> int:
        length = min(row.length + num_steps, len(row.prompt) + row.max_tokens) - 1  # the last is never fed
        return max(0, num_pages(length - len(self._tables[row].slots)))

    def _cached(self, prompt: Ints) -> tuple[Ints, Tensor | None]:
        if whole := self.prefix_cache.whole_prompt(prompt):
            return whole.table.slots, whole.next_logits
        return self.prefix_cache.longest_prefix(prompt[:-1]), None  # the last token is run for its logits

    def start(self, joining: list[Row]) -> Tensor:
        with ExitStack() as undo:

            def pin(token_ids: Ints, slots: Ints, next_logits: Tensor | None) -> _Prefix:
                prefix = _Prefix(token_ids, self.kv.share(slots), next_logits)
                undo.callback(lambda: self.kv.free(prefix.table))
                return prefix

            unseen = {row.prompt_key: row.prompt for row in joining if row.prompt_key not in self._prompts}
            new = {key: pin(prompt, *self._cached(prompt)) for key, prompt in unseen.items()}
            self._prefill(list(new.values()))
            prompts, rows = self._prompts | new, []
            for row in joining:
                prompt = prompts[row.prompt_key]
                slots = prompt.table.slots[: len(row.prompt)]
                rows.append(pin(row.all_token_ids, slots, None if row.token_ids else prompt.next_logits))
            self._prefill(rows)
            logits = torch.stack([row.next_logits for row in rows if row.next_logits is not None])
            # Rows that are prefilled together pass a NaN to each other, so it must not get into any cache.
            if logits.isnan().any():
                raise BackendError(NOT_FINITE)
            undo.pop_all()
        for prompt in new.values():
            self.prefix_cache.add(prompt.token_ids, prompt.table, prompt.next_logits)
        self._prompts = prompts
        self._tables |= {row: prefix.table for row, prefix in zip(joining, rows, strict=True)}
        self.running = self.running + joining
        return logits

    def _prefill(self, prefixes: list[_Prefix]) -> None:
        prefixes = [prefix for prefix in prefixes if prefix.next_logits is None]
        rows, num_known = [each.token_ids for each in prefixes], [len(each.table.slots) for each in prefixes]
        # At once, because each time that the pool grows it is copied.
        self._grow(sum(num_pages(len(row) - known) for row, known in zip(rows, num_known, strict=True)))
        for indices in self.model.micro_batches(rows, list(map(len, rows)), num_known):
            batch = [prefixes[index] for index in indices]
            tree = PrefixTree.of([prefix.token_ids for prefix in batch])
            plan = PrefillAttention(self.kv, tree, *self._place(tree, batch), self.model)
            hidden = self.model.packed_hidden_states(
                tree.token_ids[plan.computed], self.model.positions(tree)[:, plan.computed], plan
            )
            last = np.searchsorted(plan.computed, [path[-1] for path in tree.paths])
            logits = self.model.logits(hidden[self.model.on_device(last)])
            for prefix, row in zip(batch, logits, strict=True):
                prefix.next_logits = row.clone()

    def _place(self, tree: PrefixTree, batch: list[_Prefix]) -> tuple[list[int], Ints]:
        """Completes the block tables. Returns each row's first token to compute, and each token's slot."""
        starts, slots = [], np.empty(len(tree.token_ids), np.int64)
        for prefix, path, (start, end) in zip(batch, tree.paths, pairwise(tree.bounds), strict=True):
            num_shared, known = len(path) - (end - start), prefix.table
            if num_shared > len(known.slots):
                from_neighbor = slots[path[len(known.slots) : num_shared]]
                prefix.table = self.kv.share(np.concatenate([known.slots, from_neighbor]))
                self.kv.free(known)
            num_new = len(path) - len(prefix.table.slots)
            self._extend(prefix.table, len(path))
            slots[start:end] = prefix.table.slots[num_shared : len(path)]
            starts.append(end - num_new)
        return starts, slots

    def _grow(self, count: int) -> None:
        """Toward `count` free pages, as far as the budget allows."""
        needed, limit = self.kv.num_used + count, self.budget // PAGE_TOKENS
        if self.kv.capacity < min(needed, limit):
            self.kv.grow(min(limit, 2 * needed))

    def _extend(self, table: BlockTable, length: int) -> None:
        if (count := num_pages(length - len(table.slots))) > 0:
            self._grow(count)
            while self.kv.num_used + count > self.kv.capacity and self.prefix_cache.evict():
                pass
            self.kv.extend(table, count)

    def advance(self) -> Tensor:
        return self.advance_from(self.model.on_device([row.token_ids[-1] for row in self.running]), 0)

    def advance_from(self, latest: Tensor, ahead: int) -> Tensor:
        """The same with tokens that the host has not seen: `ahead` more than the rows list."""
        groups: dict[str, list[int]] = {}
        for index, row in enumerate(self.running):
            self._extend(self._tables[row], row.length + ahead)
            groups.setdefault(row.prompt_key, []).append(index)
        own = []
        for index, row in enumerate(self.running):
            first = len(row.prompt) if len(groups[row.prompt_key]) > 1 else 0
            own.append(Span(self._tables[row].slots[first : row.length + ahead], first, [index]))
        shared = [
            Span(prompt.table.slots[: len(prompt.token_ids)], 0, groups[key])
            for key, prompt in self._prompts.items()
            if len(groups.get(key, ())) > 1
        ]
        plan = DecodeAttention(self.kv, own, shared, self.model.device)
        positions = plan.positions + [row.position_shift for row in self.running]
        logits: Tensor = self.model.run_packed(latest, positions, plan).logits[0]
        return logits.float()

    def release(
        self, rows: Collection[Row], next_prompt_key: str | None = None, *, sound: bool = True
    ) -> None:
        for row in rows:
            table, prompt = self._tables.pop(row), self._prompts[row.prompt_key]
            if sound:
                if len(row.token_ids) > 1:
                    self.prefix_cache.add(row.all_token_ids[:-1], table)
                self.prefix_cache.add(prompt.token_ids, prompt.table, prompt.next_logits)
            self.kv.free(table)
        self.running = [row for row in self.running if row in self._tables]
        needed = {next_prompt_key, *(row.prompt_key for row in self.running)}
        for key in [key for key in self._prompts if key not in needed]:
            self.kv.free(self._prompts.pop(key).table)

    def trim(self, *, idle: bool) -> None:
        self.prefix_cache.trim(self.budget - self.kv.num_pinned * PAGE_TOKENS)
        if idle and 3 * self.kv.num_used < self.kv.capacity:
            self.kv.shrink(self.prefix_cache.tables)
