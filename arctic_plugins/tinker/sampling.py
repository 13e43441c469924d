"""Answers a batch of Tinker's sampling requests. Those for the same weights are computed together."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from skyrl.tinker import types

from arctic_core import ArcticRLClient, Sample, UnsupportedError
from arctic_plugins.adapter import vllm_settings
from arctic_plugins.tinker.answers import answer
from arctic_plugins.tinker.losses import token_ids


def sample(batch: Any, client_with: Callable[[str | None, str, bool], ArcticRLClient]) -> dict[str, Any]:
    """`client_with` takes a model, its sampler checkpoint, and whether the prompt is to be scored."""
    groups: defaultdict[tuple[str | None, str, bool], dict[str, range]] = defaultdict(dict)
    answers: dict[str, Any] = {}
    for request_id, model_id, start, end, scoring, top_k in batch.request_batch_slices:
        if top_k:
            answers[request_id] = answer(_refuse_top_k)
        else:
            groups[model_id, batch.all_checkpoint_paths[start], scoring][request_id] = range(start, end)
    # All are submitted before any is awaited, so that they are decoded together.
    for (model_id, archive, scoring), requests in groups.items():
        client = answer(partial(client_with, model_id, archive, scoring))
        if isinstance(client, types.ErrorResponse):
            answers |= dict.fromkeys(requests, client)
        else:
            answers |= _submit(client, batch, requests, scoring)
    return {request_id: answer(each) if callable(each) else each for request_id, each in answers.items()}


def _refuse_top_k() -> None:
    raise UnsupportedError("topk_prompt_logprobs is not available: only each token's own log-prob is.")


def _submit(client: ArcticRLClient, batch: Any, requests: dict[str, range], scoring: bool) -> dict[str, Any]:
    """For each request, its refusal or a function that waits for its output."""
    accepted: list[Sample] = []

    def start(indices: range) -> Callable[[], Any]:
        prompt, asked = token_ids(batch.all_model_inputs[indices[0]]), batch.all_sampling_params[indices[0]]
        given = asked.model_dump(exclude={"stop_tokens", "stop_strings"})
        given |= {"n": len(indices), "stop": asked.stop_strings, "stop_token_ids": asked.stop_tokens}
        given["skip_special_tokens"] = False  # a stop string may be one, or hold one
        params = vllm_settings.sampling_params(given, client.capabilities.max_seq_len - len(prompt))
        replies = client.generate([prompt], params)
        accepted.append(Sample(prompt))
        return partial(output, replies, len(accepted) - 1)

    def output(replies: Any, row: int) -> Any:
        sequences = [
            types.GeneratedSequence(
                stop_reason=each.finish_reason, tokens=each.token_ids, logprobs=each.logprobs
            )
            for each in replies.result()
        ]
        prompt_logprobs = scores and [None, *scores.result().logprobs[row][1:].tolist()]
        return types.SampleOutput(sequences=sequences, prompt_logprobs=prompt_logprobs)

    started = {request_id: answer(partial(start, indices)) for request_id, indices in requests.items()}
    scores = client.fwd_no_grad(accepted) if scoring and accepted else None
    return started
