"""Answers a batch of Tinker's sampling requests. Those for the same weights are computed together."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from skyrl.tinker import types

from arctic_core import ArcticRLClient, ForwardResult, Sample
from arctic_plugins.adapter import vllm_settings
from arctic_plugins.tinker.answers import answer
from arctic_plugins.tinker.inputs import read_input


def sample(batch: Any, client_with: Callable[[str | None, str, bool], ArcticRLClient]) -> dict[str, Any]:
    """`client_with` takes a model, its sampler checkpoint, and whether the prompt is to be scored."""
    groups: defaultdict[tuple[str | None, str, bool], dict[str, tuple[range, int]]] = defaultdict(dict)
    answers: dict[str, Any] = {}
    for request_id, model_id, start, end, scoring, top_k in batch.request_batch_slices:
        groups[model_id, batch.all_checkpoint_paths[start], scoring][request_id] = range(start, end), top_k
    # All are submitted before any is awaited, so that they are decoded together.
    for (model_id, archive, scoring), requests in groups.items():
        client = answer(partial(client_with, model_id, archive, scoring))
        if isinstance(client, types.ErrorResponse):
            answers |= dict.fromkeys(requests, client)
        else:
            answers |= _submit(client, batch, requests, scoring)
    return {request_id: answer(each) if callable(each) else each for request_id, each in answers.items()}


def _likeliest(scores: ForwardResult, row: int, top_k: int) -> list[list[tuple[int, float]]]:
    columns = (scores.outputs[name][row][:, :top_k].tolist() for name in ("top_token_ids", "top_logprobs"))
    return [list(zip(*pair, strict=True)) for pair in zip(*columns, strict=True)]


def _where_scored(sample: Sample, values: list[Any]) -> list[Any]:
    """None for the first token and for those of images."""
    return [value if is_scored else None for value, is_scored in zip(values, sample.loss_mask, strict=True)]


def _submit(
    client: ArcticRLClient, batch: Any, requests: dict[str, tuple[range, int]], scoring: bool
) -> dict[str, Any]:
    """For each request, its refusal or a function that waits for its output."""
    accepted: list[Sample] = []
    top_ks = [0]

    def start(indices: range, top_k: int) -> Callable[[], Any]:
        prompt = read_input(batch.all_model_inputs[indices[0]], client.config)
        asked = batch.all_sampling_params[indices[0]]
        given = asked.model_dump(exclude={"stop_tokens", "stop_strings"})
        given |= {"n": len(indices), "stop": asked.stop_strings, "stop_token_ids": asked.stop_tokens}
        given["skip_special_tokens"] = False  # a stop string may be one, or hold one
        params = vllm_settings.sampling_params(given, client.capabilities.max_seq_len - len(prompt))
        if top_k:  # which refuses, for this request alone, what the backend cannot give
            client.fwd_no_grad([], top_k=top_k)
        replies = client.generate([prompt], params)
        top_ks.append(top_k)
        accepted.append(Sample(prompt.token_ids, images=prompt.images))
        return partial(output, replies, len(accepted) - 1, top_k)

    def output(replies: Any, row: int, top_k: int) -> Any:
        sequences = [
            types.GeneratedSequence(
                stop_reason=each.finish_reason, tokens=each.token_ids, logprobs=each.logprobs
            )
            for each in replies.result()
        ]
        prompt_logprobs = scores and _where_scored(accepted[row], scores.result().logprobs[row].tolist())
        likeliest = None
        if scores and top_k:
            likeliest = _where_scored(accepted[row], _likeliest(scores.result(), row, top_k))
        return types.SampleOutput(
            sequences=sequences, prompt_logprobs=prompt_logprobs, topk_prompt_logprobs=likeliest
        )

    started = {request_id: answer(partial(start, *asked)) for request_id, asked in requests.items()}
    scores = client.fwd_no_grad(accepted, top_k=max(top_ks)) if scoring and accepted else None
    return started
