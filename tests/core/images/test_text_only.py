"""Without `images=True`, a vision-language model needs neither its processor nor the extra."""

import numpy as np
import pytest
import transformers

from arctic_core import Sample
from tests.support import reference
from tests.support.tiny_vlms import save_tiny_vlm

pytestmark = pytest.mark.ends


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "mistral3"])
def test_text_alone(family, make_client, tmp_path):
    folder = save_tiny_vlm(tmp_path / "model", family, processor=False)
    client, prompt = make_client(folder), list(range(40, 50))
    assert client.capabilities.shares_prompts
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager"
    ).eval()
    (reply,) = client.generate([prompt], {"max_tokens": 4}).result()
    np.testing.assert_allclose(reply.logprobs, reference.reply_logprobs(model, prompt, reply), atol=1e-4)
    client.fwd_bwd(samples := [Sample(prompt)], "cross_entropy")
    expected = reference.gradient_of(reference.cross_entropy(model, samples), model)
    reference.assert_same_gradient(reference.take_gradient(client), expected)
