"""Further columns of a sample, and named outputs."""

import dataclasses

import numpy as np
import pytest
import torch

from arctic_core import InputError, Loss, Sample, hookimpl, register_plugin
from tests.support import reference

LARGE = 2**40 + 1  # which float32 would round to an even number


class Chosen(Loss):
    """An integer column picks one of each token's three weights."""

    name = "chosen"
    with_entropy: bool = False

    @property
    def required_fields(self):
        return "choice", "options"

    @property
    def required_outputs(self):
        return ("entropy", "logprobs") if self.with_entropy else ("logprobs",)

    def token_terms(self, inputs):
        weights = inputs["options"].gather(1, inputs["choice"][:, None] - LARGE)[:, 0]
        return weights * sum(inputs[name] for name in self.required_outputs), {}


class Plugin:
    @hookimpl
    def arctic_rl_losses(self):
        return [Chosen]


def with_columns(sample, rng):
    columns = {
        "choice": LARGE + rng.integers(3, size=len(sample)),
        "options": rng.normal(size=(len(sample), 3)),
    }
    return dataclasses.replace(sample, columns=columns)


@pytest.mark.parametrize(
    "backend", ["inprocess", "own_server", "own_server with the plugin", "cortex_server"]
)
def test_a_loss_gets_the_columns_and_outputs_that_it_asks_for(
    backend, request, make_client, tiny_model, quick_polls
):
    if backend.endswith("plugin"):
        request.addfinalizer(register_plugin(Plugin()))
    client = make_client(
        **({} if backend == "inprocess" else request.getfixturevalue(backend.split()[0]).settings())
    )
    rng, naive = np.random.default_rng(0), reference.load(tiny_model())
    samples = [with_columns(sample, rng) for sample in reference.grouped_samples()]
    loss, terms = Chosen(with_entropy=backend != "cortex_server"), []
    for row in samples:
        tokens, weights = (
            row.token_ids.tolist(),
            row.columns["options"][range(len(row)), row.columns["choice"] - LARGE],
        )
        outputs = reference.logprobs(naive, tokens) + loss.with_entropy * reference.entropies(naive, tokens)
        terms.append((outputs * weights)[row.loss_mask])
    expected = torch.cat(terms).mean()
    assert client.fwd_bwd(samples, loss).result().loss == pytest.approx(expected.item(), abs=1e-5)
    reference.assert_same_gradient(reference.take_gradient(client), reference.gradient_of(expected, naive))


def test_a_pass_returns_the_outputs_that_are_named(client):
    samples = reference.grouped_samples()
    found = client.fwd_no_grad(samples, outputs=["entropy"]).result().outputs
    np.testing.assert_equal(found, {"entropy": client.fwd_no_grad(samples, entropy=True).result().entropies})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"logprobs": [0, 0]}, "cannot be named 'logprobs'"),
        ({"weights": [0, 0]}, "cannot be named 'weights'"),
        ({"x": [0]}, "x has 1 entries but token_ids has 2"),
        ({"x": [[0, 0], [0, np.nan]]}, r"x\[1\] is .* on an unmasked token"),
        ({"x": "ab"}, "x is text"),
        ([0, 0], "must map names to arrays"),
    ],
)
def test_a_bad_column_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        Sample([4, 5], columns=columns)


def test_a_column_that_is_missing_or_uneven_is_refused():
    narrow, wide = (Sample([4, 5], columns={"choice": [0, 0], "options": np.ones((2, n))}) for n in (2, 3))
    with pytest.raises(InputError, match=r"samples\[1\] has none. Set it with columns=\{'choice'"):
        Chosen().batch([narrow, Sample([4, 5])])
    with pytest.raises(InputError, match="options have the shapes"):
        Chosen().batch([narrow, wide])
