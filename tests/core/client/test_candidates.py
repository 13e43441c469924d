"""Log-probs of other tokens than a row's own, and their gradient, against the naive reference."""

import dataclasses

import numpy as np
import pytest
import torch

from arctic_core import Batch, Feature, InputError, Loss, Sample, UnsupportedError
from arctic_core.engine import scorer
from arctic_core.ops.definitions import Forward
from arctic_core.wire import native
from tests.support import reference
from tests.support.tiny_models import VOCAB_SIZE

pytestmark = pytest.mark.usefixtures("quick_polls")

K, TEMPERATURE = 5, 0.7
OUTPUTS = ("candidate_logprobs", "logprobs")


def with_candidates(sample, rng):
    """Some repeat. Those of masked tokens are no tokens at all, since they must never be read."""
    ids = np.where(sample.loss_mask[:, None], rng.integers(VOCAB_SIZE, size=(len(sample), K)), -7)
    # A part of each reply has no gradient.
    shares = rng.random((len(sample), K)) * (np.arange(len(sample)) % 3 > 0)[:, None]
    return dataclasses.replace(sample, columns={"candidate_ids": ids, "shares": shares})


SAMPLES = [
    with_candidates(sample, np.random.default_rng(seed))
    for seed, sample in enumerate([*reference.grouped_samples(), Sample([4, 5], [0, 0])])
]


def terms(shares, candidate_logprobs, logprobs):
    return (shares * candidate_logprobs.square()).sum(-1) + shares[:, 0] * logprobs


class CandidateLoss(Loss):
    name = "candidates"

    @property
    def required_fields(self):
        return ("shares",)

    @property
    def required_outputs(self):
        return OUTPUTS

    def token_terms(self, inputs):
        return terms(inputs["shares"], *(inputs[name] for name in OUTPUTS)), {}


def candidate_function(samples, *outputs):
    rows = zip(samples, *outputs, strict=True)
    return torch.cat(
        [terms(torch.tensor(row.columns["shares"]), *own)[row.loss_mask] for row, *own in rows]
    ).mean()


def check_candidates(client, model):
    candidates, logprobs = [], []
    for sample in SAMPLES:
        token_ids, ids = sample.token_ids.tolist(), torch.tensor(sample.columns["candidate_ids"])
        before = reference.distributions(model, token_ids, TEMPERATURE).roll(1, 0)
        candidates.append(before.gather(1, ids.clamp(min=0)) * (ids >= 0))
        logprobs.append(reference.logprobs(model, token_ids, TEMPERATURE))
    scores = client.fwd_no_grad(SAMPLES, TEMPERATURE, outputs=OUTPUTS, top_k=2).result()
    found = np.concatenate(scores.outputs["candidate_logprobs"])
    np.testing.assert_allclose(found, torch.cat(candidates).detach(), atol=1e-4)

    loss = candidate_function(SAMPLES, candidates, logprobs)
    expected = reference.gradient_of(loss, model)
    for kind, options in [
        (CandidateLoss(), {}),
        (candidate_function, {"outputs": OUTPUTS}),
        (candidate_function, {"outputs": OUTPUTS, "scores": scores}),
    ]:
        result = client.fwd_bwd(SAMPLES, kind, TEMPERATURE, **options).result()
        assert result.loss == pytest.approx(loss.item(), rel=1e-5)
        reference.assert_same_gradient(reference.take_gradient(client), expected)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "bloom"])
def test_small_chunks_and_long_prefixes_give_the_naive_gradient(
    architecture, make_client, tiny_model, monkeypatch
):
    monkeypatch.setattr(scorer, "LOGITS_PER_CHUNK", dict.fromkeys(("cpu", "cuda"), 7 * VOCAB_SIZE))
    client = make_client(tiny_model(architecture), sampling_gpus=0, max_tokens_per_micro_batch=16)
    check_candidates(client, reference.load(tiny_model(architecture)))


def test_our_server_takes_them_in_several_requests(own_server, make_client, tiny_model, monkeypatch):
    limits = "arctic_core.transports.http.native_dialect.NativeDialect.generate_limits"
    monkeypatch.setattr(limits, (60 * (1 + K), 100))
    client = make_client(sampling_gpus=0, **own_server.settings())
    check_candidates(client, reference.load(tiny_model()))
    assert client.fwd_no_grad([], outputs=OUTPUTS).result().outputs == {name: [] for name in OUTPUTS}


def test_rows_that_share_their_states_give_the_same_bits_each_time(make_client):
    client, rng = make_client(sampling_gpus=0), np.random.default_rng(0)
    samples = [with_candidates(Sample([4, 5, 6, 7, 8, 9]), rng) for _ in range(400)]
    gradients = []
    for _ in range(3):
        client.fwd_bwd(samples, CandidateLoss())
        gradients.append(reference.take_gradient(client))
        reference.assert_same_state(gradients[-1], gradients[0])


def test_cortex_refuses_them_before_any_job_exists(cortex_server, make_client):
    before = len(cortex_server.board.jobs)
    with pytest.raises(UnsupportedError, match="top-k distillation"):
        make_client(requires={Feature.CANDIDATE_SCORING}, **cortex_server.settings())
    assert len(cortex_server.board.jobs) == before
    with pytest.raises(UnsupportedError, match="top-k distillation"):
        make_client(sampling_gpus=0, **cortex_server.settings()).fwd_bwd(SAMPLES, CandidateLoss())


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (None, r"candidate_ids, and samples\[0\] has none"),
        ([4, 5], "a row of integer token ids"),
        ([[4.0], [5.0]], "a row of integer token ids"),
        ([[4], [VOCAB_SIZE]], f"token id {VOCAB_SIZE}, outside"),
        ([[4], [-1]], "token id -1, outside"),
    ],
)
def test_bad_candidates_are_refused_at_the_call(ids, message, make_client):
    client = make_client(sampling_gpus=0)
    samples = [Sample([4, 5], columns={"shares": [[1.0], [1.0]]} | ({"candidate_ids": ids} if ids else {}))]
    for call in (
        lambda: client.fwd_no_grad(samples, outputs=OUTPUTS),
        lambda: client.fwd_bwd(samples, CandidateLoss()),
        lambda: client.fwd_bwd(samples, candidate_function, outputs=OUTPUTS),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_the_server_checks_them_too(client):
    op = Forward(Batch.of([Sample([4, 5])], {"candidate_ids": np.array([[VOCAB_SIZE]])}), 1.0, OUTPUTS)
    with pytest.raises(InputError, match="outside the model's vocabulary"):
        native.unpack_body(op.name, native.pack_body(op), client.capabilities)
