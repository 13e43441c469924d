"""Our requests to Cortex, op by op, against those of Snowflake's own two clients for the same work.

Sections are those of `docs/reference/rest-api.md` in snowflakedb/cortex-training.
"""

import base64
import json
import re
from collections import defaultdict
from contextlib import nullcontext
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

from arctic_core import Capabilities, InputError, PPOLoss
from arctic_core.server import cortex_training
from arctic_core.transports.http.cortex import payloads
from arctic_core.wire import chunks, frames
from tests.support import reference
from tests.support.servers import PREFIX, proxying

TRAINER, SAMPLER = "body.sub_job_configs.training_config", "body.sub_job_configs.inference_config"
MODEL_INPUTS = {
    "frame.kwargs.use_cache": "10.1 leaves kwargs open; the RL recipe and custom_loss.py send it",
    "frame.kwargs.temperature": "10.1 leaves kwargs open; the RL recipe sends it, and a probe tries it",
}
GRPO_KEYS = ["c_clip", "dp_size", "eps_clip_higher", "kl_loss_coef", "kl_loss_type", "use_kl_loss"]
VLLM_KEYS = ["ignore_eos", "include_stop_str_in_output", "min_p", "min_tokens", "repetition_penalty", "seed"]
VLLM_KEYS += ["skip_special_tokens", "stop", "stop_token_ids", "top_k", "top_p"]
# What neither client sends for this work, with the section that allows it.
ONLY_OURS = {
    "GET /api/v2/cortex-training/models": {"route": "5.4"},
    "GET /": {"route": "5.3"},
    "POST /": {
        "body.comment": "5.2, under 'Launching a job like another'",
        f"{SAMPLER}.vllm_config.logprobs_mode": "8.3 leaves vllm_config open; a probe tries it",
        f"{SAMPLER}.vllm_config.max_num_seqs": "8.3 leaves vllm_config open",
        f"{TRAINER}.ds_config.bf16.enabled": "8.2 leaves ds_config open",
        f"{TRAINER}.ds_config.zero_optimization.stage": "8.2",
        f"{TRAINER}.mb_spec.max_tokens_per_mb": "8.2",
    },
    "POST /JOB/generate": {
        "query.sub_job_id": "6.6",
        "frame.sampling_params.logprobs": "6.6",
        "frame.sampling_params.prompt_logprobs": "6.6",
        **{f"frame.sampling_params.{key}": "6.6 lists no keys; this is one of vLLM's" for key in VLLM_KEYS},
    },
    "POST /JOB/operation forward": MODEL_INPUTS,
    "POST /JOB/forward-backward": {
        **MODEL_INPUTS,
        "frame.context.old_log_probs_shifted": "10.3 and 10.4",
        "frame.context.ref_log_probs_shifted": "10.3 leaves context open; arctic-platform's grpo reads it",
        **{f"frame.processing.config.{key}": "10.3 leaves config open; grpo reads it" for key in GRPO_KEYS},
    },
}
# Keys that we send in another form than they do.
OTHER_KINDS = {("POST /JOB/generate", "frame.prompts", "list of int32[n]"): "6.6"}
# Keys that they always send, and that we may leave out.
OPTIONAL = {
    ("POST /JOB/operation reset-prefix-cache", "body.payload.retry_interval_s"): "7.6: a client's default",
}
COMPARED = {
    *("POST /", "GET /JOB", "POST /JOB:cancel", "GET /JOB/requests/ID"),
    *(f"POST /JOB/{route}" for route in ("generate", "forward-backward", "step", "save", "load")),
    *(f"POST /JOB/operation {name}" for name in ("forward", "weight-sync", "reset-prefix-cache")),
}


def leaves(value, path, grid=None):
    """Each key's path and kind. The items of a list share its path."""
    if isinstance(value, dict):
        grid = np.shape(value["kwargs"]["input_ids"]) if "kwargs" in value else grid
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}", grid)
    elif isinstance(value, np.ndarray):
        yield path, f"{value.dtype}[{'rows, width' if value.shape == grid else ', '.join('n' * value.ndim)}]"
    elif isinstance(value, list | tuple) and value:
        for item in value:
            yield from (
                (at, kind if at != path else f"list of {kind}") for at, kind in leaves(item, path, grid)
            )
    else:
        yield path, type(value).__name__


def frame_leaves(data):
    _, envelope = frames.decode(data)
    value, options = frames.decode(bytes(chunks.join([data], "request_chunk")))
    return [*leaves(value, "frame"), *leaves(envelope | options, "options")]


def requests_of(proxy):
    """For each op, a mapping from key to kind for each request."""
    found = defaultdict(list)
    for call in proxy.calls:
        address = urlsplit(call.path)
        route = re.sub(r"[0-9a-f-]{32,}", "JOB", address.path.removeprefix(PREFIX), count=1) or "/"
        op = call.method + " " + re.sub(r"(requests|checkpoints)/.+", r"\1/ID", route)
        keys = [(f"query.{key}", "str") for key in parse_qs(address.query)]
        if call.body:
            keys.append(("content type", call.headers["Content-Type"]))
        if call.body and "json" in call.headers["Content-Type"]:
            body = json.loads(call.body)
            keys += leaves(body, "body")
            op += f" {body['operation_type']}" if "operation_type" in body else ""
            if encoded := body.get("payload", {}).get("payload_b64"):
                keys += frame_leaves(base64.b64decode(encoded))
        elif call.body:
            keys += frame_leaves(call.body)
        found[op].append(set(keys))
    return found


