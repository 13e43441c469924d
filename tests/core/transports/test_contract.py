"""One contract for every transport, and the life of jobs."""

import dataclasses
import ipaddress
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from arctic_core import (
    BackendError,
    CheckpointError,
    DeadlineError,
    InputError,
    ModelError,
    PPOLoss,
    Role,
    StateError,
    create_arctic_rl_client,
)
from arctic_core.transports.inprocess.transport import InProcessTransport
from arctic_core.transports.ray.cluster import ray_connection
from tests.support import reference
from tests.support.processes import in_new_process, wait_until

# Ray leaves files and subprocess handles for the collector, and warns of its own future defaults.
pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::FutureWarning:ray"
)


@pytest.fixture(scope="module")
def ray_cluster():
    with ray_connection():
        yield


@pytest.fixture(params=["inprocess", "ray", "own", "cortex"])
def backend(request, quick_polls):
    """The settings that choose each transport."""
    if request.param in ("own", "cortex"):
        return request.getfixturevalue(f"{request.param}_server").settings()
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return {"comm_protocol": request.param}


class FailsWhereItRuns(PPOLoss):
    def token_terms(self, inputs):
        raise ArithmeticError("on purpose")


def run_every_op(client, folder):
    seen = {}
    for step in range(3):
        replies = client.generate([[4, 5, 6], [7]], {"n": 3, "max_tokens": 6, "temperature": 0.8}).result()
        assert {reply.weight_version for reply in replies} == {step}
        rng = np.random.default_rng(step)
        samples = [reference.make_sample(rng, [4, 5, 6], reply.token_ids) for reply in replies]
        seen[f"replies {step}"] = [(reply.token_ids, reply.logprobs, len(reply.text)) for reply in replies]
        losses = [
            client.fwd_bwd(samples, PPOLoss(kl_coef=0.1), 0.8),
            client.fwd_bwd(samples, "cross_entropy"),
            client.fwd_bwd(samples, lambda _, rows: sum(row.square().mean() for row in rows)),
            client.fwd_bwd([]),
        ]
        seen[f"step {step}"] = [
            dataclasses.astuple(client.step().result()),
            [loss.result().loss for loss in losses],
        ]
        assert client.sync_weights().result().weight_version == step + 1

    saved = client.save_checkpoint(folder / "saved").result()
    reference.train(client, 1)
    client.sync_weights()
    client.fwd_bwd(samples)  # a gradient that the load must drop
    assert client.load_checkpoint(saved.path).result() == saved
    seen["after load"] = client.generate([[4]], {"max_tokens": 5, "seed": 1}).result()[0].logprobs
    seen["weights"] = reference.saved_state(client)

    client.fwd_bwd(samples)
    client.fwd_bwd(samples, FailsWhereItRuns())
    with pytest.raises(StateError, match=r"earlier fwd_bwd failed.*on purpose"):
        client.step().result()
    with pytest.raises(StateError, match="no gradient"):
        client.step().result()
    seen["after failure"] = dataclasses.astuple(reference.train(client, 1))

    for role in ("inference", "training", "log_prob"):
        getattr(client, f"sleep_{role}")().result()
        getattr(client, f"wake_{role}")().result()
    client.reset_prefix_cache().result()
    client.empty_training_cache().result()
    seen["policy"] = client.fwd_no_grad(samples, 0.8).result().logprobs
    seen["reference"] = client.log_probs([[4, 5]], [[6, 7]]).result()
    seen["export"] = reference.load(client.export_hf(folder / "export").result().path).state_dict()

    kept = [client.save_checkpoint().result().path]
    reference.train(client, 1)
    kept.append(client.save_checkpoint().result().path)
    assert client.load_checkpoint().result().path == kept[1]
    client.delete_checkpoint(saved.path).result()
    for gone in (kept[0], saved.path):
        with pytest.raises(CheckpointError, match=r"^There is no checkpoint"):
            client.load_checkpoint(gone).result()
    with pytest.raises(InputError, match="token id 999"):
        client.generate([[999]])
    return seen


