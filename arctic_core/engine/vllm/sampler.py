"""The `SamplerEngine` in front of vLLM's processes. It keeps the replies, and decides where they end."""

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationConfig

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.images import unkeyed
from arctic_core.api.jobs import Capabilities, require_features
from arctic_core.api.results import Generation
from arctic_core.api.sampler_engine import Fingerprint, SamplerEngine, WeightPiece
from arctic_core.api.samples import check_tokens
from arctic_core.api.sampling_params import SamplingParams, SequenceRequest
from arctic_core.engine.decoding.detokenizer import decode, text_up_to_stop
from arctic_core.engine.decoding.token_sampling import GREEDY_TEMPERATURE
from arctic_core.engine.devices import pick_dtype
from arctic_core.engine.distributed.shared_buffer import SharedBuffer, finish_copies
from arctic_core.engine.loading import pretrained
from arctic_core.engine.vllm.arguments import FEATURES, engine_arguments
from arctic_core.engine.vllm.images import ImageCheck
from arctic_core.engine.vllm.processes import EngineProcesses
from arctic_core.engine.vllm.readback import join_readings
from arctic_core.engine.vllm.stream import fill
from arctic_core.errors import BackendError, InputError, UnsupportedError

if TYPE_CHECKING:
    from arctic_core.engine.vllm.engine import Progress

BUFFER_BYTES = {"cpu": 32 << 20, "cuda": 128 << 20}
# vLLM raises any lower temperature to this one.
LOWEST_TEMPERATURE = 0.01
SAME_IN_VLLM = {
    "min_tokens",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
}


@dataclass(eq=False)
class _Call:
    future: Future[list[Generation]]
    names: list[str]
    done: dict[str, Generation] = field(default_factory=dict)


@dataclass
class _Reply:
    call: _Call
    params: SamplingParams
    end_ids: frozenset[int]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)


