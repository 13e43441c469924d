"""Images on our server, and on Cortex Training."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from arctic_core import Batch, Capabilities, InputError, Processor, UnsupportedError
from arctic_core.ops.definitions import Forward, Op
from arctic_core.server import job_config
from arctic_core.server.cortex_training import Rows
from arctic_core.transports.http.cortex.images import multi_modal_inputs
from arctic_core.wire import native
from tests.support import reference
from tests.support.servers import proxying
from tests.support.tiny_vlms import SPECIAL, Reference, chats, grouped_rows, picture, samples_of, turn

pytestmark = pytest.mark.usefixtures("quick_polls")

AS_THE_RECIPE = {
    "images": True,
    "freeze_vision_tower": True,
    "sampling_gpus": 0,
    "lora": {"rank": 2, "target_modules": ["q_proj", "v_proj"]},
}


def test_our_server_gets_a_groups_pixels_once(own_server, tiny_vlm, make_client):
    folder, rows = tiny_vlm(), grouped_rows()
    processor, plain = Processor(folder), Reference(folder)
    samples, prompt = samples_of(processor, rows), processor.chat(chats()[2])
    pixels = prompt.images[0].tensors["pixel_values"].tobytes()
    with proxying(own_server.url) as proxy, make_client(folder, images=True, url=proxy.url) as client:
        params = {"max_tokens": 3, "logit_bias": dict.fromkeys(range(len(SPECIAL)), -100)}
        for reply in client.generate([processor.chat(chats()[2]) for _ in range(4)], params).result():
            np.testing.assert_allclose(
                reply.logprobs, plain.logprobs(chats()[2], reply.token_ids).detach(), atol=1e-4
            )
        client.fwd_bwd(samples, "cross_entropy").result()
        assert sum(call.body.count(pixels) for call in proxy.calls) == 2
        expected = reference.gradient_of(plain.cross_entropy(rows), plain.model)
        reference.assert_same_gradient(reference.take_gradient(client), expected)


def test_a_request_brings_numbers_that_fit_its_rows_or_is_refused(tiny_vlm):
    processor = Processor(tiny_vlm())
    batch = Batch.of(samples_of(processor, grouped_rows((2,))))
    limits = Capabilities(vocab_size=999, max_seq_len=999, has_tokenizer=True, shares_prompts=True)

    def unpack(change, limits=limits.replace(image_token_id=processor.placeholder)):  # noqa: B008
        body = native.pack_body(Forward(batch, 1.0, ("logprobs",)))
        change(body["batch"]["rows"])
        return native.unpack_body(Op.FORWARD, body, limits).batch

    assert unpack(len).token_ids.tolist() == batch.token_ids.tolist()
    for change, words in (
        (lambda rows: rows["images"][0]["tensors"].update(pixel_values="picture.png"), "array of numbers"),
        (lambda rows: rows["images"].pop(), "does not have"),
        (lambda rows: rows.pop("images"), "outside the model's vocabulary"),
    ):
        with pytest.raises(InputError, match=words):
            unpack(change)
    with pytest.raises(InputError, match="loaded for text"):
        unpack(len, limits)


def test_a_batch_is_cut_by_the_size_of_its_images(tiny_vlm):
    rows = [([turn(picture(seed), "What?")], [40 + reply]) for seed in range(4) for reply in range(3)]
    batch = Batch.of(samples_of(Processor(tiny_vlm()), rows))
    for padded, expected in ((False, [6, 6]), (True, [2] * 6)):
        parts = batch.parts(9999, 99, padded=padded, max_image_bytes=2 * batch.images[0].nbytes)
        assert [len(part.lengths) for part, _ in parts] == expected


def serve_images(monkeypatch, processor):
    """Makes our imitation of Cortex read `multi_modal_inputs`, as Snowflake's recipe describes."""
    read, samples, configure, entries = Rows.of, Rows.samples, job_config._engine_config, []

    def rows_of(inputs, *others):
        given = dict(inputs)
        entries[:] = given.pop("multi_modal_inputs", [None] * len(given["input_ids"]))
        return read(given, *others)

    def with_images(rows, *others):
        text = samples(replace(rows, capabilities=rows.capabilities.replace(image_token_id=None)), *others)
        tensors = [{name: np.asarray(each) for name, each in (entry or {}).items()} for entry in entries]
        return [
            replace(row, images=processor.split(row.token_ids, own))
            for row, own in zip(text, tensors, strict=True)
        ]

    if processor:
        monkeypatch.setattr(Rows, "samples", with_images)
        monkeypatch.setattr(
            job_config, "_engine_config", lambda *given: configure(*given).replace(images=True)
        )
    monkeypatch.setattr(Rows, "of", rows_of)


def test_cortex_trains_on_one_image_a_row(cortex_server, tiny_vlm, make_client, monkeypatch):
    folder, rows = tiny_vlm("qwen3_5_moe"), [row for row in grouped_rows((3, 4)) if len(row[0]) == 1]
    serve_images(monkeypatch, processor := Processor(folder))
    samples, results = samples_of(processor, rows), []
    for settings in ({}, cortex_server.settings()):
        client = make_client(folder, **AS_THE_RECIPE | settings)
        client.fwd_bwd(samples, "cross_entropy")
        results.append(
            [*np.concatenate(client.fwd_no_grad(samples).result().logprobs), client.step().result().grad_norm]
        )
    np.testing.assert_allclose(*results, rtol=0.01)  # the pixels go in bfloat16
    with pytest.raises(InputError, match="3 images, and this backend takes 1"):
        client.fwd_no_grad(samples_of(processor, [(chats()[2], [40])]))

    entry, filler = multi_modal_inputs(Batch.of(samples[:1]), 2)
    rounded = torch.tensor(samples[0].images[0].tensors["pixel_values"]).bfloat16().float()
    assert (np.asarray(entry["pixel_values"]).tolist(), filler) == (rounded.tolist(), None)


@pytest.mark.parametrize("ignores_them", [False, True])
def test_a_cortex_without_images_is_found_out(
    ignores_them, cortex_server, tiny_vlm, make_client, monkeypatch
):
    if ignores_them:
        serve_images(monkeypatch, None)
    with pytest.raises(UnsupportedError, match="This version of Cortex Training refuses images"):
        make_client(tiny_vlm("qwen3_5_moe"), **AS_THE_RECIPE | cortex_server.settings())


def test_cortex_is_not_asked_for_what_its_recipe_lacks(cortex_server, tiny_vlm, make_client):
    with proxying(cortex_server.url) as proxy:
        with pytest.raises(UnsupportedError, match=r"samplers take none.* set lora"):
            make_client(tiny_vlm(), images=True, **cortex_server.settings(proxy.url))
        with pytest.raises(UnsupportedError, match="only for models of the type qwen3_5_moe"):
            make_client(tiny_vlm(), **AS_THE_RECIPE | cortex_server.settings(proxy.url))
        assert {call.method for call in proxy.calls} == {"GET"}