def our_round(client):
    samples = reference.grouped_samples()
    client.generate([[4, 5, 6], [7, 8]], {"max_tokens": 2, "temperature": 0.7}).result()
    client.fwd_no_grad(samples, 0.7).result()
    client.fwd_no_grad(samples, reference_model=True).result()
    client.fwd_bwd(samples, PPOLoss(kl_coef=0.1), 0.7).result()
    client.step().result()
    client.sync_weights().result()
    saved = client.save_checkpoint().result().path
    client.load_checkpoint(saved).result()
    client.delete_checkpoint(saved).result()


def test_we_send_what_snowflakes_clients_send(cortex_server, make_client, tiny_model, peer, quick_polls):
    url = cortex_server.url
    with proxying(url) as own, proxying(url) as sdk, proxying(url) as platform:
        grpo_keys = peer("same_work.py", sdk.url, platform.url, tiny_model())
        with make_client(
            backend="cortex",
            cortex={"base_url": own.url, "hardware": "H200", "experiment_name": "same"},
            dtype="bfloat16",
            lora={"rank": 4, "target_modules": ["q_proj"]},
            log_prob_gpus=1,
        ) as client:
            our_round(client)
    ours, theirs = requests_of(own), requests_of(sdk)
    for op, requests in requests_of(platform).items():
        theirs[op] += requests
    assert ours.keys() & theirs.keys() >= COMPARED

    only_ours, other_kinds, left_out = set(), set(), set()
    for op, requests in ours.items():
        if op not in theirs:
            only_ours.add((op, "route"))
            continue
        known = set().union(*theirs[op])
        unusual = set().union(*requests) - known
        only_ours |= {(op, key) for key, _ in unusual if key not in dict(known)}
        other_kinds |= {(op, key, kind) for key, kind in unusual if key in dict(known)}
        always = set.intersection(*(set(dict(each)) for each in theirs[op]))
        left_out |= {(op, key) for each in requests for key in always - set(dict(each))}
    assert only_ours == {(op, key) for op, keys in ONLY_OURS.items() for key in keys}
    assert other_kinds == set(OTHER_KINDS)
    assert left_out <= set(OPTIONAL)
    assert set(GRPO_KEYS) <= set(grpo_keys)


def as_weighted(payload):
    """As the SDK's `forward_backward_custom` sends it."""
    context = payload["context"]
    payload["processing"] = {"loss_fn": "weighted_cross_entropy", "post": ["compute_logprobs"]}
    payload["context"] = {
        "input_ids": context["input_ids"],
        "loss_mask": context["loss_mask"].astype(np.float32),
        "logprob_weights_shifted": context["advantages"],
    }
    return payload["context"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _: None, None),
        (as_weighted, None),
        (lambda p: p.update(args=(1,)), "args must be empty"),
        (lambda p: p.update(rr_sample_ids=["a"]), "rr_sample_ids"),
        (lambda p: p["kwargs"].update(input_ids=p["kwargs"]["input_ids"].tolist()), "must be a tensor"),
        (lambda p: p["kwargs"].update(input_ids=p["kwargs"]["input_ids"] * 1.0), "int64"),
        (lambda p: p["kwargs"].update(temperature=0.7), "must be a tensor"),
        (lambda p: p["context"].update(advantages=p["context"]["advantages"].tolist()), "must be a tensor"),
        (lambda p: p["context"].pop("input_ids"), "needs input_ids"),
        (lambda p: p["context"].update(input_ids=p["context"]["input_ids"] + 1), "those of kwargs"),
        (lambda p: p["context"]["old_log_probs_shifted"].fill(np.nan), "old_logprobs"),
        (lambda p: p["processing"].pop("post"), "compute_logprobs"),
        (lambda p: p["processing"].update(cfg={}), "cfg"),
        (lambda p: as_weighted(p).update(advantages=0), "advantages"),
        (lambda p: as_weighted(p)["loss_mask"].fill(0), "outside loss_mask"),
        (lambda p: as_weighted(p)["loss_mask"].fill(-1), "not negative"),
    ],
)
def test_the_stand_in_takes_a_training_payload_only_in_the_form_that_they_send(edit, message):
    batch = PPOLoss().batch(reference.grouped_samples())
    edit(payload := payloads.grpo_payload(batch, PPOLoss(), 1.0, 1))
    limits = Capabilities(vocab_size=100, max_seq_len=100, has_tokenizer=True, shares_prompts=False)
    with pytest.raises(InputError, match=message) if message else nullcontext():
        read, _ = cortex_training.training_batch(
            payload, cortex_training.Rows.of(payload["kwargs"], limits, 1), 1
        )
    if not message:
        np.testing.assert_array_equal(read.loss_mask, batch.loss_mask)
