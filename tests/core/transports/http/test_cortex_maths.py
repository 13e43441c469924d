"""On the documented Cortex API alone, the gradient must be our own engine's."""

import dataclasses

import numpy as np
import pytest
import torch

from arctic_core import BackendError, Feature, PPOLoss, UnsupportedError
from arctic_core.api.linearize import LINEAR_LOSS
from arctic_core.transports.http.cortex import dialect, payloads
from arctic_core.transports.http.job import remote_job
from arctic_core.wire import chunks, frames
from tests.support import reference
from tests.support.servers import Reply, proxying
from tests.support.services import editing, noisy, on_ranks

pytestmark = pytest.mark.usefixtures("quick_polls")


def samples_with(**fields):
    rng = np.random.default_rng(3)
    return [
        dataclasses.replace(row, **{name: rng.uniform(*bounds, len(row)) for name, bounds in fields.items()})
        for row in reference.grouped_samples()
    ]


ONE_PASS = {
    "ppo": (PPOLoss(), {}),
    "weighted": (PPOLoss(clip_high=0.3, dual_clip=None), {"weights": (0, 2), "importance_weights": (0, 2)}),
    "per_sequence": (PPOLoss(aggregation="seq-mean-token-mean", dual_clip=1.5), {}),
    "linear": (LINEAR_LOSS, {"weights": (-1, 1)}),
    **{
        kind: (PPOLoss(kl_coef=0.3, kl_estimator=kind), {"importance_weights": (0, 2)})
        for kind in ("k1", "k2", "k3", "abs")
    },
}
TWO_PASSES = {
    "cross_entropy": ("cross_entropy", {"weights": (-1, 1)}),
    "negative_weights": (PPOLoss(), {"weights": (-1, 1)}),
    "uneven_kl": (PPOLoss(kl_coef=0.3, aggregation="seq-mean-token-mean"), {}),
    "k2_gradient": (PPOLoss(kl_coef=0.3, kl_k2_gradient=True), {}),
    "function": (lambda _, rows: sum(row.exp().mean() for row in rows), {}),
}


def test_the_incumbents_grpo_gives_our_engines_gradient_on_our_payloads(client, tiny_model, peer, tmp_path):
    model, logits = reference.load(tiny_model()), {}
    for name, (loss, fields) in ONE_PASS.items():
        for ranks in (1, 4, 8):
            batch = loss.batch(samples_with(**fields))
            assert payloads.fits_grpo(loss, batch)
            payload = payloads.grpo_payload(batch, loss, 1.0, ranks)
            inputs = {key: torch.as_tensor(value) for key, value in payload["kwargs"].items()}
            logits[name, ranks] = model(**inputs | {"use_cache": False}).logits
            (tmp_path / f"{name}-{ranks}.payload").write_bytes(b"".join(frames.encode(payload)))
            (tmp_path / f"{name}-{ranks}.logits").write_bytes(
                b"".join(frames.encode(logits[name, ranks].detach().numpy()))
            )
    their_losses = peer("grpo.py", tmp_path)
    for (name, ranks), own_logits in logits.items():
        loss, fields = ONE_PASS[name]
        result = client.fwd_bwd(samples_with(**fields), loss).result()
        slopes = torch.tensor(frames.decode((tmp_path / f"{name}-{ranks}.gradient").read_bytes())[0])
        reference.assert_same_gradient(
            reference.gradient_of((own_logits * slopes).sum(), model), reference.take_gradient(client)
        )
        assert name == "linear" or their_losses[f"{name}-{ranks}"] == pytest.approx(result.loss, rel=1e-4)


def assert_trains_like(remote, local, loss="ppo", samples=None, temperature=1.0):
    samples = samples or reference.grouped_samples()
    found, expected = (each.fwd_bwd(samples, loss, temperature).result() for each in (remote, local))
    assert loss is LINEAR_LOSS or found.loss == pytest.approx(expected.loss, rel=1e-4)
    assert loss is LINEAR_LOSS or found.metrics == pytest.approx(
        {name: expected.metrics[name] for name in found.metrics}, rel=1e-4
    )
    reference.assert_same_gradient(reference.take_gradient(remote), reference.take_gradient(local))


