"""The likeliest tokens, and the additive penalties, against the naive reference on every API."""

from collections import Counter

import numpy as np
import pytest
import torch

from arctic_core import InputError, UnsupportedError
from tests.support import reference
from tests.support.tiny_models import VOCAB_SIZE

PROMPT, K = [4, 5, 6, 4], 5
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": -1.5, "logit_bias": {4: 3.0, "9": -100}}


@pytest.fixture(params=["inprocess", "own_server", "cortex_server"])
def scored(request, make_client, quick_polls):
    where = {} if request.param == "inprocess" else request.getfixturevalue(request.param).settings()
    return make_client(log_prob_gpus=1, **where)


def logits_before_each_token(model, reply):
    with torch.no_grad():
        return reference.distributions(model, PROMPT + reply.token_ids)[len(PROMPT) - 1 : -1]


def assert_likeliest(found, distributions, count):
    values, tokens = distributions.topk(count)
    assert [list(each) for each in found] == tokens.tolist()
    np.testing.assert_allclose([list(each.values()) for each in found], values, atol=1e-4)


def test_a_reply_has_the_likeliest_tokens_of_each_step(scored, tiny_model):
    common = {"n": 3, "max_tokens": 6, "temperature": 0.7, "seed": 0, "logprobs_mode": "processed"}
    extras = {}, {"top_logprobs": K}, {"top_logprobs": K, "top_k": 2}
    calls = [scored.generate([PROMPT], common | more) for more in extras]
    plain, whole, filtered = (call.result() for call in calls)
    assert [(each.token_ids, each.top_logprobs) for each in plain] == [
        (each.token_ids, None) for each in whole
    ]
    model = reference.load(tiny_model())
    for reply in whole:
        assert_likeliest(
            reply.top_logprobs, (logits_before_each_token(model, reply) / 0.7).log_softmax(-1), K
        )
    for reply in filtered:
        logits = logits_before_each_token(model, reply) / 0.7
        kept = logits.where(logits >= logits.topk(2).values[:, -1:], -torch.inf)
        assert_likeliest(reply.top_logprobs, kept.log_softmax(-1), 2)


def test_penalties_count_the_replys_tokens_and_not_the_prompts(scored, tiny_model):
    params = PENALTIES | {"n": 4, "max_tokens": 12, "ignore_eos": True, "logprobs_mode": "processed"}
    replies = scored.generate([PROMPT], params | {"temperature": 1.3, "seed": 1}).result()
    assert any(max(Counter(reply.token_ids).values()) > 2 for reply in replies)
    for reply in replies:
        expected = []
        for index, logits in enumerate(logits_before_each_token(reference.load(tiny_model()), reply)):
            logits[4] += 3
            logits[9] -= 100
            for token, count in Counter(reply.token_ids[:index]).items():
                logits[token] -= 0.5 - 1.5 * count
            expected.append((logits / 1.3).log_softmax(0)[reply.token_ids[index]])
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-4)


def test_tempered_log_probs_are_from_before_the_penalties(client, tiny_model):
    (reply,) = client.generate([PROMPT], PENALTIES | {"max_tokens": 8, "top_logprobs": K}).result()
    model = reference.load(tiny_model())
    np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, PROMPT, reply), atol=1e-4)
    assert_likeliest(reply.top_logprobs, logits_before_each_token(model, reply), K)


@pytest.mark.parametrize("name", ["policy", "reference"])
def test_scoring_gives_the_likeliest_tokens_at_each_target(name, scored, tiny_model):
    samples, model = reference.grouped_samples(), reference.load(tiny_model())
    if scored.config.backend == "cortex" and name == "policy":
        with pytest.raises(UnsupportedError, match="likeliest tokens with a trained model"):
            scored.fwd_no_grad(samples, top_k=K)
        return
    outputs = scored.model(name).fwd_no_grad(samples, top_k=K).result().outputs
    for index, sample in enumerate(samples):
        mask = np.asarray(sample.loss_mask)
        values, tokens = reference.distributions(model, sample.token_ids.tolist()).detach().roll(1, 0).topk(K)
        np.testing.assert_array_equal(outputs["top_token_ids"][index], tokens.numpy() * mask[:, None])
        np.testing.assert_allclose(outputs["top_logprobs"][index], values.numpy() * mask[:, None], atol=1e-4)
        expected = reference.logprobs(model, sample.token_ids.tolist()).detach().numpy() * mask
        np.testing.assert_allclose(outputs["logprobs"][index], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"top_logprobs": 257}, "top_logprobs=257 must be"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, rf"logit_bias \[{VOCAB_SIZE}\] must be from 0"),
        ({"logit_bias": {3: 101}}, "logit_bias.*101"),
        ({"presence_penalty": 3}, "presence_penalty=3"),
    ],
)
def test_values_out_of_range_are_refused(params, message, client):
    with pytest.raises(InputError, match=message):
        client.generate([PROMPT], params)
