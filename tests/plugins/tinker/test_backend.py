"""The backend under SkyRL's Tinker server, against the naive reference."""

import numpy as np
import pytest
import torch
from skyrl.tinker import types as server_types
from skyrl.tinker.engine import prepare_model_pass_batch, prepare_sample_batch

from arctic_core import ConfigError
from arctic_plugins.tinker import targets
from arctic_plugins.tinker.backend import ArcticBackend, ArcticBackendConfig
from tests.support import reference
from tests.support.tiny_models import SECOND_EOS, VOCAB_SIZE

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse", "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

ROWS = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 20, 21]]


@pytest.fixture
def backend(tiny_model, request):
    backend = ArcticBackend(tiny_model(getattr(request, "param", "llama")), ArcticBackendConfig())
    backend.create_model("m", server_types.LoraConfig(rank=0, alpha=32, seed=0))
    yield backend
    backend.delete_model("m")


def submit_data(backend, data, loss_fn="cross_entropy", settings=None):
    """`data` has the input tokens and the arrays of each datum."""
    request = server_types.ForwardBackwardInput(
        data=[
            {
                "model_input": {"chunks": [{"type": "encoded_text", "tokens": inputs}]},
                "loss_fn_inputs": {
                    name: {"data": np.ravel(values).tolist()}
                    for name, values in ({"advantages": [], "logprobs": []} | arrays).items()
                },
            }
            for inputs, arrays in data
        ],
        loss_fn=loss_fn,
        loss_fn_config=settings,
    )
    return backend.forward_backward(prepare_model_pass_batch({"1": ("m", request)}))["1"]


def submit(backend, loss_fn, settings=None, **arrays):
    inputs = {"target_tokens": ROWS[0][1:], "weights": [1.0] * 5} | arrays
    return submit_data(backend, [(ROWS[0][:-1], inputs)], loss_fn, settings)


def step(backend):
    adam = {"learning_rate": 0, "beta1": 0, "beta2": 0.9, "eps": 1e-8, "weight_decay": 0}
    return backend.optim_step("m", server_types.OptimStepInput(adam_params=adam))


@pytest.mark.parametrize("loss_fn", ["cross_entropy", "importance_sampling", "ppo", "cispo", "gspo", "dppo"])
def test_each_loss_has_the_gradient_of_its_formula(loss_fn, backend, tiny_model):
    model = reference.load(tiny_model())
    logprobs = reference.logprobs(model, ROWS[0])[2:]
    advantages, offsets = torch.tensor([1.0, -2.0, 0.5, -1.0]), torch.tensor([1.5, -0.9, -0.6, 0.1])
    ratio = (logprobs - logprobs.detach() + offsets).exp()
    objectives = {
        "cross_entropy": logprobs,
        "importance_sampling": ratio * advantages,
        "ppo": torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages),
        "cispo": ratio.clamp(0, 4).detach() * logprobs * advantages,
        "gspo": (logprobs - logprobs.detach() + offsets.mean()).exp() * advantages,
        "dppo": ratio * advantages,  # a random model's probabilities are all within the trust region
    }
    # The first position is a prompt's, filled as Tinker's recipes fill it.
    arrays = {"advantages": [0.0, *advantages.tolist()], "logprobs": [0.0, *(logprobs - offsets).tolist()]}
    arrays = {"weights": [0.0, 1, 1, 1, 1]} if loss_fn == "cross_entropy" else arrays
    result = submit(backend, loss_fn, target_tokens=[0, *ROWS[0][2:]], **arrays)
    assert result.metrics["loss:sum"] == pytest.approx(-objectives[loss_fn].sum().item(), abs=1e-4)
    np.testing.assert_allclose(
        result.loss_fn_outputs[0]["logprobs"]["data"][1:], logprobs.detach(), atol=1e-4
    )
    terms = result.loss_fn_outputs[0]["elementwise_loss"]["data"]
    np.testing.assert_allclose(terms, [0, *(-objectives[loss_fn]).tolist()], atol=1e-4)
    step(backend)
    expected = reference.gradient_of(-objectives[loss_fn].sum(), model)
    reference.assert_same_gradient(reference.last_gradient(backend._models["m"].client), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss_fn": "cross_entropy", "target_tokens": [-100] * 5}, "outside the model's vocabulary"),
        ({"loss_fn": "cross_entropy", "target_tokens": [9] * 7}, "5 input tokens and 7 target_tokens"),
        ({"loss_fn": "cross_entropy", "weights": [float("inf")] * 5}, "not finite"),
        ({"loss_fn": "cispo", "settings": {"clip_low_threshold": 5}}, "make low the smaller"),
        ({"loss_fn": "ppo"}, "0 advantages"),
        ({"loss_fn": "ppo_critic"}, "is not one of"),
        ({"loss_fn": "cross_entropy", "settings": {"clip": 1}}, "has no clip"),
    ],
)
def test_a_refused_request_also_fails_the_step(arguments, message, backend):
    submit(backend, "cross_entropy")
    assert message in submit(backend, **arguments).error
    with pytest.raises(RuntimeError, match="No step was taken"):
        step(backend)


