"""Sampling parameters, and the lowering of a `generate` call to one request per sequence."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from arctic_core.api.images import Image
from arctic_core.api.jobs import Capabilities, Feature
from arctic_core.api.outputs import checked_top_k
from arctic_core.api.row_keys import row_digest
from arctic_core.api.samples import Ints, Prompt, as_prompt, check_row
from arctic_core.api.validated import Settings
from arctic_core.errors import InputError

MAX_SAMPLES_PER_PROMPT = 65536
# A request that is full of images by this rate still fits in a frame.
IMAGE_BYTES_PER_TOKEN = 32


# The ranges of OpenAI's API, which vLLM also keeps.
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]


def _as_pairs(value: Any) -> Any:
    return tuple(value.items()) if isinstance(value, Mapping) else () if value is None else value


def _as_sequence(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str | int) else value


class SamplingParams(Settings):
    """How to sample. The model's own generation config contributes only its EOS ids."""

    error_type = InputError

    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES_PER_PROMPT)] = 1
    max_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt = 0
    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = -1
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: PositiveFloat = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[tuple[tuple[int, Bias], ...], BeforeValidator(_as_pairs)] = ()
    """Given as a mapping of token ids, and kept as pairs so that equal parameters hash alike."""
    top_logprobs: NonNegativeInt = 0
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_sequence)] = ()
    stop_token_ids: Annotated[tuple[int, ...], BeforeValidator(_as_sequence)] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs_mode: Literal["tempered", "processed"] = "tempered"
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    @model_validator(mode="after")
    def _min_fits_max(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens={self.min_tokens} is over max_tokens={self.max_tokens}. Lower it.")
        return self

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        if problem["loc"] == ("logprobs",):
            return (
                f"logprobs={problem['input']!r} is not a setting: every reply has its own tokens' log-probs, "
                "and top_logprobs adds those of the likeliest tokens. Leave it out."
            )
        return super()._explain(problem)

    @property
    def has_additive_terms(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias)

    @property
    def features(self) -> set[Feature]:
        """What a backend needs in order to report these log-probs."""
        needed = {Feature.SAMPLING_TEMPERATURE} if self.temperature not in (0, 1) else set()
        needed |= {Feature.PENALTIES} if self.has_additive_terms else set()
        needed |= {Feature.TOP_LOGPROBS} if self.top_logprobs else set()
        truncated = self.temperature and (self.top_p < 1 or self.top_k > 0 or self.min_p)
        if truncated or self.min_tokens or self.repetition_penalty != 1 or self.has_additive_terms:
            processed = self.logprobs_mode == "processed"
            needed.add(Feature.FILTERED_LOGPROBS if processed else Feature.UNFILTERED_LOGPROBS)
        return needed


@dataclass(frozen=True)
class SequenceRequest:
    """One sequence to sample. `max_tokens` and `seed` here replace those in `params`."""

    prompt: Ints
    """Keyed: an image's tokens are replaced by its key."""
    params: SamplingParams
    max_tokens: int
    seed: int | None
    images: tuple[Image, ...] = ()

    @property
    def size(self) -> int:
        """The most tokens that go or come back for it, for the limits on a request."""
        of_images = sum(image.nbytes for image in self.images) // IMAGE_BYTES_PER_TOKEN
        return of_images + len(self.prompt) + self.max_tokens * (1 + self.params.top_logprobs)


def derive_seed(*parts: int | str) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def sequence_requests(
    prompts: Iterable[Prompt | ArrayLike], params: SamplingParams, capabilities: Capabilities
) -> list[SequenceRequest]:
    """`params.n` requests for each prompt, in prompt order."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be a list of token-id lists, got {prompts!r:.80}.")
    if params.stop and not capabilities.has_tokenizer:
        raise InputError(f"stop={params.stop} needs a tokenizer, and the model has none. Use stop_token_ids.")
    for key, tokens in (("stop_token_ids", params.stop_token_ids), ("logit_bias", dict(params.logit_bias))):
        if outside := [token for token in tokens if not 0 <= token < capabilities.vocab_size]:
            raise InputError(f"{key} {outside} must be from 0 to {capabilities.vocab_size - 1}.")
    checked_top_k("top_logprobs", params.top_logprobs, capabilities.vocab_size)

    requests = []
    # Rows with equal parameters are sent and drawn together, so these must not tell them apart.
    common = params.model_copy(update={"n": 1, "max_tokens": None, "seed": None})
    copies: Counter[str] = Counter()
    first: dict[int, Image] = {}  # equal images become one object, which is pickled once
    for index, given in enumerate(prompts):
        name = f"prompts[{index}]"
        check_row(name, own := as_prompt(name, given), capabilities)
        prompt, images = own.keyed_ids, tuple(first.setdefault(image.key, image) for image in own.images)
        max_tokens = _reply_limit(name, prompt, params, capabilities.max_seq_len)
        key = row_digest(prompt)
        for _ in range(params.n):
            # Copies of a prompt get different seeds; otherwise a seeded group would be one sample.
            seed = None if params.seed is None else derive_seed(params.seed, key, copies[key])
            copies[key] += 1
            requests.append(SequenceRequest(prompt, common, max_tokens, seed, images))
    return requests


def _reply_limit(name: str, prompt: Ints, params: SamplingParams, max_seq_len: int) -> int:
    if not np.size(prompt):
        raise InputError(f"{name} is empty. Give at least one token, such as BOS.")
    if prompt[-1] < 0:
        raise InputError(f"{name} ends within an image. Add the tokens that the chat template puts after it.")
    room = max_seq_len - len(prompt)
    needed = params.max_tokens or max(1, params.min_tokens)
    if needed > room:
        raise InputError(
            f"{name} has {len(prompt)} tokens and needs room for {needed} more, over "
            f"max_seq_len={max_seq_len}. Shorten it, lower max_tokens or raise max_seq_len."
        )
    return params.max_tokens or room