class VllmSampler(SamplerEngine):
    def __init__(self, config: ArcticRLClientConfig, device: torch.device) -> None:
        super().__init__(config.seed)
        self._device = device
        architecture = pretrained.load_architecture(config)
        text = architecture.get_text_config()
        self._vocab_size, self._max_seq_len = int(text.vocab_size), pretrained.max_seq_len(config, text)
        if (switch := pretrained.rope_switch_length(text)) and switch < self._max_seq_len:
            raise UnsupportedError(
                f"With max_seq_len={self._max_seq_len}, vLLM would encode the positions of short rows as the "
                f'trainer does only past {switch} tokens. Lower it to {switch}, or use sampler="arctic".'
            )
        dtype = str(pick_dtype(config, device)).removeprefix("torch.")
        arguments = engine_arguments(config, dtype, self._max_seq_len)
        self._shares_prompts = arguments.get("enable_prefix_caching", True)
        self._check_image = ImageCheck(config) if config.images else None
        self._image_token_id = architecture.image_token_id if config.images else None
        self.tokenizer = pretrained.load_tokenizer(config)
        self._eos_ids = self._read_eos_ids(config, architecture)
        self._names = map(str, count())
        self._replies: dict[str, _Reply] = {}
        self._calls: dict[Future[list[Generation]], _Call] = {}
        self._to_abort: list[str] = []
        self._ended: deque[Future[list[Generation]]] = deque()
        self._is_asleep = False
        self._vllm = EngineProcesses(device, config.sampling_tp_size)
        self._layout: dict[str, Any] = self._vllm.call("start", config, device.type, arguments)[0]
        self.takes_turns = bool(config.colocate)
        """It holds most of a GPU's memory while it is awake, so a role on the same GPU must be asleep."""
        if self.takes_turns:
            self.sleep()

    def _read_eos_ids(self, config: ArcticRLClientConfig, architecture: Any) -> frozenset[int]:
        file = pretrained.find_source(config).first_of("generation_config.json")
        generation = file and GenerationConfig.from_pretrained(file.parent)
        ids = pretrained.eos_token_ids(
            SimpleNamespace(config=architecture, generation_config=generation), self.tokenizer
        )
        return frozenset(token for token in ids if token < self._vocab_size)

    def capabilities(self) -> Capabilities:
        return Capabilities(
            vocab_size=self._vocab_size,
            max_seq_len=self._max_seq_len,
            has_tokenizer=self.tokenizer is not None,
            shares_prompts=self._shares_prompts,
            features=FEATURES,
            image_token_id=self._image_token_id,
        )

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts)["input_ids"]) if self.tokenizer else super().tokenize(texts)

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def start(self, sequences: list[SequenceRequest], future: Future[list[Generation]]) -> None:
        call = _Call(future, [next(self._names) for _ in sequences])
        replies, requests, limits = {}, [], self.capabilities()
        for name, row in zip(call.names, sequences, strict=True):
            # An unknown token would end vLLM 0.24.
            check_tokens("A prompt", unkeyed(row.prompt, row.images), limits)
            if self._check_image:
                for image in row.images:
                    self._check_image(image)
            end_ids = frozenset(row.params.stop_token_ids).union(
                () if row.params.ignore_eos else self._eos_ids
            )
            replies[name] = _Reply(call, row.params, end_ids)
            requests.append((name, row.prompt, row.images, vllm_params(row, end_ids)))
        if reason := self._vllm.call("add", requests)[0]:
            raise InputError(f"vLLM refused this call: {reason}")
        self._replies |= replies
        self._calls[future] = call
        future.add_done_callback(self._ended.append)  # on the thread that cancels it
        self._answer_if_done(call)

    def tick(self) -> None:
        try:
            while self._ended:
                if cancelled := self._calls.get(self._ended.popleft()):
                    self._drop(cancelled)
            self._abort()
            if self._calls:
                self._take(self._vllm.call("step")[0])
        except Exception as error:
            self._fail_all(error)

    def _take(self, progress: "Progress") -> None:
        for name, token_ids, logprobs, has_ended in progress:
            for index, (token, found) in enumerate(zip(token_ids, logprobs, strict=True), 1):
                if name in self._replies:
                    self._extend(name, token, found, is_last=has_ended and index == len(token_ids))
            if has_ended and name in self._replies:
                self._drop(self._replies[name].call, BackendError("vLLM gave up on a reply. See its log."))
        self._abort()

    def _extend(self, name: str, token: int, logprobs: dict[int, float], *, is_last: bool) -> None:
        reply = self._replies[name]
        params = reply.params
        if not math.isfinite(logprobs[token]):
            error = BackendError(
                "The model gave NaN or infinite logits, or every token is banned. If training has diverged, "
                "load a checkpoint and lower the learning rate."
            )
            self._drop(reply.call, error)
            return
        reply.token_ids.append(token)
        reply.logprobs.append(logprobs[token])
        reply.weight_versions.append(self.weight_version)
        if (
            params.top_logprobs
        ):  # vLLM adds the drawn token to them, and fills up with ones that it has ruled out
            likeliest = sorted(logprobs.items(), key=lambda entry: -entry[1])[: params.top_logprobs]
            reply.top_logprobs.append({each: value for each, value in likeliest if value > -math.inf})
        text = None
        if params.stop and len(reply.token_ids) >= params.min_tokens:
            text = text_up_to_stop(self.tokenizer, reply.token_ids, params)
        stopped = text is not None or token in reply.end_ids
        if not (stopped or is_last):
            return
        if text is None and self.tokenizer is not None:
            text = decode(self.tokenizer, reply.token_ids, params)
        del self._replies[name]
        self._to_abort += [] if is_last else [name]
        versions = reply.weight_versions
        reply.call.done[name] = Generation(
            reply.token_ids,
            reply.logprobs,
            text,
            "stop" if stopped else "length",
            versions[0],
            weight_versions=versions if len(set(versions)) > 1 else None,
            top_logprobs=reply.top_logprobs or None,
        )
        self._answer_if_done(reply.call)

    def _answer_if_done(self, call: _Call) -> None:
        if len(call.done) == len(call.names):
            del self._calls[call.future]
            if call.future.set_running_or_notify_cancel():
                call.future.set_result([call.done[name] for name in call.names])

    def _drop(self, call: _Call, error: Exception | None = None) -> None:
        del self._calls[call.future]
        self._to_abort += [name for name in call.names if self._replies.pop(name, None)]
        if error is not None and call.future.set_running_or_notify_cancel():
            call.future.set_exception(error)

    def _fail_all(self, error: Exception) -> None:
        for call in list(self._calls.values()):
            self._drop(call, error)

    def _abort(self) -> None:
        if self._to_abort:
            names, self._to_abort = self._to_abort, []
            self._vllm.call("abort", names)

    def weight_layout(self) -> dict[str, tuple[tuple[int, ...], str]]:
        return self._layout

    @cached_property
    def _buffer(self) -> SharedBuffer:
        return SharedBuffer(self._device, BUFFER_BYTES[self._device.type], self._vllm.folder)

    def load_weights(self, pieces: Iterable[WeightPiece]) -> None:
        try:
            self._take(self._vllm.call("drain")[0])
            self._vllm.call("load_weights", self._buffer.handle(), len(self._buffer.tensor))
            try:
                for parts in fill(self._buffer.tensor, pieces, self._layout):
                    finish_copies(self._device)
                    self._vllm.call("parts", parts)
            finally:
                self._vllm.call("parts", None)
        except Exception as error:
            self._fail_all(error)  # they would go on under mixed weights
            raise

    def fingerprint(self) -> Fingerprint:
        return join_readings(self._vllm.call("read"), self._layout)

    def empty_cache(self) -> None:
        self._take(self._vllm.call("drain")[0])
        self._vllm.call("clear_cache")

    def sleep(self) -> None:
        self._abort()
        self._vllm.call("sleep")
        self._is_asleep = True

    def wake(self) -> None:
        """Only the weights. The cache waits for the next request, so that a sync has room for the trainer."""
        if self._is_asleep:
            self._vllm.call("wake", ("weights",))
            self._is_asleep = False

    def close(self) -> None:
        self._vllm.close()


def vllm_params(row: SequenceRequest, end_ids: frozenset[int]) -> dict[str, Any]:
    params = row.params
    require_features(params.features, FEATURES)
    if GREEDY_TEMPERATURE <= params.temperature < LOWEST_TEMPERATURE:
        raise InputError(
            f"vLLM would sample at {LOWEST_TEMPERATURE} in place of temperature={params.temperature}. "
            "Use that, or 0."
        )
    return {key: getattr(params, key) for key in SAME_IN_VLLM} | {
        "temperature": params.temperature if params.temperature >= GREEDY_TEMPERATURE else 0.0,
        "max_tokens": row.max_tokens,
        "seed": row.seed,
        "stop_token_ids": sorted(end_ids),
        "ignore_eos": True,
        "logit_bias": dict(params.logit_bias) or None,
        "logprobs": params.top_logprobs,
    }
