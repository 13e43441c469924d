"""`arctic-rl doctor`, against servers that have one fault each."""

import json
import shutil
from importlib import metadata

import numpy as np
import pytest
import torch

from arctic_core import PPOLoss
from arctic_core.cli import main
from arctic_core.engine.decoding import token_sampling
from arctic_core.engine.sampler import Sampler
from arctic_core.engine.scorer import Scorer
from arctic_core.engine.trainer import Trainer
from tests.support import reference
from tests.support.servers import Reply, proxying
from tests.support.services import editing, noisy, on_ranks


@pytest.fixture(scope="module")
def rounded_model(tiny_model, tmp_path_factory):
    """As in a published checkpoint, each weight is a bf16 number."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("rounded"), dirs_exist_ok=True)
    reference.load(tiny_model()).bfloat16().save_pretrained(folder)
    return f"model_name={folder}"


@pytest.fixture
def doctor(capsys, quick_polls, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # or the command's own would outlast the test

    def run(*words):
        status = main(["doctor", *words, "--json"])
        findings = json.loads(capsys.readouterr().out)
        failed = {each["check"]: each["detail"] for each in findings if each["status"] == "failed"}
        assert status == bool(failed)
        return failed, {each["check"] for each in findings if each["status"] == "ok"}

    return run


def where(server):
    return (
        ["backend=cortex", f"cortex.base_url={server.url}"]
        if "cortex" in server.settings()
        else [f"url={server.url}"]
    )


@pytest.mark.parametrize("settings", [[], ["lora.rank=4"]])
def test_a_sound_backend_passes_and_keeps_nothing(settings, doctor, server, tiny_model):
    before = set(server.board.jobs)
    assert doctor(*where(server), f"model_name={tiny_model()}")[0] == {}
    assert set(server.board.jobs) == before
    failed, passed = doctor(*where(server), f"model_name={tiny_model()}", *settings, "--live")
    assert (failed, len(passed)) == ({}, 5 + 1 + 9)
    (job,) = set(server.board.jobs) - before
    assert (server.board.jobs[job].status, server.board.storage.checkpoints(job)) == ("cancelled", [])


def live(doctor, server, service, *words):
    with proxying(server.url, service) as proxy:
        return *doctor("backend=cortex", f"cortex.base_url={proxy.url}", *words, "--live"), proxy


@pytest.mark.parametrize("service", [on_ranks(4, False), on_ranks(4, True), editing(result=noisy(0.02))])
def test_a_sound_bf16_service_passes_with_the_users_own_block(service, doctor, cortex_server, rounded_model):
    block = ["training_config={sp_size: 4, train_batch_size: 64}", "vllm_config.tensor_parallel_size=2"]
    words = [rounded_model, "training_gpus=8", "sampling_gpus=8", *(f"cortex.{word}" for word in block)]
    failed, passed, proxy = live(doctor, cortex_server, service, *words)
    assert (failed, len(passed)) == ({}, 5 + 1 + 9)
    create = next(call for call in proxy.calls if call.method == "POST")
    sampler, trainer = json.loads(create.body)["sub_job_configs"]
    assert (sampler["dtype"], sampler["inference_config"]["n_gpus"]) == ("bfloat16", 2)
    sizes = [trainer["training_config"][key] for key in ("n_gpus", "sp_size", "train_batch_size")]
    assert (trainer["dtype"], sizes) == ("bfloat16", [4, 4, 4])


def test_a_job_that_loads_no_optimizer_passes(doctor, cortex_server, rounded_model):
    words = [rounded_model, "cortex.training_config.load_optimizer_states=false", "--live"]
    failed, passed = doctor(*where(cortex_server), *words)
    assert (failed, len(passed)) == ({}, 5 + 1 + 9)


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_gradient_that_grows_with_the_ranks_is_caught(ranks, doctor, cortex_server, rounded_model, caplog):
    service = on_ranks(ranks, sums_losses=False, scales_gradient=True)
    failed, *_ = live(doctor, cortex_server, service, rounded_model, f"--training-gpus={ranks}")
    assert "as if it summed their losses" in caplog.text  # which is all that start-up can see
    assert next(iter(failed)) == "gradient scale"


def test_great_noise_is_a_fault_and_widens_no_tolerance(doctor, cortex_server, rounded_model):
    failed, *_ = live(doctor, cortex_server, editing(result=noisy(0.4)), rounded_model)
    assert list(failed)[:1] == ["rounding noise"]
    assert "sampler against trainer" in failed


def test_steps_are_not_judged_on_weights_kept_in_bf16(doctor, cortex_server, rounded_model, monkeypatch):
    def step(self, *arguments, real=Trainer.step, **keywords):
        result = real(self, *arguments, **keywords)
        with torch.no_grad():
            for weight in self._parameters.values():
                weight.copy_(weight.bfloat16())
        return result

    monkeypatch.setattr(Trainer, "step", step)
    failed, passed = doctor(*where(cortex_server), rounded_model, "--live")
    assert (failed, {"gradient scale", "weight sync"} & passed) == ({}, {"weight sync"})


def shifted(real, self, *arguments):
    outputs = real(self, *arguments)
    return outputs | {"logprobs": np.roll(outputs["logprobs"], -1)}


def doubled(real, self, *arguments):
    """The loss that it reports stays right, so the start-up probes see nothing."""
    for weight in self._parameters.values():
        weight.grad *= 2
    return real(self, *arguments)


def forgetful(real, self, *arguments):
    loaded = real(self, *arguments)
    self._optimizer.state.clear()
    return loaded


FAULTS = {
    "token alignment": (Scorer, "forward", shifted),
    "sampler against trainer": (
        token_sampling,
        "_log_softmax",
        lambda real, logits, temperature: real(logits, 1.3 * temperature),
    ),
    "temperature": (
        Scorer,
        "_score",
        lambda real, self, states, chunk, _, *rest: real(self, states, chunk, 1.0, *rest),
    ),
    "temperature in the sampler": (token_sampling, "_log_softmax", lambda real, logits, _: real(logits, 1.0)),
    "gradient scale": (Trainer, "step", doubled),
    "gradient clipping": (
        Trainer,
        "step",
        lambda real, self, learning_rate, _: real(
            self, learning_rate, self.config.optimizer.replace(max_grad_norm=None)
        ),
    ),
    "ratio clipping": (
        PPOLoss,
        "_policy_terms",
        lambda real, self, inputs: real(self.replace(clip_high=99), inputs),
    ),
    "weight sync": (Sampler, "load_weights", lambda real, self, pieces: None),
    "weight sync leaves the cache": (
        Sampler,
        "load_weights",
        lambda real, self, pieces: real(replace_cache(self), pieces),
    ),
    "save and load": (
        Trainer,
        "load_checkpoint",
        lambda real, self, path, weights_only: (self.export_hf(path + "/x"), None),
    ),
    "save and load drops the optimizer": (Trainer, "load_checkpoint", forgetful),
}


def replace_cache(sampler):
    sampler._cache.clear = lambda: None
    return sampler


def inject(monkeypatch, fault):
    owner, name, faulty = FAULTS[fault]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **keywords: faulty(real, *arguments, **keywords))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_the_first_thing_that_fails(
    fault, dtype, doctor, own_server, rounded_model, monkeypatch
):
    inject(monkeypatch, fault)
    failed, _ = doctor(*where(own_server), rounded_model, f"dtype={dtype}", "--live")
    assert fault.startswith(next(iter(failed)))
    assert not own_server.board.active


@pytest.mark.parametrize(
    "fault", ["gradient scale", "gradient clipping", "weight sync", "save and load drops the optimizer"]
)
def test_on_the_cortex_api_it_finds_what_the_start_up_probes_cannot(
    fault, doctor, cortex_server, rounded_model, monkeypatch
):
    inject(monkeypatch, fault)
    failed, _ = doctor(*where(cortex_server), rounded_model, "--live", "--training-gpus", "4")
    assert fault.startswith(next(iter(failed)))


def test_a_recipe_is_checked_against_its_backend_without_a_job(doctor, cortex_server, tiny_model):
    recipe = ["verl/arithmetic", f"actor_rollout_ref.model.path={tiny_model()}"]
    cortex = [f"remote_backend.{word}" for word in where(cortex_server)]
    before = len(cortex_server.board.jobs)
    assert doctor(*recipe)[0] == doctor(*recipe, *cortex)[0] == {}
    assert (
        "compute entropy"
        in doctor(*recipe, *cortex, "actor_rollout_ref.actor.entropy_coeff=0.1")[0]["backend"]
    )
    assert "a critic" in doctor(*recipe, "critic.enable=true")[0]["settings"]
    assert "task.train=problems.csv" in doctor("verl/custom")[0]["settings"]
    assert len(cortex_server.board.jobs) == before


def test_credentials_capacity_and_models(doctor, cortex_server, tiny_model):
    assert (
        "CORTEX_PAT must hold"
        in doctor("backend=cortex", "cortex.host=127.0.0.1:9", "cortex.database=d")[0]["backend"]
    )
    for reply, message in (
        (Reply.of({"max_total_gpus": 1}), "needs 2 GPUs, and the account may use 1"),
        (Reply.of({}, 401), "401"),
    ):
        with proxying(cortex_server.url, lambda _, reply=reply: reply) as proxy:
            assert message in doctor("backend=cortex", f"cortex.base_url={proxy.url}")[0]["backend"]
    assert "Cannot load model_name" in doctor("model_name=/no/such/folder")[0]["backend"]
    assert "a role can have" in doctor(f"model_name={tiny_model()}", "training_gpus=9999")[0]["backend"]


def test_a_wrong_version_and_a_clash(doctor, tiny_model, monkeypatch):
    real, others = metadata.version, {"verl": "0.7.1", "arctic-platform": "0.1.4"}
    monkeypatch.setattr(metadata, "version", lambda name: others.get(name) or real(name))
    failed, _ = doctor(f"model_name={tiny_model()}")
    assert failed["versions"] == "verl is 0.7.1. Install 'verl==0.9.1'."
    assert "Uninstall both" in failed["arctic-platform"]
