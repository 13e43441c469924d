"""Tinker's image chunks, against plain transformers."""

import base64

import numpy as np
import pytest
import torch
from skyrl.tinker import types
from skyrl.tinker.engine import prepare_model_pass_batch, prepare_sample_batch

from arctic_plugins.tinker.backend import ArcticBackend, ArcticBackendConfig
from tests.plugins.pictured import PlainModel
from tests.plugins.tinker.test_backend import step
from tests.support import reference
from tests.support.tiny_vlms import IDS, picture, png

BEFORE, AFTER = [40, IDS["<|vision_start|>"]], [IDS["<|vision_end|>"], 41, 42]
ROW = [*BEFORE, *[IDS["<|image_pad|>"]] * 4, *AFTER]


@pytest.fixture
def backend(tiny_vlm):
    backend = ArcticBackend(tiny_vlm(), ArcticBackendConfig(settings={"images": True}))
    backend.create_model("m", types.LoraConfig(rank=0, alpha=32, seed=0))
    yield backend
    backend.delete_model("m")


def image_chunk(seed, **changes):
    return {"type": "image", "format": "png", "data": base64.b64encode(png(picture(seed)))} | changes


def model_input(chunk):
    before, after = ({"type": "encoded_text", "tokens": tokens} for tokens in (BEFORE, AFTER))
    return {"chunks": [before, chunk, after]}


def submit(call, chunks, targets, weights):
    arrays = {"target_tokens": targets, "weights": weights, "advantages": [], "logprobs": []}
    inputs = {name: {"data": values} for name, values in arrays.items()}
    data = [{"model_input": model_input(chunk), "loss_fn_inputs": inputs} for chunk in chunks]
    request = types.ForwardBackwardInput(data=data, loss_fn="cross_entropy")
    return call(prepare_model_pass_batch({"1": ("m", request)}))["1"]


@pytest.mark.parametrize("targets", [[*ROW[1:], 43], [50] * len(ROW)])
def test_any_targets_beside_an_image_get_their_logprobs_and_gradient(targets, backend, tiny_vlm):
    model, weights, expected = PlainModel(tiny_vlm()), [1.0, 0, 0, 0, 0, 2.0, 0.5, 1.0, 1.0], []
    for seed in range(2):
        model.show(ROW, [picture(seed)])
        expected.append(reference.distributions(model, ROW)[range(len(ROW)), targets] * torch.tensor(weights))
    result = submit(
        backend.forward_backward, [image_chunk(0, expected_tokens=4), image_chunk(1)], targets, weights
    )
    found = [np.multiply(each["logprobs"]["data"], weights) for each in result.loss_fn_outputs]
    np.testing.assert_allclose(found, torch.stack(expected).detach(), atol=1e-4)
    step(backend)
    gradient = reference.gradient_of(-torch.cat(expected).sum(), model)
    reference.assert_same_gradient(reference.last_gradient(backend._models["m"].client), gradient)


def test_sampling_sees_the_image(backend, tiny_vlm):
    model, params = PlainModel(tiny_vlm()), {"temperature": 1.0, "max_tokens": 4, "seed": 0}
    options = {"sampling_params": params, "num_samples": 1, "checkpoint_id": "", "prompt_logprobs": True}
    request = types.SampleInput(prompt=model_input(image_chunk(0)), **options)
    output = backend.sample(prepare_sample_batch({"1": ("m", request)}))["1"]
    model.show(row := ROW + output.sequences[0].tokens, [picture(0)])
    found = output.prompt_logprobs + output.sequences[0].logprobs
    scored = [index for index, value in enumerate(found) if value is not None]
    assert scored == [1, *range(6, len(row))]
    expected = reference.logprobs(model, row)[scored].detach()
    np.testing.assert_allclose([found[index] for index in scored], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (image_chunk(0), "An image's tokens have no log-probs"),
        (image_chunk(0, expected_tokens=5), "expected_tokens=5"),
        (image_chunk(0, data=base64.b64encode(b"junk")), "damaged"),
        ({"type": "image_asset_pointer", "format": "png", "location": "a.png"}, "reads no path or URL"),
    ],
)
def test_a_bad_image_is_refused(chunk, message, backend):
    assert message in submit(backend.forward_backward, [chunk], [*ROW[1:], 43], [1.0] * len(ROW)).error
    with pytest.raises(RuntimeError, match="No step was taken"):
        step(backend)
