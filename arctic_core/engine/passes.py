"""The order of an op's forward and backward passes, which all of its workers take in step."""

from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from arctic_core.engine.distributed.shards import Shards
from arctic_core.engine.micro_batches import FILLER, MicroBatch
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.engine.model.long_prefix import PrefixKV

Backward = Callable[[], None]
Forward = Callable[[MicroBatch, PrefixKV | None, PrefixKV | None, int], tuple[Tensor, Tensor | None]]
"""Takes a micro-batch, its prefix's keys and values, where to record its own, and how many tokens'
activations are held meanwhile. Returns its states and, in training, their gradient."""


class Passes:
    """A long prefix goes forward before its children and backward after them.

    A worker that lacks the kind of micro-batch that is due runs an independent one, or else a filler.
    """

    def __init__(self, own: list[MicroBatch], model: CausalLM, shards: Shards, forward: Forward) -> None:
        self._prefixes = deque(each for each in own if each.children)
        self._independent = deque(each for each in own if not each.children)
        self._model, self._shards, self._forward = model, shards, forward

    def run(self) -> None:
        has_more = self._anyone_has(self._prefixes, self._independent)
        while has_more:
            backward = self._run_next(self._prefixes, None, 0)
            has_more = self._anyone_has(self._prefixes, self._independent)
            if backward:
                self._shards.backward(backward, is_last=not has_more)
            del backward  # its tensors must not outlive the next forward pass

    def _anyone_has(self, *queues: deque[MicroBatch]) -> bool:
        return any(self._shards.all_gather_scalar(any(queues)))

    def _run_next(self, due: deque[MicroBatch], past: PrefixKV | None, num_held: int) -> Backward | None:
        """One forward pass, and all the passes of its children. Its own backward pass is returned."""
        micro_batch = (due or self._independent or deque([FILLER])).popleft()
        record = PrefixKV(len(micro_batch.rows[0])) if micro_batch.children else None
        states, gradient = self._forward(micro_batch, past if micro_batch.start else None, record, num_held)
        self._run_children(micro_batch, record, num_held)
        if gradient is None:
            return None
        tensors, gradients = zip((states, gradient), *(record.gradients() if record else ()), strict=True)
        return partial(torch.autograd.backward, tensors, gradients)

    def _run_children(self, parent: MicroBatch, record: PrefixKV | None, num_held: int) -> None:
        children = deque(parent.children)
        while self._anyone_has(children):
            with_parent = num_held + self._model.num_tokens(parent.rows) - parent.start
            if backward := self._run_next(children, record, with_parent):
                self._shards.backward(backward, is_last=False)