def test_every_transport_gives_the_same_results_and_weights(backend, make_client, tmp_path):
    optimizer = {
        "lr": 1e-3,
        "eps": 1e-5,
        "weight_decay": 0.1,
        "schedule": "cosine",
        "warmup_steps": 2,
        "total_steps": 6,
    }
    common = {"log_prob_gpus": 1, "seed": 3, "optimizer": optimizer, "keep_checkpoints": 1}
    results = [
        run_every_op(
            make_client(**common, **own, checkpoint_path=tmp_path / name), tmp_path / f"{name}-files"
        )
        for name, own in (("found", backend), ("expected", {}))
    ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("backend", ["inprocess", "ray", "own"], indirect=True)
def test_our_own_engine_offers_entropy_and_proof_of_a_sync_on_every_transport(backend, make_client, client):
    other, samples = make_client(**backend), reference.grouped_samples()
    entropies = [each.fwd_no_grad(samples, entropy=True).result().entropies for each in (other, client)]
    torch.testing.assert_close(*entropies)
    reference.train(other, 1)
    assert not other.weight_norm().result().in_sync
    other.sync_weights()
    assert other.weight_norm().result().in_sync
    assert (
        other.load_checkpoint(other.save_checkpoint().result().path, weights_only=True).result().global_step
        == 0
    )


def attach_and_train(config, state):
    with create_arctic_rl_client(config, state) as client:
        return reference.train(client, 1).global_step


def test_other_processes_attach_and_only_the_owner_releases(backend, make_client):
    owner = make_client(**backend, sampling_gpus=0)
    config, state = pickle.loads(pickle.dumps((owner.reconnect_config(), owner.get_server_state())))
    assert in_new_process(attach_and_train, config, None) == 1
    assert attach_and_train(owner.config, state) == 2
    assert reference.train(owner, 1).global_step == 3

    with create_arctic_rl_client(config) as attached:
        owner.shutdown()
        wait_until(lambda: attached.save_checkpoint().exception())
        with pytest.raises(BackendError, match="is gone"):
            attached.save_checkpoint().result()
    with pytest.raises(BackendError, match="owner"):
        create_arctic_rl_client(config)


@pytest.mark.newest
def test_the_in_process_socket_is_private(client):
    folder = Path(client.get_server_state().address["socket"]).parent
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    with pytest.raises(BackendError, match="not private"):
        create_arctic_rl_client(client.reconnect_config())
    client.shutdown()
    assert not folder.exists()


@pytest.fixture
def job_events(monkeypatch):
    events = []
    for name in ("_start", "_stop"):

        async def recording(self, role, name=name, real=getattr(InProcessTransport, name)):  # noqa: B008
            events.append(f"{name} {role}")
            return await real(self, role)

        monkeypatch.setattr(InProcessTransport, name, recording)
    return events


def test_jobs_start_in_order_and_stop_in_reverse(make_client, job_events):
    make_client(log_prob_gpus=1).shutdown()
    roles = ["sampling", "log_prob", "training"]
    assert job_events == [f"_start {role}" for role in roles] + [f"_stop {role}" for role in reversed(roles)]


def test_a_start_that_misses_its_deadline_stops_what_it_started(make_client, job_events, monkeypatch):
    import asyncio

    monkeypatch.setattr(InProcessTransport, "_ready", lambda *_: asyncio.Event().wait())
    with pytest.raises(DeadlineError, match="startup_timeout_s=2"):
        make_client(startup_timeout_s=2)
    assert job_events.count("_start sampling") == job_events.count("_stop sampling") == 1


def test_a_failed_start_on_ray_leaves_no_actor(make_client, ray_cluster, tmp_path):
    import ray

    with pytest.raises(ModelError, match=r"^Cannot load model_name"):
        make_client(str(tmp_path), comm_protocol="ray")
    wait_until(lambda: not ray.util.list_named_actors(all_namespaces=True))


def test_a_request_for_an_unknown_job_is_refused(client):
    state = client.get_server_state()
    stale = state.replace(jobs=state.jobs.replace(**{Role.TRAINING: "training-old"}))
    with (
        create_arctic_rl_client(client.config, stale) as other,
        pytest.raises(StateError, match="training-old"),
    ):
        other.step().result()


OWNER = """
import sys, ray
from arctic_core import create_arctic_rl_client
client = create_arctic_rl_client({"model_name": sys.argv[1], "comm_protocol": "ray", "training_gpus": 0})
print("ready", len(client.generate([[4]], {"max_tokens": 2}).result()), flush=True)
sys.stdin.read()
"""


@pytest.mark.newest
@pytest.mark.parametrize("ending", ["return", "kill"])
def test_a_ray_that_we_start_is_private_and_ends_with_its_owner(ending, tiny_model):
    # The test's own switches are taken away, except the scratch home that stops metadata requests.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = [sys.executable, "-c", OWNER, tiny_model()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment["RAY_AUTH_MODE"] = "token" if ending == "return" else "disabled"  # later Rays default to it
    with subprocess.Popen(command, env=environment | {"RAY_ADDRESS": "local"}, **pipes) as owner:
        assert "ready 1\n" in iter(owner.stdout.readline, "")
        processes = psutil.Process(owner.pid).children(recursive=True)
        listening, homes = [], {}
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                listening += [link.laddr.ip for link in process.net_connections() if link.status == "LISTEN"]
                homes[" ".join(process.cmdline())] = process.environ()
        agents = [
            process
            for process in processes
            if process.name().startswith(("ray::Dashboard", "ray::RuntimeEnv"))
        ]
        (reporter,) = (variables for name, variables in homes.items() if "dashboard.py" in name)
        assert reporter["RAY_USAGE_STATS_ENABLED"] == "0"
        assert reporter["HOME"] != os.environ["HOME"]
        assert Path(reporter["HOME"], "ray_bootstrap_config.yaml").exists()
        assert len(listening) > 3
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), (
            listening
        )
        owner.kill() if ending == "kill" else owner.stdin.close()
        assert owner.wait(60) == (0 if ending == "return" else -9)

    if ending == "kill":  # Ray's two agents hold no job, and take a minute to notice
        processes = [process for process in processes if process not in agents]

    def running():
        with suppress(psutil.NoSuchProcess):
            return [process for process in processes if process.is_running() and process.status() != "zombie"]
        return True

    wait_until(lambda: not running(), timeout_s=30)
