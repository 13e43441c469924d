"""The contract of every transport, with real vLLM as the sampler."""

import os

import numpy as np
import psutil
import pytest
import ray
import torch

from arctic_core import create_arctic_rl_client
from arctic_core.errors import WorkerDiedError
from tests.core.engine.vllm.settings import HEAD, ON_CPU
from tests.core.transports.test_contract import run_every_op
from tests.support import reference
from tests.support.rehearsal import TransferOnCpus
from tests.support.servers import serving

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning",
        "ignore::pytest.PytestUnraisableExceptionWarning",
        "ignore::FutureWarning:ray",
    ),
]
COMMON = {"log_prob_gpus": 1, "seed": 3, "keep_checkpoints": 1, "optimizer": {"lr": 1e-3, "eps": 1e-5}}


def vllm_processes():
    children = psutil.Process().children(recursive=True)
    return [
        each for each in children if each.status() != "zombie" and "arctic-vllm-" in " ".join(each.cmdline())
    ]


def assert_samples_as_it_trains(client, sampling=None):
    (reply,) = (sampling or client).generate([[4, 5]], {"max_tokens": 12, "ignore_eos": True}).result()
    sample = reference.make_sample(np.random.default_rng(0), [4, 5], reply.token_ids)
    np.testing.assert_allclose(
        reply.logprobs, client.fwd_no_grad([sample]).result().logprobs[0][2:], atol=1e-4
    )


def assert_proves_a_sync(client, sampling=None):
    reference.train(client, 1)
    assert not client.weight_norm().result().in_sync
    client.sync_weights()
    norms = client.weight_norm().result()
    assert norms.in_sync
    assert norms.sampling_norm == pytest.approx(norms.training_norm)
    assert_samples_as_it_trains(client, sampling)


def keep_the_contract(model, folder, look=lambda _: None, **settings):
    config = {"model_name": model, "checkpoint_path": folder / "checkpoints"} | ON_CPU | COMMON | settings
    if "url" in config:
        del config["sampler"], config["sampler_options"]
    with create_arctic_rl_client(config) as client:
        seen = run_every_op(client, folder)
        with create_arctic_rl_client(client.reconnect_config()) as attached:
            assert_proves_a_sync(client, attached)
        return seen, look(client), vllm_processes()


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with serving(folder / "server", sampler="vllm", sampler_options=ON_CPU["sampler_options"]) as server:
        return keep_the_contract(tiny_model(**HEAD), folder, **server.settings())


def test_a_server_runs_it_apart_and_ends_it_with_the_job(served):
    _, _, (process,) = served
    assert not psutil.wait_procs([process], timeout=60)[1]


def test_on_ray_a_replica_spans_two_devices_that_the_trainer_shares(
    served, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("arctic_core.transports.ray.transport.BucketTransfer", TransferOnCpus)
    sizes = {"training_gpus": 2, "sampling_gpus": 2, "sampling_tp_size": 2, "colocate": True}

    def look(client):
        def shown(worker):
            return ray.get(worker.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]))

        gpus = {job: list(map(shown, workers)) for job, workers in client._transport._workers.items()}
        return gpus, client.get_server_state().address["in_turn"]

    # Ray deals these GPUs out as if they were there, and the workers then compute on the CPU.
    ray.init(num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=200 << 20)
    try:
        seen, (gpus, in_turn), processes = keep_the_contract(tiny_model(**HEAD), tmp_path, look, **sizes)
        assert len(processes) == 2
        assert not psutil.wait_procs(processes, timeout=60)[1]
    finally:
        ray.shutdown()
    assert gpus["sampling"][0].split(",") == sorted(gpus["training"]) == ["0", "1"]
    assert gpus["log_prob"] == gpus["training"][:1]
    assert in_turn == "sampling log_prob training"
    torch.testing.assert_close(seen, served[0], atol=1e-4, rtol=1e-4)


def test_in_process_it_takes_turns_with_an_adapters_trainer_which_outlives_it(
    make_client, tiny_model, tmp_path
):
    client = make_client(
        tiny_model("qwen3", **HEAD), **ON_CPU | COMMON, lora={"rank": 4, "alpha": 6}, colocate=True
    )
    assert client._transport._turns
    assert client.weight_norm().result().in_sync
    run_every_op(client, tmp_path)
    assert_proves_a_sync(client)

    (process,) = vllm_processes()
    process.kill()
    with pytest.raises(WorkerDiedError, match="vLLM has stopped"):
        client.generate([[4]], {"max_tokens": 2}).result()
    assert client.save_checkpoint().result().global_step == 6
