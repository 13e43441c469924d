"""Several workers to a role, against one. Each worker takes seconds to start, so tests share them."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

from arctic_core import (
    BackendError,
    CheckpointError,
    ConfigError,
    ModelError,
    PPOLoss,
    Role,
    StateError,
)
from arctic_core.transports.ray.cluster import existing_ray_address, in_ray_worker
from tests.core.client import test_candidates as candidates
from tests.support import reference
from tests.support.processes import wait_until

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::FutureWarning:ray"
)

AGGREGATIONS = ["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum"]
LORA = {"rank": 2, "alpha": 4}  # fewer rows than workers
SMALL = {
    "max_tokens_per_micro_batch": 30,
    "optimizer": {"lr": 1e-3, "max_grad_norm": 0.5, "weight_decay": 0.1, "eps": 1e-5},
}
# Two groups, so that a third worker gets nothing. One is long, so that the numbers of passes differ.
SAMPLES = reference.grouped_samples(prompt_lengths=(12, 7))[:5]


class RunsOutOfMemory(PPOLoss):
    def token_terms(self, inputs):
        if torch.distributed.get_rank() == 1:
            torch.empty(1 << 50)
        return super().token_terms(inputs)


def workers_of(client, role):
    return client._transport._workers[role]


def inside(worker, function):
    return ray.get(worker.__ray_call__.remote(function))


def train_with_every_aggregation(client):
    results = []
    for aggregation in AGGREGATIONS:
        losses = [
            client.fwd_bwd(part, PPOLoss(aggregation=aggregation, kl_coef=0.1))
            for part in (SAMPLES, SAMPLES[:1], [])
        ]
        results += [
            client.step().result().grad_norm,
            losses[0].result().loss,
            losses[0].result().metrics["ratio"],
        ]
    return results


def assert_alike(client, single):
    torch.testing.assert_close(*map(reference.saved_state, (client, single)), atol=1e-5, rtol=0)


def assert_same_scores(client, single, **options):
    found, expected = (
        each.fwd_no_grad(SAMPLES, 0.8, entropy=True, **options).result() for each in (client, single)
    )
    for name in ("logprobs", "entropies"):
        np.testing.assert_allclose(
            *(np.concatenate(getattr(each, name)) for each in (found, expected)), atol=1e-5
        )


@pytest.mark.parametrize("lora", [pytest.param(None, marks=pytest.mark.ends), LORA], ids=["whole", "lora"])
def test_two_and_three_workers_train_save_and_resume_as_one(lora, make_client, tiny_model, tmp_path):
    settings = SMALL | {
        "lora": lora,
        "sampling_gpus": 0,
        "log_prob_gpus": int(bool(lora)),
        "model": tiny_model(tie_word_embeddings=True),
    }
    single = make_client(**settings)
    two, three = (
        make_client(**settings, training_gpus=count, activation_checkpointing=count == 3) for count in (2, 3)
    )
    assert (
        len(
            {
                inside(each, lambda _: ray.get_runtime_context().get_node_id())
                for each in workers_of(two, Role.TRAINING)
            }
        )
        == 2
    )
    for worker in workers_of(three, Role.TRAINING):  # as a model too large to stay gathered would run
        inside(worker, lambda own: own.engine.shards.keep_gathered(False))
    assert_same_scores(two, single, reference_model=bool(lora))

    expected = train_with_every_aggregation(single)
    for client in (two, three):
        assert train_with_every_aggregation(client) == pytest.approx(expected, rel=1e-5)
        assert_alike(client, single)
        assert_same_scores(client, single)

    saved, whole = two.save_checkpoint().result().path, single.save_checkpoint().result().path
    reference.train(single, 1)
    for client, path in ((make_client(**settings), saved), (three, saved), (two, whole)):
        reference.train(client, 1, first=7)
        assert client.load_checkpoint(path).result().global_step == 4
        reference.train(client, 1)
        assert_alike(client, single)

    exports = [
        reference.load(each.export_hf(tmp_path / name).result().path)
        for each, name in ((three, "a"), (single, "b"))
    ]
    torch.testing.assert_close(*(model.state_dict() for model in exports), atol=1e-5, rtol=0)

    next(Path(saved).glob("optimizer-*/shard-00002*")).unlink()
    with pytest.raises(CheckpointError, match="1 of its 2 files"):
        three.load_checkpoint(saved).result()
    assert_alike(three, single)
    three.delete_checkpoint(saved).result()
    assert not Path(saved).exists()


def test_a_checkpoint_of_the_first_release_loads(make_client, tiny_model, tmp_path):
    """`format_1` has what the first release wrote after two steps, and its log-probs after a third."""
    fixture = Path(__file__).with_name("format_1")
    client = make_client(tiny_model(hidden_size=8, intermediate_size=8, num_hidden_layers=1), sampling_gpus=0)
    assert client.load_checkpoint(shutil.copytree(fixture, tmp_path / "old")).result().global_step == 2
    reference.train(client, 1, first=2)
    found = np.concatenate(client.fwd_no_grad(SAMPLES).result().logprobs)
    np.testing.assert_allclose(found, np.loadtxt(fixture / "logprobs.txt"), atol=1e-4)


@pytest.mark.ends
def test_replicas_syncs_sleep_and_faults(make_client, tiny_model):
    model = tiny_model("gemma2")  # whose capped logits are made by replaying its head
    single = make_client(model, **SMALL, log_prob_gpus=1)
    client = make_client(model, **SMALL, training_gpus=2, sampling_gpus=2, log_prob_gpus=2)
    for worker in workers_of(client, Role.TRAINING):
        inside(
            worker,
            lambda _: setattr(
                __import__("arctic_core.engine.distributed.buckets").engine.distributed.buckets,
                "BUCKET_BYTES",
                2000,
            ),
        )
    prompts = [[4, 5, 6], [7], [8, 9], [4, 5, 6]]
    for step in range(2):
        for each in (client, single):
            reference.train(each, 1, step)
        assert not client.weight_norm().result().in_sync
        for role in ("inference", "training", "log_prob"):
            getattr(client, f"sleep_{role}")()
        assert [each.sync_weights().result().weight_version for each in (client, single)] == [step + 1] * 2
        norms = client.weight_norm().result()
        assert norms.in_sync
        assert norms.training_norm == pytest.approx(norms.sampling_norm)
        for params in ({}, {}, {"seed": 3}):
            found, expected = (
                each.generate(prompts, {"n": 3, "max_tokens": 8} | params).result()
                for each in (client, single)
            )
            assert [(one.token_ids, one.weight_version) for one in found] == [
                (one.token_ids, step + 1) for one in expected
            ]
    assert all(
        inside(each, lambda own: own.engine._cache._num_tokens) for each in workers_of(client, Role.SAMPLING)
    )
    assert_same_scores(client, single, reference_model=True)

    for stays_gathered in (True, False):
        for worker in workers_of(client, Role.TRAINING):
            inside(worker, lambda own, choice=stays_gathered: own.engine.shards.keep_gathered(choice))
        with pytest.raises(
            BackendError, match=r"ran out of memory\. The weights are intact.*max_tokens_per_micro_batch"
        ):
            client.fwd_bwd(SAMPLES, RunsOutOfMemory()).result()
        with pytest.raises(StateError, match="No step was taken"):
            client.step().result()
        assert reference.train(client, 1).grad_norm == pytest.approx(
            reference.train(single, 1).grad_norm, rel=1e-4
        )
        assert_alike(client, single)

    for role, op in (
        (Role.SAMPLING, lambda: client.generate(prompts)),
        (Role.TRAINING, lambda: client.fwd_bwd(SAMPLES)),
    ):
        first, second = (inside(each, lambda _: os.getpid()) for each in workers_of(client, role))
        client.save_checkpoint().result()  # also with the sampler gone
        os.kill(second, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(BackendError, match=f"The {role} job is gone: its worker of rank 1 died"):
                op().result(timeout=30)
        wait_until(lambda pid=first: not Path(f"/proc/{pid}").exists(), timeout_s=30)


def test_a_start_that_fails_or_asks_too_much_leaves_nothing(make_client, tmp_path):
    with pytest.raises(ConfigError, match="2 CPUs, on which a role can have 4 workers"):
        make_client(training_gpus=5)
    with pytest.raises(ModelError, match="Cannot load"):
        make_client(str(tmp_path), training_gpus=2, sampling_gpus=0)
    wait_until(lambda: not ray.util.list_named_actors(all_namespaces=True))
    wait_until(lambda: {each["state"] for each in ray.util.placement_group_table().values()} == {"REMOVED"})


def train_on_candidates(client):
    result = client.fwd_bwd(candidates.SAMPLES, candidates.candidate_function, outputs=candidates.OUTPUTS)
    return result.result().loss, client.step().result().grad_norm


def test_the_server_runs_its_jobs_on_the_same_workers(make_client, own_server):
    single, client = make_client(**SMALL), make_client(**SMALL, **own_server.settings(), training_gpus=2)
    assert len(ray.util.list_named_actors(all_namespaces=True)) == 3
    assert train_with_every_aggregation(client) == pytest.approx(
        train_with_every_aggregation(single), rel=1e-5
    )
    assert train_on_candidates(client) == pytest.approx(train_on_candidates(single), rel=1e-5)
    client.load_checkpoint(client.save_checkpoint().result().path).result()
    assert client.weight_norm().result().in_sync
    assert_alike(client, single)


@pytest.mark.newest
def test_a_running_cluster_is_found_and_its_workers_know_that_they_are(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    assert existing_ray_address() == ray.get_runtime_context().gcs_address
    assert ray.get(ray.remote(in_ray_worker).remote())
    assert not in_ray_worker()
