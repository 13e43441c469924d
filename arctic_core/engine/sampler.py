"""The sampler: continuous batching over a private copy of the weights."""

import math
import traceback
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.images import Image, unkeyed
from arctic_core.api.results import Generation
from arctic_core.api.row_keys import row_digest
from arctic_core.api.sampler_engine import SamplerEngine, WeightPiece
from arctic_core.api.sampling_params import SamplingParams, SequenceRequest
from arctic_core.engine.decoding.cache_budget import CacheBudget
from arctic_core.engine.decoding.decoder import NOT_FINITE, Decoder
from arctic_core.engine.decoding.detokenizer import decode, text_up_to_stop
from arctic_core.engine.decoding.plain_decoder import PlainDecoder
from arctic_core.engine.decoding.prefix_cache import PrefixCache
from arctic_core.engine.decoding.scheduler import Scheduled, Scheduler
from arctic_core.engine.decoding.shared_decoder import SharedDecoder
from arctic_core.engine.decoding.token_sampling import DrawInputs, draw, reads_every_token
from arctic_core.engine.devices import explained, trim_heap
from arctic_core.engine.loaded_model import dtype_name
from arctic_core.engine.loading.pretrained import eos_token_ids
from arctic_core.engine.memory.lending import LentPiece
from arctic_core.engine.scorer import Scorer
from arctic_core.errors import BackendError, InputError

# Reading a token makes the host wait for a GPU, so a GPU draws several between reads.
BURST_TOKENS = {"cpu": 1, "cuda": 8}


@dataclass(eq=False)
class _Call:
    future: Future[list[Generation]]
    size: int
    done: dict[int, Generation]


