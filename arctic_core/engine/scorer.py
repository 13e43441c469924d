"""The outputs at a batch's targets, with logits made a bounded chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.batch import Batch
from arctic_core.api.outputs import CANDIDATE_LOGPROBS
from arctic_core.api.samples import Columns, Ints
from arctic_core.engine.loaded_model import LoadedModel
from arctic_core.engine.micro_batches import MicroBatch, micro_batches
from arctic_core.engine.model.long_prefix import PrefixKV
from arctic_core.engine.passes import Passes
from arctic_core.errors import StateError

LOGITS_PER_CHUNK = {"cpu": 1 << 23, "cuda": 1 << 28}


@dataclass(frozen=True)
class Chunk:
    """Some hidden states and the targets that they predict. Rows with a shared prefix share states."""

    states: slice
    targets: Ints
    state_of_target: Tensor
    labels: Tensor
    candidates: Tensor | None


Head = Callable[[Tensor, list[Chunk]], Tensor | None]
"""Takes a micro-batch's states through the output head. In training it returns their gradient."""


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
        scores = {name: torch.zeros(batch.output_shape(name), device=device) for name in outputs}
        if top_k:
            scores["top_logprobs"] = torch.zeros(count, top_k, device=device)
            scores["top_token_ids"] = torch.zeros(count, top_k, dtype=torch.int64, device=device)

        def head(states: Tensor, chunks: list[Chunk]) -> None:
            for chunk in chunks:
                scored = self._score(states[chunk.states], chunk, temperature, outputs, top_k)
                targets = self.model.on_device(chunk.targets)
                for name, column in scores.items():
                    column[targets] = scored[name]

        with self.model.holding(batch.images):
            self._run_passes(micro_batches(batch, self.model), head)
        return {name: column.cpu().numpy() for name, column in scores.items()}

    def _run_passes(self, own: list[MicroBatch], head: Head) -> None:
        passes = Passes(own, self.model, self.shards, partial(self._forward_pass, head))
        self.shards.with_weights(self.model, passes.run)

    def _forward_pass(
        self,
        head: Head,
        micro_batch: MicroBatch,
        past: PrefixKV | None,
        record: PrefixKV | None,
        num_held: int,
    ) -> tuple[Tensor, Tensor | None]:
        if self.is_abandoned():
            raise StateError("The op was cancelled before its end.")
        run = partial(self._hidden_states, micro_batch.rows, past, record, num_held)
        states, chunks = self.shards.forward(partial(self._predicting_states, micro_batch, run))
        return states, head(states, chunks)

    def _hidden_states(
        self, rows: list[Ints], past: PrefixKV | None, record: PrefixKV | None, num_held_tokens: int
    ) -> tuple[Tensor, list[Ints]]:
        return self.model.hidden_states(rows, past, record)

    def _predicting_states(
        self, micro_batch: MicroBatch, run: Callable[[], tuple[Tensor, list[Ints]]]
    ) -> tuple[Tensor, list[Chunk]]:
        hidden, paths = run()
        if torch.is_grad_enabled() and not hidden.requires_grad:  # under an adapter on the head alone
            hidden = hidden.requires_grad_()
        if not len(micro_batch.targets):
            return hidden[:0].clone(), []  # FSDP warns of a view
        sources = np.concatenate([path[at] for path, at in zip(paths, micro_batch.sources, strict=True)])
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
                None if micro_batch.candidates is None else self.model.on_device(micro_batch.candidates[own]),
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
        if CANDIDATE_LOGPROBS in outputs:
            assert chunk.candidates is not None
            # Targets that share a state repeat entries. On a CPU, `gather` adds their gradients in a fixed
            # order, and indexing does not.
            entries = chunk.state_of_target[:, None] * distributions.shape[1] + chunk.candidates
            scored[CANDIDATE_LOGPROBS] = distributions.flatten().gather(0, entries.flatten()).view_as(entries)
        if top_k:
            values, token_ids = (each[chunk.state_of_target] for each in distributions.topk(top_k))
            scored |= {"top_logprobs": values, "top_token_ids": token_ids}
        return scored
