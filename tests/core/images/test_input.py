"""What the processor takes, and what is refused before anything is sent."""

import base64
import io
import pickle
import sys

import numpy as np
import PIL.Image
import pytest

from arctic_core import (
    ConfigError,
    Image,
    InputError,
    ModelError,
    Processor,
    Prompt,
    Sample,
    UnsupportedError,
    read_picture,
)
from arctic_core.engine.model.vision import Vision
from tests.support import manual
from tests.support.tiny_vlms import Reference, chats, picture, png, samples_of


@pytest.fixture(scope="module")
def processor(tiny_vlm):
    return Processor(tiny_vlm())


def test_every_form_of_a_picture_is_the_same_image(processor, tmp_path):
    data = png(picture(0))
    (path := tmp_path / "a.png").write_bytes(data)
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    sources = [picture(0), data, path, str(path), f"file://{path}", url, {"bytes": None, "path": str(path)}]
    images = [processor.image(each) for each in sources]
    images += processor.chat(
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    ).images
    assert {image.key for image in images} == {pickle.loads(pickle.dumps(images[0])).key}
    assert processor.image(picture(1)).key != images[0].key


def test_a_bad_picture_is_refused(tmp_path):
    picture(0).save(film := io.BytesIO(), "GIF", save_all=True, append_images=[picture(1)])
    for source, words in (
        (png(picture(0))[:200], "damaged"),
        (b"words", "damaged"),
        (tmp_path / "gone.png", "gone.png' does not exist"),
        (png(PIL.Image.new("1", (8000, 8000))), "8000 x 8000 pixels"),
        (film.getvalue(), "video is not supported"),
        ("http://127.0.0.1:9/a.png", "none is fetched"),
        (None, "must be a Pillow image"),
    ):
        with pytest.raises(InputError, match=words):
            read_picture(source)


def test_video_and_audio_are_refused_by_name(processor):
    for kind, name in (("video", "Video"), ("video_url", "Video"), ("input_audio", "Audio")):
        with pytest.raises(UnsupportedError, match=f"{name} is not supported"):
            processor.chat([{"role": "user", "content": [{"type": kind}]}])
    with pytest.raises(UnsupportedError, match="Video is not supported"):
        processor.split([5], {"pixel_values_videos": np.ones((4, 4))})


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "idefics3"])
def test_a_processed_row_splits_into_images_that_score_the_same(family, tiny_vlm, make_client):
    folder, row = tiny_vlm(family), (chats()[2], [40, 41])
    client, processor = make_client(folder, images=True, sampling_gpus=0), Processor(folder)
    (whole,), inputs = samples_of(processor, [row]), Reference(folder).inputs(row[0])
    assert whole.token_ids[:-2].tolist() == inputs["input_ids"][0].tolist()
    split = Sample(whole.token_ids, whole.loss_mask, images=processor.split(whole.token_ids, inputs))
    np.testing.assert_allclose(*client.fwd_no_grad([whole, split]).result().logprobs, atol=1e-5)


def test_a_row_that_does_not_fit_its_images_is_refused(processor, tiny_vlm, make_client):
    client, prompt = make_client(tiny_vlm(), images=True), processor.chat(chats()[0])
    (image,), tokens = prompt.images, prompt.token_ids.tolist()
    start = tokens.index(image.placeholder)
    for make, words in (
        (lambda: Prompt(tokens[: start + 2], [image]), r"no place for images\[0\]"),
        (lambda: Prompt(tokens, [image, image]), r"no place for images\[1\]"),
        (lambda: Prompt(tokens, [picture(0)]), "Processor.image"),
        (lambda: Sample(tokens, [0] + [1] * (len(tokens) - 1), images=[image]), "within an image"),
        (lambda: client.generate([[5], tokens]), r"prompts\[1\] has image tokens .* no image fills"),
        (lambda: client.fwd_no_grad([Sample(tokens)]), r"samples\[0\] has image tokens"),
        (lambda: client.generate([Prompt([image.placeholder] * 5 + [40], [image])]), "no image fills"),
        (lambda: client.generate([Prompt(tokens[: start + 4], [image])]), "ends within an image"),
        (
            lambda: Image(image.token_ids, {**image.tensors, "image_grid_thw": [[1, 1 << 32, 1 << 32]]}),
            "not fit",
        ),
        (lambda: make_client(tiny_vlm(), training_gpus=0).generate([prompt]), "Set images=True"),
    ):
        with pytest.raises(InputError, match=words):
            make()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_an_image_with_too_few_tokens_fails_only_its_own_call(family, tiny_vlm, make_client):
    client = make_client(tiny_vlm(family), images=True, training_gpus=0)
    prompt = Processor(tiny_vlm(family)).chat(chats()[0])
    too_few = Image(prompt.images[0].token_ids[:3], prompt.images[0].tensors)
    with pytest.raises(InputError, match=r"An image.* 3 .*tokens"):
        client.generate([Prompt([40, *too_few.token_ids, 40], [too_few])]).result()
    assert client.generate([prompt], {"max_tokens": 1}).result()[0].token_ids


def test_a_model_that_cannot_take_images_exactly_is_refused(tiny_vlm, make_client, monkeypatch):
    with pytest.raises(ModelError, match="takes no images"):
        make_client(images=True)
    monkeypatch.setattr(Vision, "positions", lambda _, row: np.arange(len(row))[None])
    with pytest.raises(ModelError, match=r"cannot take images here.* does not reproduce"):
        make_client(tiny_vlm(), images=True)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ConfigError, match=r"arctic-plugins\[vision\]"):
        make_client(tiny_vlm(), images=True)


def test_the_manuals_example_runs(tiny_vlm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(0).save("shapes.png")
    (code,), names = manual.code_blocks("images.md"), {}
    exec(code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", tiny_vlm("idefics3")), names)
    assert len(names["prompt"].images[0].token_ids) == 4
    assert names["reply"].token_ids
