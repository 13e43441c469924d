"""Images on vLLM, against plain transformers."""

import numpy as np
import pytest

from arctic_core import Image, InputError, Processor, Prompt, UnsupportedError
from tests.core.engine.vllm.settings import HEAD, ON_CPU
from tests.support.tiny_vlms import SPECIAL, Reference, chats, grouped_rows, samples_of, save_tiny_vlm

pytestmark = pytest.mark.vllm

MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
WIDE = {"hidden_size": 64, "num_attention_heads": 2}
QWEN = {"text_config": HEAD | WIDE | {"rope_parameters": MROPE}, "vision_config": {"out_hidden_size": 64}}
CHANGES = {
    "qwen3_vl": QWEN
    | {"text_config": QWEN["text_config"] | {"rope_parameters": MROPE | {"mrope_interleaved": True}}},
    "idefics3": {"text_config": HEAD},
}


def assert_samples_as(client, folder):
    plain, prompts = Reference(folder), map(Processor(folder).chat, chats())
    for index, reply in enumerate(client.generate(prompts, {"n": 2, "max_tokens": 5}).result()):
        # transformers would look for an image behind a placeholder that was drawn.
        length = next((at for at, token in enumerate(reply.token_ids) if token < len(SPECIAL)), 5) or None
        if length:
            expected = plain.logprobs(chats()[index // 2], reply.token_ids[:length]).detach()
            np.testing.assert_allclose(reply.logprobs[:length], expected, atol=1e-4)


@pytest.mark.parametrize("family", CHANGES)
def test_samples_follow_the_images_and_the_trained_tower(family, make_client, tmp_path):
    folder = save_tiny_vlm(tmp_path / "model", family, changes=CHANGES[family])
    client, processor = make_client(folder, images=True, **ON_CPU), Processor(folder)
    (image,) = processor.chat(chats()[0]).images
    too_few = Image(image.token_ids[:3], image.tensors)
    with pytest.raises(InputError, match="do not fit the model"):
        client.generate([Prompt([40, *too_few.token_ids, 40], [too_few])]).result()
    assert_samples_as(client, folder)
    client.fwd_bwd(samples_of(processor, grouped_rows()), "cross_entropy")
    client.step()
    client.sync_weights()
    assert not client.weight_norm().result().mismatched
    assert_samples_as(client, client.export_hf(tmp_path / "export").result().path)


def test_an_adapter_must_leave_the_tower_out(make_client, tmp_path):
    folder = save_tiny_vlm(tmp_path / "model", "qwen2_5_vl", changes=QWEN)
    with pytest.raises(UnsupportedError, match="freeze_vision_tower=True"):
        make_client(folder, images=True, lora={"rank": 2}, **ON_CPU)
    client = make_client(folder, images=True, lora={"rank": 2}, freeze_vision_tower=True, **ON_CPU)
    client.fwd_bwd(samples_of(Processor(folder), grouped_rows()), "cross_entropy")
    client.step()
    client.sync_weights()
    assert_samples_as(client, client.export_hf(tmp_path / "export").result().path)


@pytest.mark.parametrize(
    ("family", "words"), [("gemma3", "all see each other"), ("mistral3", "tiles of one size")]
)
def test_other_kinds_of_images_are_refused(family, words, make_client, tmp_path):
    folder = save_tiny_vlm(tmp_path / "model", family, changes={"text_config": HEAD})
    with pytest.raises(UnsupportedError, match=words):
        make_client(folder, images=True, **ON_CPU)