@pytest.mark.parametrize("name", [*ONE_PASS, *TWO_PASSES])
def test_every_loss_in_split_and_chunked_requests(name, cortex_server, make_client, client, monkeypatch):
    monkeypatch.setattr(dialect, "MAX_BACKWARD_CELLS", 110)
    monkeypatch.setattr(dialect, "MAX_FORWARD_CELLS", 60)
    monkeypatch.setattr(remote_job, "MAX_POST_BYTES", chunks.HEADER_ALLOWANCE + 3000)
    loss, fields = (ONE_PASS | TWO_PASSES)[name]
    with (
        proxying(cortex_server.url) as proxy,
        make_client(**cortex_server.settings(proxy.url), training_gpus=3) as remote,
    ):
        proxy.calls.clear()
        assert_trains_like(remote, client, loss, samples_with(**fields), temperature=0.7)
        assert proxy.count("forward-backward") > 4
        assert (proxy.count("operation") > 0) == (name in TWO_PASSES)


def test_what_cortex_cannot_do_is_refused_and_before_a_job_if_declared(cortex_server, make_client):
    before = len(cortex_server.board.jobs)
    with pytest.raises(UnsupportedError, match="cannot compute entropy"):
        make_client(**cortex_server.settings(), requires=[Feature.ENTROPY])
    assert len(cortex_server.board.jobs) == before

    remote, samples = make_client(**cortex_server.settings(), log_prob_gpus=1), reference.grouped_samples()
    for call, message in [
        (lambda: remote.fwd_bwd(samples, PPOLoss(entropy_coef=0.1)), "entropy"),
        (lambda: remote.fwd_no_grad(samples, entropy=True), "entropy"),
        (lambda: remote.fwd_no_grad(samples, 0.7, reference_model=True), "reference model at a temperature"),
        (lambda: remote.generate([[4]], {"top_p": 0.9}), "logprobs_mode='processed'"),
        (lambda: remote.weight_norm().result(), "does not show its weights"),
        (lambda: remote.load_checkpoint(weights_only=True).result(), "weights alone"),
    ]:
        with pytest.raises(UnsupportedError, match=message):
            call()


def config_of(payload):
    return payload.get("processing", {}).get("config", {})


@pytest.mark.parametrize("sums_losses", [False, True])
def test_a_loss_that_is_summed_over_the_ranks_leaves_the_gradient_alone(
    sums_losses, cortex_server, make_client, client, caplog
):
    with (
        proxying(cortex_server.url, on_ranks(4, sums_losses)) as proxy,
        make_client(**cortex_server.settings(proxy.url), training_gpus=4) as remote,
    ):
        assert ("doctor --live --training-gpus 4" in caplog.text) == sums_losses
        assert_trains_like(remote, client, PPOLoss(kl_coef=0.3), temperature=0.7)


@pytest.mark.parametrize("sums_losses", [False, True])
def test_ranks_that_each_take_their_own_mean_are_refused(sums_losses, cortex_server, make_client):
    def own_means(payload):
        context = payload["context"]
        counts = context["loss_mask"].sum(1, keepdims=True)
        factors = counts.sum() / np.maximum(1, counts) / (1 if sums_losses else len(counts))
        context["advantages"] = (context["advantages"] * factors).astype(np.float32)

    with (
        proxying(cortex_server.url, editing(own_means)) as proxy,
        pytest.raises(BackendError, match="unknown"),
    ):
        make_client(**cortex_server.settings(proxy.url), training_gpus=4)


def test_noise_passes_for_neither_a_fault_nor_a_temperature(cortex_server, make_client):
    def features(request=None):
        with (
            proxying(cortex_server.url, editing(request, noisy(0.05))) as proxy,
            make_client(**cortex_server.settings(proxy.url), dtype="bfloat16") as remote,
        ):
            return remote.capabilities.features

    assert features() - features(drop_temperature) == {Feature.TRAINING_TEMPERATURE}
    only_in_forward = features(lambda payload: "processing" in payload and drop_temperature(payload))
    assert Feature.TRAINING_TEMPERATURE not in only_in_forward


def drop_temperature(payload):
    payload.get("kwargs", {}).pop("temperature", None)


def reshaping(change):
    def edit(result):
        if "logprobs" in result:
            result["logprobs"] = change(result["logprobs"])

    return editing(result=edit)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[:, :-1],
        lambda rows: np.pad(rows, ((0, 0), (0, 5))),
        lambda rows: [np.trim_zeros(row, "b") for row in rows],
        lambda rows: [np.trim_zeros(row, "b").tolist() for row in rows],
    ],
)
def test_rows_of_logprobs_may_have_any_sufficient_length(change, cortex_server, make_client, client):
    with (
        proxying(cortex_server.url, reshaping(change)) as proxy,
        make_client(**cortex_server.settings(proxy.url), training_gpus=8) as remote,
    ):
        assert_trains_like(remote, client, "cross_entropy")