@pytest.mark.parametrize("backend", ["llama", "bloom"], indirect=True)
@pytest.mark.parametrize("per_input", [(), (3,)])
def test_any_targets_get_their_true_logprobs_and_gradient(per_input, backend, monkeypatch):
    monkeypatch.setattr(targets, "TOKENS_PER_CALL", 16)
    client, rng = backend._models["m"].client, np.random.default_rng(0)
    model, data, expected, loss = reference.load(client.config.model_name), [], [], 0
    for inputs in (*ROWS, ROWS[0], [6, 5, 7], [9]):
        # From so few tokens, some are the next input, and some repeat within a position and between data.
        chosen = rng.integers(5, 10, (len(inputs), *per_input))
        weights = rng.normal(size=chosen.shape) * (rng.random(chosen.shape) < 0.7)
        data.append((inputs, {"target_tokens": chosen, "weights": weights}))
        picked = reference.distributions(model, inputs).gather(1, torch.tensor(chosen).view(len(inputs), -1))
        expected.append(picked.view(chosen.shape))
        loss -= (expected[-1] * torch.tensor(weights)).sum()
    result = submit_data(backend, data)
    for output, logprobs in zip(result.loss_fn_outputs, expected, strict=True):
        found = np.reshape(output["logprobs"]["data"], output["logprobs"]["shape"])
        np.testing.assert_allclose(found, logprobs.detach().double(), atol=1e-4, strict=True)
    assert result.metrics["loss:sum"] == pytest.approx(loss.item(), abs=1e-3)
    step(backend)
    reference.assert_same_gradient(reference.last_gradient(client), reference.gradient_of(loss, model))


@pytest.mark.parametrize("backend", ["bloom"], indirect=True)
def test_too_many_other_targets_are_refused_where_no_prefix_is_shared(backend):
    arrays = {"target_tokens": np.tile(np.arange(VOCAB_SIZE), 300), "weights": [0.0] * 300 * VOCAB_SIZE}
    assert "This backend shares no prefixes" in submit_data(backend, [([5] * 300, arrays)]).error


def test_a_stop_string_that_is_a_special_token_ends_the_reply(backend):
    def replies(**stop):
        params = {"temperature": 5, "max_tokens": 30, "seed": 0, **stop}
        prompt = {"chunks": [{"type": "encoded_text", "tokens": [5]}]}
        request = server_types.SampleInput(
            prompt=prompt, sampling_params=params, num_samples=16, checkpoint_id="", prompt_logprobs=False
        )
        return backend.sample(prepare_sample_batch({"1": ("m", request)}))["1"].sequences

    by_id = replies(stop_tokens=[SECOND_EOS])
    assert replies(stop_strings=["<end>"]) == by_id != replies()


@pytest.mark.parametrize("value", ["adam", None])
def test_an_optimizer_that_is_not_a_block_is_refused_by_name(value):
    with pytest.raises(ConfigError, match="optimizer"):
        ArcticBackend("model", ArcticBackendConfig(settings={"optimizer": value}))
