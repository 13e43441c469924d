"""The sampler: continuous batching over a private copy of the weights."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from arctic_core.config import ArcticRLClientConfig
from arctic_core.engine.decoders import (
    Continuation,
    Decoder,
    PlainDecoder,
    SharedDecoder,
    one_sequence_cache_tokens,
)
from arctic_core.engine.detokenizer import decode, text_up_to_stop
from arctic_core.engine.devices import working_memory
from arctic_core.engine.drawing import DrawInputs, draw
from arctic_core.engine.loading import eos_token_ids
from arctic_core.engine.resident import differences
from arctic_core.engine.scorer import Scorer
from arctic_core.errors import BackendError, ConfigError, InputError
from arctic_core.results import Generation
from arctic_core.sampling import SamplingParams, SequenceRequest, derive_seed, prompt_key


@dataclass
class _Call:
    future: Future[list[Generation]]
    size: int
    done: dict[int, Generation]


@dataclass(eq=False, kw_only=True)
class _Sequence(Continuation):
    params: SamplingParams
    end_ids: frozenset[int]
    generator: np.random.Generator
    logprobs: list[float]
    call: _Call
    index: int

    def draw_inputs(self) -> DrawInputs:
        penalized = self.params.repetition_penalty != 1
        seen = np.concatenate([self.prompt, np.array(self.token_ids, np.int64)]) if penalized else None
        too_short = len(self.token_ids) < self.params.min_tokens
        return DrawInputs(self.generator, seen, list(self.end_ids) if too_short else ())


class Sampler(Scorer):
    """Call `tick` while it is `busy`. Every other method but `submit` needs it idle."""

    def __init__(self, config: ArcticRLClientConfig, device: torch.device) -> None:
        super().__init__(config, device, for_sampling=True)
        self.model.module.requires_grad_(False)
        self.weight_version = 0
        self._eos_ids = frozenset(
            token
            for token in eos_token_ids(self.model.module, self.tokenizer)
            if token < self.model.vocab_size
        )
        if config.max_cache_tokens and config.max_cache_tokens < (
            needed := one_sequence_cache_tokens(self.model)
        ):
            raise ConfigError(
                f"max_cache_tokens={config.max_cache_tokens} is too small for one sequence of max_seq_len="
                f"{self.model.max_seq_len}. Raise it to {needed}, or lower max_seq_len."
            )
        self._max_cache_tokens = config.max_cache_tokens or working_memory(device) // self._bytes_per_token()
        self._seed = config.seed
        self._times_asked: Counter[str] = Counter()
        self._waiting: dict[str, deque[_Sequence]] = {}
        self._decoder = self._new_decoder()

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer is None:
            raise InputError("The model has no tokenizer, so prompts must be token ids.")
        return list(self.tokenizer(texts)["input_ids"])

    def _bytes_per_token(self) -> int:
        architecture = self.model.architecture
        layers, width = (getattr(architecture, key, 0) or 1 for key in ("num_hidden_layers", "hidden_size"))
        return self.model.cache_bytes_per_token or 2 * layers * width * self.model.dtype.itemsize

    def _new_decoder(self) -> Decoder[_Sequence]:
        return SharedDecoder(self.model) if self.model.shares_prompts else PlainDecoder(self.model)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._decoder.running)

    def submit(self, sequences: list[SequenceRequest], future: Future[list[Generation]]) -> None:
        self.wake()
        call = _Call(future, len(sequences), {})
        for index, request in enumerate(sequences):
            key, params = prompt_key(request.prompt), request.params
            sequence = _Sequence(
                request.prompt,
                key,
                request.max_tokens,
                params=params,
                end_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_ids),
                generator=np.random.default_rng(
                    self._next_seed(key) if request.seed is None else request.seed
                ),
                logprobs=[],
                call=call,
                index=index,
            )
            self._waiting.setdefault(key, deque()).append(sequence)
        self._answer_if_done(call)

    def _next_seed(self, key: str) -> int:
        # Counting per prompt makes a run repeatable whatever the order in which prompts arrive.
        self._times_asked[key] += 1
        return derive_seed(self._seed, self.weight_version, key, self._times_asked[key])

    @torch.inference_mode()
    def tick(self) -> None:
        """Start the waiting sequences that fit or, if none do, give each running one a token."""
        rows: list[_Sequence] = []
        try:
            if rows := self._admit():
                logits = self._decoder.start(rows)
            else:
                rows, logits = list(self._decoder.running), self._decoder.advance()
            self._extend(rows, logits)
            self._decoder.drop_finished(next(iter(self._waiting), None))
        except Exception as error:
            self._fail_all(rows, error)
        if not self.busy:
            self._decoder = self._new_decoder()

    def _admit(self) -> list[_Sequence]:
        running = self._decoder.running
        candidates = list(islice(self._queue(), self.config.max_concurrent_sequences - len(running)))
        count = self._decoder.num_that_fit(candidates, self._max_cache_tokens) if candidates else 0
        # A sequence that is over the default budget by itself runs alone rather than never.
        joining = candidates[: count if running else max(1, count)]
        for sequence in joining:
            group = self._waiting[sequence.prompt_key]
            group.popleft()
            if not group:
                del self._waiting[sequence.prompt_key]
        return joining

    def _queue(self) -> Iterator[_Sequence]:
        return chain.from_iterable(self._waiting.values())

    def _extend(self, rows: list[_Sequence], logits: Tensor) -> None:
        by_params: dict[SamplingParams, list[int]] = {}
        for index, row in enumerate(rows):
            by_params.setdefault(row.params, []).append(index)
        for params, indices in by_params.items():
            own_logits = logits if len(indices) == len(rows) else logits[indices]
            drawn = draw(own_logits, params, [rows[index].draw_inputs() for index in indices])
            for index, token, logprob in zip(indices, *drawn, strict=True):
                rows[index].token_ids.append(token)
                rows[index].logprobs.append(logprob)
                self._finish_if_due(rows[index])

    def _finish_if_due(self, row: _Sequence) -> None:
        params, length = row.params, len(row.token_ids)
        text = None
        if params.stop and length >= params.min_tokens:
            text = text_up_to_stop(self.tokenizer, row.token_ids, params)
        stopped = text is not None or row.token_ids[-1] in row.end_ids
        row.finished = stopped or length == row.max_tokens or row.call.future.cancelled()
        if not row.finished:
            return
        if text is None and self.tokenizer is not None:
            text = decode(self.tokenizer, row.token_ids, params)
        row.call.done[row.index] = Generation(
            row.token_ids, row.logprobs, text, "stop" if stopped else "length", self.weight_version
        )
        self._answer_if_done(row.call)

    def _answer_if_done(self, call: _Call) -> None:
        if len(call.done) == call.size and call.future.set_running_or_notify_cancel():
            call.future.set_result([call.done[index] for index in range(call.size)])

    def _fail_all(self, rows: list[_Sequence], error: Exception) -> None:
        for future in {row.call.future for row in (*rows, *self._decoder.running, *self._queue())}:
            if not future.done() and future.set_running_or_notify_cancel():
                future.set_exception(error)
        self._waiting.clear()
        self._decoder = self._new_decoder()

    def load_weights(self, tensors: Mapping[str, Tensor], version: int) -> int:
        own = self.model.tensors()
        if problems := differences(own, {name: tensor.shape for name, tensor in tensors.items()}):
            raise BackendError(f"The sync was refused and the sampler keeps its weights. Tensors {problems}.")
        for name, tensor in own.items():
            tensor.copy_(tensors[name])
        if version != self.weight_version:
            self.weight_version = version
            self._times_asked.clear()
        return version

    def random_state(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "weight_version": self.weight_version,
            "times_asked": dict(self._times_asked),
        }

    def set_random_state(self, state: Mapping[str, Any]) -> None:
        self._seed = state["seed"]
        current = state["weight_version"] == self.weight_version
        self._times_asked = Counter(state["times_asked"] if current else {})
