"""Cuts a batch into micro-batches, and says which of its targets each one predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from arctic_core.api.batch import Batch
from arctic_core.api.outputs import CANDIDATE_IDS, HEADS
from arctic_core.api.samples import Ints
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.long_prefix import Pass, longest_rows, plan_passes


@dataclass(frozen=True)
class MicroBatch:
    rows: list[Ints]
    sources: list[Ints]
    """For each row, the positions whose states predict a target."""
    targets: Ints
    """The batch's numbers for those targets."""
    labels: Ints
    start: int = 0
    """How many first tokens of each row its parent has computed."""
    children: Sequence["MicroBatch"] = ()
    """If it is a long prefix, the micro-batches that continue it."""
    candidates: Ints | None = None
    """For each target, further tokens to score in its place."""

    def num_tokens(self, model: CausalLM) -> int:
        """How many it computes, with its children."""
        return (
            model.num_tokens(self.rows) - self.start + sum(each.num_tokens(model) for each in self.children)
        )


_NOTHING = np.zeros(0, np.int64)
FILLER = MicroBatch([np.zeros(1, np.int64)], [_NOTHING], _NOTHING, _NOTHING)
"""What a worker runs while another has more to do."""


def micro_batches(batch: Batch, model: CausalLM) -> list[MicroBatch]:
    # The one shift: a language model's state at a position predicts the token at the next.
    shift = HEADS[model.config.head].shift
    rows, sources, lengths = [], [], []
    for token_ids, mask in zip(batch.rows(batch.token_ids), batch.rows(batch.loss_mask), strict=True):
        if mask.any():
            sources.append(np.flatnonzero(mask) - shift)
            lengths.append(len(token_ids))
            # Later tokens change no output, but they do count for LongRoPE.
            rows.append(
                token_ids if model.past_rope_switch(len(token_ids)) else token_ids[: sources[-1][-1] + 1]
            )
    labels, candidates = batch.token_ids[batch.loss_mask], batch.fields.get(CANDIDATE_IDS)
    targets = np.split(np.arange(len(labels)), np.cumsum([len(each) for each in sources], dtype=int)[:-1])

    if model.computes_prefix_apart:
        longest = longest_rows(rows)
        rows = [rows[index] for index in longest]
        sources, targets = (
            [np.concatenate([column[index] for index in contained]) for contained in longest.values()]
            for column in (sources, targets)
        )
        passes = _with_long_prefixes(rows, model)
    else:
        passes = [Pass(indices) for indices in model.micro_batches(rows, lengths)]

    def build(own: Pass) -> MicroBatch:
        inside = [(own.start <= sources[i]) & (sources[i] < (own.end or len(rows[i]))) for i in own.rows]
        positions, numbers = (
            [column[index][mask] for index, mask in zip(own.rows, inside, strict=True)]
            for column in (sources, targets)
        )
        computed = [rows[index] for index in own.rows]
        if own.children:
            computed, positions = [computed[0][: own.end]], [np.concatenate(positions)]
        predicted = np.concatenate(numbers)
        children = list(map(build, own.children))
        others = None if candidates is None else candidates[predicted]
        return MicroBatch(computed, positions, predicted, labels[predicted], own.start, children, others)

    return list(map(build, passes))


def _with_long_prefixes(rows: list[Ints], model: CausalLM) -> list[Pass]:
    def cut(indices: list[int], start: int) -> list[list[int]]:
        own = [rows[index] for index in indices]
        parts = model.micro_batches(own, list(map(len, own)), [start] * len(own))
        return [[indices[each] for each in part] for part in parts]

    return plan_passes(rows, model.config.max_tokens_per_micro_batch, cut)
