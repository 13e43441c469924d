"""The outputs at a batch's targets, with logits made a bounded chunk at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.batch import Batch
from arctic_core.api.outputs import HEADS
from arctic_core.api.samples import Columns, Ints
from arctic_core.engine.loaded_model import LoadedModel
from arctic_core.errors import StateError

LOGITS_PER_CHUNK = {"cpu": 1 << 23, "cuda": 1 << 28}


@dataclass(frozen=True)
class MicroBatch:
    rows: list[Ints]
    positions: list[Ints]
    """For each row, the positions of its targets."""
    targets: Ints
    """The batch's numbers for those targets."""
    labels: Ints


_NOTHING = np.zeros(0, np.int64)
_FILLER = MicroBatch([np.zeros(1, np.int64)], [_NOTHING], _NOTHING, _NOTHING)


@dataclass(frozen=True)
class Chunk:
    """Some hidden states and the targets that they predict. Rows with a shared prefix share states."""

    states: slice
    targets: Ints
    state_of_target: Tensor
    labels: Tensor


class Scorer(LoadedModel):
    """By itself, a frozen model such as the reference."""

    is_abandoned: Callable[[], bool] = bool
    """Whether nobody waits any longer for the op that is running."""

    def close(self) -> None:
        """Free the memory now. The model's modules refer to each other, so they would outlive this object."""
        module = self.model.module
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.grad, tensor.data = None, tensor.new_empty(0)
        vars(self).clear()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def forward(self, batch: Batch, temperature: float, outputs: tuple[str, ...], top_k: int = 0) -> Columns:
        count, device = batch.num_targets, self.model.device
        scores = {name: torch.zeros(count, device=device) for name in outputs}
        if top_k:
            scores["top_logprobs"] = torch.zeros(count, top_k, device=device)
            scores["top_token_ids"] = torch.zeros(count, top_k, dtype=torch.int64, device=device)
        for _, states, chunks in self._passes(batch):
            for chunk in chunks:
                scored = self._score(states[chunk.states], chunk, temperature, outputs, top_k)
                targets = self.model.on_device(chunk.targets)
                for name, column in scores.items():
                    column[targets] = scored[name]
        return {name: column.cpu().numpy() for name, column in scores.items()}

    @property
    def _shift(self) -> int:
        return HEADS[self.config.head].shift

    def _passes(self, batch: Batch) -> Iterator[tuple[MicroBatch, Tensor, list[Chunk]]]:
        """Each micro-batch's forward pass. A worker with fewer than another makes up for it with fillers."""
        own = list(self._micro_batches(batch))
        count = int(max(self.shards.all_gather_scalar(len(own))))
        for index, micro_batch in enumerate(own + [_FILLER] * (count - len(own)), 1):
            if self.is_abandoned():
                raise StateError("The op was cancelled before its end.")
            states, chunks = self.shards.forward(
                partial(self._predicting_states, micro_batch), is_last=index == count
            )
            yield micro_batch, states, chunks

    def _micro_batches(self, batch: Batch) -> Iterator[MicroBatch]:
        rows, positions, lengths = [], [], []
        for token_ids, mask in zip(batch.rows(batch.token_ids), batch.rows(batch.loss_mask), strict=True):
            if mask.any():
                positions.append(np.flatnonzero(mask))
                lengths.append(len(token_ids))
                # Later tokens change no output, but they do count for LongRoPE.
                whole = self.model.past_rope_switch(len(token_ids))
                rows.append(token_ids if whole else token_ids[: positions[-1][-1] + 1 - self._shift])
        labels = batch.token_ids[batch.loss_mask]
        bounds = np.cumsum([0, *map(len, positions)])
        for indices in self.model.micro_batches(rows, lengths):
            targets = np.concatenate([np.arange(bounds[index], bounds[index + 1]) for index in indices])
            yield MicroBatch(
                [rows[i] for i in indices], [positions[i] for i in indices], targets, labels[targets]
            )

    def _hidden_states(self, rows: list[Ints]) -> tuple[Tensor, list[Ints]]:
        return self.model.hidden_states(rows)

    def _predicting_states(self, micro_batch: MicroBatch) -> tuple[Tensor, list[Chunk]]:
        hidden, paths = self._hidden_states(micro_batch.rows)
        if torch.is_grad_enabled() and not hidden.requires_grad:  # under an adapter on the head alone
            hidden = hidden.requires_grad_()
        if micro_batch is _FILLER:
            return hidden[:0], []
        # The one shift: the state at a position predicts the token at the next.
        sources = np.concatenate(
            [path[at - self._shift] for path, at in zip(paths, micro_batch.positions, strict=True)]
        )
        needed, state_of_target = np.unique(sources, return_inverse=True)
        order = np.argsort(state_of_target, kind="stable")
        width = self.model.vocab_size if self.config.head == "lm" else 1
        num_chunks = -(-len(needed) * width // LOGITS_PER_CHUNK[self.model.device.type])
        size = -(-len(needed) // num_chunks)
        starts = range(0, len(needed), size)
        members = np.split(order, np.searchsorted(state_of_target[order], starts[1:]))
        chunks = [
            Chunk(
                slice(start, start + size),
                micro_batch.targets[own],
                self.model.on_device(state_of_target[own] - start),
                self.model.on_device(micro_batch.labels[own]),
            )
            for start, own in zip(starts, members, strict=True)
        ]
        return hidden.index_select(0, self.model.on_device(needed)), chunks

    def _score(
        self, states: Tensor, chunk: Chunk, temperature: float, outputs: tuple[str, ...], top_k: int = 0
    ) -> dict[str, Tensor]:
        logits = self.model.logits(states)
        if self.config.head != "lm":
            return dict.fromkeys(outputs, logits[chunk.state_of_target, 0])
        distributions = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        del logits
        scored = {"logprobs": distributions[chunk.state_of_target, chunk.labels]}
        if "entropy" in outputs:
            finite = distributions.clamp(min=torch.finfo(distributions.dtype).min)  # 0 x -inf is NaN
            scored["entropy"] = -torch.linalg.vecdot(finite.exp(), finite)[chunk.state_of_target]
        if top_k:
            values, token_ids = (each[chunk.state_of_target] for each in distributions.topk(top_k))
            scored |= {"top_logprobs": values, "top_token_ids": token_ids}
        return scored
