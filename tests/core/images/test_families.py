import numpy as np
import pytest
import torch

from arctic_core import Processor
from tests.support import reference, tiny_vlms
from tests.support.tiny_vlms import FAMILIES, Reference, chats, grouped_rows, samples_of


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_gradients_and_samples_are_those_of_plain_transformers(family, tiny_vlm, make_client):
    folder, rows = tiny_vlm(family), grouped_rows()
    client, processor, plain = make_client(folder, images=True), Processor(folder), Reference(folder)
    assert client.capabilities.shares_prompts == (family != "qwen3_5")
    samples = samples_of(processor, rows)
    expected = [plain.logprobs(*row) for row in rows]
    assert (plain.logprobs(rows[1][0], rows[8][1]) - expected[8]).abs().max() > 1e-2  # the pixels matter

    for sample, found, own in zip(
        samples, client.fwd_no_grad(samples).result().logprobs, expected, strict=True
    ):
        np.testing.assert_allclose(found[sample.loss_mask], own.detach(), atol=1e-4)
    client.fwd_bwd(samples, "cross_entropy")
    gradient = reference.gradient_of(-torch.cat(expected).mean(), plain.model)
    reference.assert_same_gradient(reference.take_gradient(client), gradient)

    no_special = dict.fromkeys(range(len(tiny_vlms.SPECIAL)), -100)
    params = {"n": 2, "max_tokens": 5, "logit_bias": no_special, "repetition_penalty": 1.1}
    replies = client.generate(list(map(processor.chat, chats())), params).result()
    for index, reply in enumerate(replies):
        own = plain.logprobs(chats()[index // 2], reply.token_ids).detach()
        np.testing.assert_allclose(reply.logprobs, own, atol=1e-4)
