import numpy as np
import pytest
import ray

from arctic_core import Image, Processor
from tests.support import reference
from tests.support.tiny_vlms import SPECIAL, Reference, chats, grouped_rows, samples_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::FutureWarning:ray"
)


def test_two_trainers_and_a_sampler_that_gets_a_groups_pixels_once(tiny_vlm, make_client, monkeypatch):
    folder, rows, stored, put = tiny_vlm(), grouped_rows(), [], ray.put
    client, processor = make_client(folder, images=True, training_gpus=2), Processor(folder)
    plain = Reference(folder)
    monkeypatch.setattr(ray, "put", lambda value: stored.append(type(value)) or put(value))
    params = {"max_tokens": 3, "logit_bias": dict.fromkeys(range(len(SPECIAL)), -100)}
    for call in [client.generate([processor.chat(chats()[2])], params) for _ in range(4)]:
        (reply,) = call.result()
        np.testing.assert_allclose(
            reply.logprobs, plain.logprobs(chats()[2], reply.token_ids).detach(), atol=1e-4
        )
    assert stored == [Image] * 3
    client.fwd_bwd(samples_of(processor, rows), "cross_entropy")
    expected = reference.gradient_of(plain.cross_entropy(rows), plain.model)
    reference.assert_same_gradient(reference.take_gradient(client), expected)
    client.sync_weights()
    assert not client.weight_norm().result().mismatched
