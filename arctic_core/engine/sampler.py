"""The sampler: continuous batching over a private copy of the weights."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.results import Generation
from arctic_core.api.row_keys import row_digest
from arctic_core.api.sampler_engine import SamplerEngine, WeightPiece
from arctic_core.api.sampling_params import SamplingParams, SequenceRequest
from arctic_core.engine.decoding.decoders import (
    Continuation,
    Decoder,
    PlainDecoder,
    SharedDecoder,
    one_sequence_cache_tokens,
)
from arctic_core.engine.decoding.detokenizer import decode, text_up_to_stop
from arctic_core.engine.decoding.prefix_cache import PrefixCache
from arctic_core.engine.decoding.token_sampling import DrawInputs, draw
from arctic_core.engine.devices import explained, working_memory
from arctic_core.engine.loaded_model import dtype_name
from arctic_core.engine.loading.pretrained import eos_token_ids
from arctic_core.engine.scorer import Scorer
from arctic_core.errors import BackendError, ConfigError, InputError

# Reading a token makes the host wait for a GPU, so a GPU draws several between reads.
BURST_TOKENS = {"cpu": 1, "cuda": 8}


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

    def draw_inputs(self, ahead: int) -> DrawInputs:
        penalized = self.params.repetition_penalty != 1
        seen = np.concatenate([self.prompt, np.array(self.token_ids, np.int64)]) if penalized else None
        too_short = len(self.token_ids) + ahead < self.params.min_tokens
        return DrawInputs(self.generator, seen, list(self.end_ids) if too_short else ())


class Sampler(Scorer, SamplerEngine):
    def __init__(self, config: ArcticRLClientConfig, device: torch.device) -> None:
        Scorer.__init__(self, config, device, for_sampling=True)
        SamplerEngine.__init__(self, config.seed)
        self.model.module.requires_grad_(False)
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
        self._cache = PrefixCache()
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
        return (
            SharedDecoder(self.model, self._cache) if self.model.shares_prompts else PlainDecoder(self.model)
        )

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._decoder.running)

    def start(self, sequences: list[SequenceRequest], future: Future[list[Generation]]) -> None:
        call = _Call(future, len(sequences), {})
        for index, request in enumerate(sequences):
            key, params = row_digest(request.prompt), request.params
            sequence = _Sequence(
                request.prompt,
                key,
                request.max_tokens,
                params=params,
                end_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_ids),
                generator=np.random.default_rng(request.seed),
                logprobs=[],
                call=call,
                index=index,
            )
            self._waiting.setdefault(key, deque()).append(sequence)
        self._answer_if_done(call)

    @torch.inference_mode()
    def tick(self) -> None:
        """Start the waiting sequences that fit or, if none do, give each running one a token."""
        rows: list[_Sequence] = []
        try:
            if rows := self._admit():
                self._extend(rows, self._decoder.start(rows), 1)
            elif rows := list(self._decoder.running):
                self._extend(rows, self._decoder.advance(), self._burst_length(rows))
            self._decoder.drop_finished(next(iter(self._waiting), None))
        except Exception as error:
            self._fail_all(rows, explained(error))
        if not self.busy:
            self._decoder = self._new_decoder()
            if self.config.colocate:  # the trainer's turn on this device may be next
                torch.cuda.empty_cache()
        if isinstance(self._decoder, SharedDecoder):
            self._cache.trim(self._max_cache_tokens - self._decoder.num_reserved_tokens)

    def _admit(self) -> list[_Sequence]:
        running = self._decoder.running
        candidates = list(islice(self._queue(), self.config.max_concurrent_sequences - len(running)))
        if any(row.call.future.cancelled() for row in candidates):
            wanted = [row for row in self._queue() if not row.call.future.cancelled()]
            self._waiting.clear()
            for row in wanted:
                self._waiting.setdefault(row.prompt_key, deque()).append(row)
            candidates = wanted[: len(candidates)]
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

    def _burst_length(self, rows: list[_Sequence]) -> int:
        if not self.model.shares_prompts or any(row.params.repetition_penalty != 1 for row in rows):
            return 1  # these need each token on the host
        return min(
            BURST_TOKENS[self.model.device.type], *(row.max_tokens - len(row.token_ids) for row in rows)
        )

    def _extend(self, rows: list[_Sequence], logits: Tensor, length: int) -> None:
        """Draws `length` tokens a row, and only then reads them. Those past a row's end are dropped."""
        drawn = [self._draw(rows, logits, 0)]
        for ahead in range(1, length):
            assert isinstance(self._decoder, SharedDecoder)
            drawn.append(self._draw(rows, self._decoder.advance_from(drawn[-1][0], ahead), ahead))
        tokens, logprobs = (torch.stack(column, dim=1).tolist() for column in zip(*drawn, strict=True))
        for row, own_tokens, own_logprobs in zip(rows, tokens, logprobs, strict=True):
            for token, logprob in zip(own_tokens, own_logprobs, strict=True):
                if math.isnan(logprob):
                    raise BackendError(
                        "The model gave NaN or infinite logits, or every token is banned. If training has "
                        "diverged, load a checkpoint and lower the learning rate."
                    )
                row.token_ids.append(token)
                row.logprobs.append(logprob)
                self._finish_if_due(row)
                if row.finished:
                    break

    def _draw(self, rows: list[_Sequence], logits: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        by_params: dict[SamplingParams, list[int]] = {}
        for index, row in enumerate(rows):
            by_params.setdefault(row.params, []).append(index)
        if len(by_params) == 1:
            return draw(logits, rows[0].params, [row.draw_inputs(ahead) for row in rows])
        tokens, logprobs = logits.new_empty(len(rows), dtype=torch.int64), logits.new_empty(len(rows))
        for params, indices in by_params.items():
            own = self.model.on_device(indices)
            tokens[own], logprobs[own] = draw(
                logits[own], params, [rows[i].draw_inputs(ahead) for i in indices]
            )
        return tokens, logprobs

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
        self._cache.clear()
        self._decoder = self._new_decoder()

    def weight_layout(self) -> dict[str, tuple[tuple[int, ...], str]]:
        return {name: (tuple(own.shape), dtype_name(own)) for name, own in self.model.tensors().items()}

    def load_weights(self, pieces: Iterable[WeightPiece]) -> None:
        self._cache.clear()
        own = self.model.tensors()
        for name, first_row, rows in pieces:
            (own[name][first_row : first_row + len(rows)] if rows.ndim else own[name]).copy_(rows)

    def empty_cache(self) -> None:
        self._cache.clear()
        super().empty_cache()
