"""Cortex's generate payloads, whose parameters are vLLM's, on our sampler."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from arctic_core.api.batch import Batch
from arctic_core.api.outputs import TOP_K_OUTPUTS, checked_top_k
from arctic_core.api.samples import Sample
from arctic_core.api.sampling_params import SamplingParams, SequenceRequest, sequence_requests
from arctic_core.errors import InputError
from arctic_core.ops.definitions import Forward, Generate
from arctic_core.server.job_registry import RunningSubJob
from arctic_core.wire.cortex import VLLM_KEYS, VLLM_PENALTY_KEYS
from arctic_core.wire.frames import Lazy
from arctic_core.wire.native import MAX_REQUEST_ROWS

VLLM_DEFAULT_MAX_TOKENS, VLLM_DEFAULT_MAX_LOGPROBS = 16, 20
LOGPROB_KEYS = {"logprobs", "prompt_logprobs", "return_sampled_logprobs_only"}


@dataclass(frozen=True)
class Prompt:
    request: SequenceRequest
    options: Mapping[str, Any]

    def wants(self, key: str) -> bool:
        return self.options.get(key) is not None


def _entries(token_ids: Any, logprobs: Any, likeliest: Any = None) -> list[dict[str, Any]]:
    own = zip(token_ids, logprobs, likeliest or [{}] * len(token_ids), strict=True)
    return [
        {str(token): {"logprob": float(value)} for token, value in ({int(there): logprob} | top).items()}
        for there, logprob, top in own
    ]


async def read_prompts(payload: Mapping[str, Any], sampler: RunningSubJob) -> list[Prompt]:
    prompts, given = payload["prompts"], payload.get("sampling_params")
    flat = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int | np.integer))
    prompts = [prompts] if flat else prompts
    if len(prompts) > MAX_REQUEST_ROWS:
        raise InputError(f"A request may hold {MAX_REQUEST_ROWS} prompts, not {len(prompts)}.")
    all_options = given if isinstance(given, list) else [given] * len(prompts)
    if len(all_options) != len(prompts):
        raise InputError(f"Got {len(prompts)} prompts and {len(all_options)} sampling_params.")
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    tokenized = iter(await sampler.engine.tokenize(texts) if texts else ())
    rows = [next(tokenized) if isinstance(prompt, str) else prompt for prompt in prompts]
    return [_prompt(row, options or {}, sampler) for row, options in zip(rows, all_options, strict=True)]


def _prompt(token_ids: Any, options: Mapping[str, Any], sampler: RunningSubJob) -> Prompt:
    if unknown := sorted(
        set(options) - {*VLLM_KEYS, *VLLM_PENALTY_KEYS, *LOGPROB_KEYS, "max_tokens", "seed", "n"}
    ):
        raise InputError(f"This server cannot honour the sampling_params {unknown}.")
    if options.get("n", 1) != 1:
        raise InputError("This server gives one reply per prompt. Use n=1.")
    limit = getattr(sampler.spec.block, "vllm_config", {}).get("max_logprobs", VLLM_DEFAULT_MAX_LOGPROBS)
    for key in ("logprobs", "prompt_logprobs"):
        if checked_top_k(key, options.get(key) or 0, sampler.capabilities.vocab_size) > limit:
            raise InputError(f"{key}={options[key]} is over {limit}. Raise vllm_config.max_logprobs.")
    # Like vLLM, it ends a reply at the length limit rather than refusing it.
    room = max(1, sampler.spec.block.max_seq_len - len(token_ids))
    max_tokens = options.get("max_tokens", VLLM_DEFAULT_MAX_TOKENS)
    params = SamplingParams(
        **{key: options[key] for key in VLLM_KEYS | VLLM_PENALTY_KEYS if options.get(key) is not None},
        max_tokens=room if max_tokens is None else min(room, max_tokens),
        logprobs_mode="processed",
        top_logprobs=options.get("logprobs") or 0,
    )
    limits = sampler.capabilities.replace(max_seq_len=sampler.spec.block.max_seq_len)
    (request,) = sequence_requests([token_ids], params, limits)
    return Prompt(
        replace(request, seed=None if options.get("seed") is None else abs(int(options["seed"]))), options
    )


async def generate(prompts: list[Prompt], sampler: RunningSubJob) -> list[dict[str, Any]]:
    replies = await sampler.send(Generate([prompt.request for prompt in prompts]))
    results: list[dict[str, Any]] = [
        {"text": reply.text or "", "token_ids": reply.token_ids, "finish_reason": reply.finish_reason}
        for reply in replies
    ]
    for prompt, reply, result in zip(prompts, replies, results, strict=True):
        if prompt.wants("logprobs"):
            bare = prompt.options.get("return_sampled_logprobs_only")
            result["logprobs"] = (
                reply.logprobs
                if bare
                else Lazy(partial(_entries, reply.token_ids, reply.logprobs, reply.top_logprobs))
            )
    if scored := [index for index, prompt in enumerate(prompts) if prompt.wants("prompt_logprobs")]:
        batch = await asyncio.to_thread(Batch.of, [Sample(prompts[index].request.prompt) for index in scored])
        counts = [prompts[index].options["prompt_logprobs"] for index in scored]
        scores = await sampler.send(Forward(batch, 1.0, ("logprobs",), max(counts)))
        rows = {name: batch.spread(column) for name, column in scores.items()}
        for row, (index, count) in enumerate(zip(scored, counts, strict=True)):
            tops = [rows[name][row][1:, :count].tolist() for name in TOP_K_OUTPUTS if count]
            likeliest = [dict(zip(*pair, strict=True)) for pair in zip(*tops, strict=True)]
            entries = _entries(prompts[index].request.prompt[1:], rows["logprobs"][row][1:], likeliest)
            results[index]["prompt_logprobs"] = [None, *entries]
    return results