@dataclass(eq=False, kw_only=True)
class _Sequence(Scheduled):
    params: SamplingParams
    end_ids: frozenset[int]
    generator: np.random.Generator
    call: _Call
    index: int
    images: list[Image]
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finished: bool = False

    def draw_inputs(self, ahead: int) -> DrawInputs:
        seen = unkeyed(self.all_token_ids, self.images) if reads_every_token(self.params) else None
        too_short = len(self.token_ids) + ahead < self.params.min_tokens
        return DrawInputs(self.generator, seen, list(self.end_ids) if too_short else (), len(self.prompt))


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
        self._cache = PrefixCache()
        self._decoder: Decoder[_Sequence] = (
            SharedDecoder(self.model, self._cache) if self.model.shares_prompts else PlainDecoder(self.model)
        )
        budget = CacheBudget(self.model)
        self._scheduler = Scheduler(self._decoder, config.max_concurrent_sequences, budget.measure)
        # Calls that were cancelled or have failed, and may still have sequences. Any thread may add one.
        self._abandoned: deque[Future[list[Generation]]] = deque()
        self._has_blameless_failure = False

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer is None:
            raise InputError("The model has no tokenizer, so prompts must be token ids.")
        return list(self.tokenizer(texts)["input_ids"])

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    def start(self, sequences: list[SequenceRequest], future: Future[list[Generation]]) -> None:
        call = _Call(future, len(sequences), {})
        end_ids = {params: self._end_ids(params) for params in {request.params for request in sequences}}
        for params, own in end_ids.items():
            if params.min_tokens and len(own) == self.model.vocab_size:
                problem = f"min_tokens={params.min_tokens} bans the stop tokens, and every token is one."
                self._fail(call, InputError(f"{problem} Shorten stop_token_ids, or leave min_tokens out."))
                return
        images = [self.model.hold(request.images) for request in sequences]
        vision = self.model.vision
        shifts = [vision.position_shift(row.prompt) if vision and row.images else 0 for row in sequences]
        for index, request in enumerate(sequences):
            sequence = _Sequence(
                request.prompt,
                row_digest(request.prompt),
                request.max_tokens,
                params=request.params,
                end_ids=end_ids[request.params],
                generator=np.random.default_rng(request.seed),
                call=call,
                index=index,
                images=images[index],
                position_shift=shifts[index],
            )
            self._scheduler.add(sequence)
        abandon = self._abandoned.append
        future.add_done_callback(lambda done: abandon(done) if done.cancelled() or done.exception() else None)
        self._answer_if_done(call)

    def _end_ids(self, params: SamplingParams) -> frozenset[int]:
        return frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._eos_ids)

    @torch.inference_mode()
    def tick(self) -> None:
        """Start the waiting sequences that fit or, if none do, give each running one a token."""
        try:
            self._drop_abandoned()
            if joining := self._scheduler.admit():
                self._prefill(joining)
            elif self._decoder.running:
                self._decode()
            self._drop_abandoned()
            self._scheduler.end_tick()
        except Exception as error:  # of the cache itself, so no call is more to blame than another
            self._fail_all(explained(error))
        if not self.busy and self.config.colocate:  # the trainer's turn on this device may be next
            torch.cuda.empty_cache()

    def _drop_abandoned(self) -> None:
        if self._abandoned:
            self._abandoned.clear()
            self._scheduler.drop(lambda row: row.call.future.done())

    def _prefill(self, rows: list[_Sequence]) -> None:
        try:
            logits = self._decoder.start(rows)
        except Exception as error:
            self._isolate(rows, error)
        else:
            self._record(rows, [self._draw(rows, logits, 0)])

    def _decode(self) -> None:
        """Draws a burst of tokens a row, and only then reads them. Those past a row's end are dropped."""
        length = self._burst_length(self._decoder.running)
        if not (rows := self._scheduler.make_room(length)):
            return
        drawn: list[tuple[Tensor, Tensor]] = []
        try:
            drawn.append(self._draw(rows, self._decoder.advance(), 0))
            for ahead in range(1, length):
                assert isinstance(self._decoder, SharedDecoder)
                drawn.append(self._draw(rows, self._decoder.advance_from(drawn[-1][0], ahead), ahead))
        except Exception as error:
            if drawn:  # their noise is spent
                self._record(rows, drawn)
            rows = self._decoder.running
            self._decoder.clear()
            if self._has_blameless_failure:  # then it is the batch that is too large
                self._scheduler.run_fewer(len(rows) // 2)
            self._has_blameless_failure = True
            self._isolate(rows, error)
        else:
            self._record(rows, drawn)

    def _isolate(self, rows: list[_Sequence], error: Exception) -> None:
        """After a pass on these failed: blames their call if they have one, or else tries each call alone."""
        numbers = {call: number for number, call in enumerate(dict.fromkeys(row.call for row in rows), 1)}
        if len(numbers) == 1:
            self._fail(rows[0].call, explained(error))
            return
        for row in rows:
            row.quarantine = numbers[row.call]
        self._scheduler.requeue(sorted(rows, key=lambda row: row.quarantine))

    def _burst_length(self, rows: list[_Sequence]) -> int:
        if not self.model.shares_prompts or any(reads_every_token(row.params) for row in rows):
            return 1
        return min(
            BURST_TOKENS[self.model.device.type], *(row.max_tokens - len(row.token_ids) for row in rows)
        )

    def _draw(self, rows: list[_Sequence], logits: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        by_params: dict[SamplingParams, list[int]] = {}
        for index, row in enumerate(rows):
            by_params.setdefault(row.params, []).append(index)
        if len(by_params) == 1:
            return self._draw_alike(rows, logits, ahead)
        tokens, logprobs = logits.new_empty(len(rows), dtype=torch.int64), logits.new_empty(len(rows))
        for indices in by_params.values():
            own = self.model.on_device(indices)
            tokens[own], logprobs[own] = self._draw_alike([rows[i] for i in indices], logits[own], ahead)
        return tokens, logprobs

    def _draw_alike(self, rows: list[_Sequence], logits: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        try:
            drawn = draw(logits, rows[0].params, [row.draw_inputs(ahead) for row in rows])
            for row, likeliest in zip(rows, drawn.likeliest or (), strict=False):
                row.top_logprobs.append(likeliest)
            return drawn.tokens, drawn.logprobs
        except Exception as error:
            for row in rows:
                self._fail(row.call, explained(error))
            return logits.new_zeros(len(rows), dtype=torch.int64), logits.new_full([len(rows)], math.nan)

    def _record(self, rows: list[_Sequence], drawn: list[tuple[Tensor, Tensor]]) -> None:
        columns = [torch.stack(column, dim=1).double() for column in zip(*drawn, strict=True)]
        for row, tokens, logprobs in zip(rows, *torch.stack(columns).tolist(), strict=True):
            try:
                for token, logprob in zip(tokens, logprobs, strict=True):
                    if math.isnan(logprob):
                        raise BackendError(NOT_FINITE)
                    row.token_ids.append(int(token))
                    row.logprobs.append(logprob)
                    row.weight_versions.append(self.weight_version)
                    self._finish_if_due(row)
                    if row.finished:
                        break
            except Exception as error:
                self._fail(row.call, error)
        self._scheduler.finish([row for row in rows if row.finished])

    def _finish_if_due(self, row: _Sequence) -> None:
        params, length = row.params, len(row.token_ids)
        text = None
        if params.stop and length >= params.min_tokens:
            text = text_up_to_stop(self.tokenizer, row.token_ids, params)
        stopped = text is not None or row.token_ids[-1] in row.end_ids
        row.finished = stopped or length == row.max_tokens
        if not row.finished:
            return
        if text is None and self.tokenizer is not None:
            text = decode(self.tokenizer, row.token_ids, params)
        versions = set(row.weight_versions)
        row.call.done[row.index] = Generation(
            row.token_ids,
            row.logprobs,
            text,
            "stop" if stopped else "length",
            min(versions),
            row.weight_versions if len(versions) > 1 else None,
            row.top_logprobs or None,
        )
        self._answer_if_done(row.call)

    def _answer_if_done(self, call: _Call) -> None:
        if len(call.done) == call.size:
            with suppress(InvalidStateError):  # it was cancelled
                call.future.set_result([call.done[index] for index in range(call.size)])

    def _fail(self, call: _Call, error: Exception) -> None:
        self._has_blameless_failure = False
        traceback.clear_frames(error.__traceback__)  # which hold the activations
        with suppress(InvalidStateError):  # it was cancelled, or has failed already
            call.future.set_exception(error)

    def _fail_all(self, error: Exception) -> None:
        self._scheduler.preempt_all()
        for call in {row.call for row in self._scheduler.sequences()}:
            self._fail(call, error)
        self._scheduler.drop(lambda row: True)
        self._scheduler.end_tick()

    def weight_layout(self) -> dict[str, tuple[tuple[int, ...], str]]:
        return {name: (tuple(own.shape), dtype_name(own)) for name, own in self.model.tensors().items()}

    def load_weights(self, pieces: Iterable[WeightPiece]) -> None:
        """May come between two ticks. Running replies go on under the new weights, after a new prefill."""
        self._scheduler.preempt_all()
        self.model.forget_images()
        own = self.model.live_tensors
        self.model.packed_linears.invalidate(own.values())
        has_freed = False
        try:
            for piece in pieces:
                name, first_row, rows = piece
                if isinstance(piece, LentPiece) and rows.device == own[name].device:
                    has_freed |= self._shared.borrow(own[name], piece)
                    continue
                self._shared.make_own(own[name])
                (own[name][first_row : first_row + len(rows)] if rows.ndim else own[name]).copy_(rows)
        except BaseException:
            self._fail_all(BackendError("A sync broke off and left mixed weights. Sync, and sample again."))
            raise
        if has_freed:  # the old weights have left holes that later tensors may not fit
            trim_heap()

    def empty_cache(self) -> None:
        self._scheduler.preempt_all()
        super().empty_cache()

    def sleep(self) -> None:
        self.model.packed_linears.free()
        super().sleep()

    def close(self) -> None:
        self.model.packed_linears.remove()
        self._decoder.clear()
        super().close()