@pytest.mark.parametrize(
    "change",
    [lambda rows: rows[:, :-2], np.ravel, lambda rows: rows[:1], lambda _: None, lambda rows: rows * np.nan],
)
def test_unreadable_logprobs_cost_only_the_scoring(change, cortex_server, make_client, client):
    with (
        proxying(cortex_server.url, reshaping(change)) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as remote,
    ):
        assert Feature.SCORING not in remote.capabilities.features
        assert_trains_like(remote, client)


def test_a_sampler_need_score_prompts_only_as_the_reference(cortex_server, make_client):
    def drop_scores(result):
        for row in result.get("results", ()):
            row["prompt_logprobs"] = None

    with proxying(cortex_server.url, editing(result=drop_scores)) as proxy:
        with make_client(**cortex_server.settings(proxy.url)) as remote:
            assert Feature.SCORING in remote.capabilities.features
        with pytest.raises(BackendError, match="lacks a log-prob"):
            make_client(**cortex_server.settings(proxy.url), log_prob_gpus=1)


def shift_logprobs(result):
    if "logprobs" in result:
        result["logprobs"] = np.roll(result["logprobs"], 1, axis=1)


@pytest.mark.parametrize(
    ("service", "message"),
    [
        (
            editing(lambda payload: payload.get("context", {}).pop("old_log_probs_shifted", None)),
            "ignores old log-probs",
        ),
        (editing(lambda payload: config_of(payload).update(batch_num_tokens=1000)), "unknown way"),
        (editing(result=shift_logprobs), "as if they were shifted"),
    ],
)
def test_a_service_with_wrong_maths_is_refused_and_its_job_cancelled(
    service, message, cortex_server, make_client
):
    with proxying(cortex_server.url, service) as proxy, pytest.raises(BackendError, match=message):
        make_client(**cortex_server.settings(proxy.url))
    assert not cortex_server.board.active


def test_a_trainer_that_ignores_temperature_is_used_at_1_only(cortex_server, make_client, client):
    with proxying(cortex_server.url, editing(drop_temperature)) as proxy:
        with pytest.raises(UnsupportedError, match="temperature other than 1"):
            make_client(**cortex_server.settings(proxy.url), requires=[Feature.TRAINING_TEMPERATURE])
        assert not cortex_server.board.active
        with make_client(**cortex_server.settings(proxy.url)) as remote:
            with pytest.raises(UnsupportedError, match="temperature other than 1"):
                remote.fwd_bwd(reference.grouped_samples(), temperature=0.7)
            assert_trains_like(remote, client)


def test_a_sampler_with_raw_logprobs_is_used_at_1_only(cortex_server, make_client):
    def ignore_filters(payload):
        for params in (
            payload.get("sampling_params", ()) if isinstance(payload.get("sampling_params"), list) else ()
        ):
            params.update(top_k=-1)

    with (
        proxying(cortex_server.url, editing(ignore_filters)) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as remote,
    ):
        assert remote.generate([[4]], {"max_tokens": 2, "top_p": 0.9}).result()
        with pytest.raises(UnsupportedError, match="sampling log-probs at a temperature"):
            remote.generate([[4]], {"temperature": 0.7})


@pytest.mark.parametrize("returns_logprobs", [False, True])
def test_a_service_without_forward(returns_logprobs, cortex_server, make_client, client, tiny_model):
    model, rows = reference.load(tiny_model()).requires_grad_(False), []

    def add_logprobs(result):
        if returns_logprobs and "avg_loss" in result:
            scores = [reference.logprobs(model, row.tolist()).roll(-1).numpy() for row in rows[-1]]
            result["post_process_outputs"] = {"logprobs": np.stack(scores)}

    service = editing(lambda payload: rows.append(payload.get("kwargs", {}).get("input_ids")), add_logprobs)

    def handle(call):
        return (
            Reply.of({"message": "no"}, 400) if b'"operation_type":"forward"' in call.body else service(call)
        )

    with (
        proxying(cortex_server.url, handle) as proxy,
        make_client(**cortex_server.settings(proxy.url)) as remote,
    ):
        assert_trains_like(remote, client)
        if returns_logprobs:
            assert_trains_like(remote, client, "cross_entropy")
        else:
            with pytest.raises(UnsupportedError, match="cannot score tokens"):
                remote.fwd_no_grad(reference.grouped_samples())
