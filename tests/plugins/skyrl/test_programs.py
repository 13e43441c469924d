"""Unedited SkyRL programs, as `arctic-rl run --` runs them and `arctic-rl doctor --` checks them."""

import os
import socket
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
import torch
from safetensors.torch import load_file

from arctic_core import ConfigError, Launch, plugins
from arctic_plugins.skyrl import program
from arctic_plugins.skyrl.trainer import ArcticTrainer
from arctic_plugins.skyrl.version import MAIN_BASE
from tests.plugins.skyrl import environments  # noqa: F401
from tests.support import reference

OWN = "tests.plugins.skyrl.own_program"
ADAM, ALGORITHM, ENGINE = "trainer.policy.optimizer_config", "trainer.algorithm", "generator.inference_engine"
READABLE_GRADIENT = (
    f"{ADAM}.adam_betas=[0.0,0.9]",
    f"{ADAM}.max_grad_norm=0",
    "trainer.max_training_steps=1",
)
BY_TOKEN = (f"{ALGORITHM}.policy_loss_type=importance_sampling", f"{ALGORITHM}.loss_reduction=token_mean")
HEAD = """
import sys, ray
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.entrypoints.main_base import BasePPOExp
from skyrl.train.trainer import RayPPOTrainer
cfg = SkyRLTrainConfig.from_cli_overrides(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def _own_variables():
    with patch.dict(os.environ):
        yield


def entry_point(launch):
    return next((each for each in plugins.frameworks()["skyrl"].entry_points if each.matches(launch)), None)


def check(target, *arguments, config_only=True):
    launch = Launch(str(target), not str(target).endswith(".py"), arguments)
    return entry_point(launch).check(launch, config_only)


@pytest.fixture
def distilling(overrides, tiny_model):
    own = f"{ALGORITHM}.use_kl_loss=false", f"{ALGORITHM}.use_kl_in_reward=true", f"{ALGORITHM}.pull=0.25"
    teacher = f"trainer.ref.model.path={tiny_model('gpt2')}"
    return overrides(*own, *BY_TOKEN, teacher, f"{ALGORITHM}.advantage_estimator=as_given")


@pytest.mark.parametrize("target", [OWN, "skyrl.train.entrypoints.main_opd"])
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_distillation_has_the_gradient_of_a_plain_model(
    target, distilling, overrides, tiny_model, monkeypatch
):
    seen, train = {}, ArcticTrainer.train_critic_and_policy

    def recording(self, data):
        status = train(self, data)
        seen.update(data, gradient=reference.last_gradient(self.dispatch.policy.client))
        return status

    monkeypatch.setattr(ArcticTrainer, "train_critic_and_policy", recording)
    built_in = overrides(
        *BY_TOKEN, f"trainer.teacher.model={tiny_model('gpt2')}", f"{ALGORITHM}.opd.kl_coef=0.5"
    )
    program.run(Launch(target, True, [*(distilling if target == OWN else built_in), *READABLE_GRADIENT]))

    student, teacher, loss = reference.load(tiny_model()), reference.load(tiny_model("gpt2")), 0
    for tokens, real, mask in zip(seen["sequences"], seen["attention_mask"], seen["loss_mask"], strict=True):
        row, chosen = tokens[real.bool()].tolist(), mask.nonzero()[:, 0] - len(mask)
        own, taught = (reference.logprobs(model, row)[chosen] for model in (student, teacher))
        loss -= 0.5 * (taught - own).detach() @ own / seen["loss_mask"].sum()
    reference.assert_same_gradient(seen["gradient"], reference.gradient_of(loss, student))
    assert not ray.is_initialized()


def test_resumed_distillation_repeats_an_unbroken_run(distilling, tmp_path):
    for folder, steps in (("whole", 3), ("broken", 1), ("broken", 3)):
        changes = (
            "trainer.epochs=2",
            f"trainer.ckpt_path={tmp_path / folder}",
            f"trainer.max_training_steps={steps}",
        )
        program.run(Launch(OWN, True, [*distilling, *changes]))
    whole, broken, early = (
        load_file(next((tmp_path / step).glob("policy/model*.safetensors")))
        for step in ("whole/global_step_3", "broken/global_step_3", "broken/global_step_1")
    )
    torch.testing.assert_close(whole, broken, atol=1e-6, rtol=0)
    assert not whole["lm_head.weight"].allclose(early["lm_head.weight"])


def test_the_command_trains_a_script_that_imports_its_neighbour(overrides, cortex_server, tmp_path):
    (tmp_path / "neighbour.py").write_text("import tests.plugins.skyrl.environments")
    (script := tmp_path / "train.py").write_text(f"import neighbour\nfrom {MAIN_BASE} import main\nmain()")
    backend = "+remote_backend.backend=cortex", f"remote_backend.cortex.base_url={cortex_server.url}"
    launch = Launch(str(script), False, overrides("trainer.max_training_steps=1", *backend))
    command = entry_point(launch).command(launch)
    again = Launch(command[2], True, command[3:])
    assert entry_point(again).command(again) == command
    before = len(cortex_server.board.jobs)
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    assert len(cortex_server.board.jobs) > before
    assert (tmp_path / "run/global_step_1/policy").exists()


def test_only_training_programs_are_taken(tmp_path):
    (data := tmp_path / "prepare.py").write_text("import datasets")
    others = [Launch(str(data), False, ["--output_dir", "x"]), Launch("skyrl.train.entrypoints.serve", True)]
    others.append(Launch("verl.trainer.main_ppo", True, ["data.train_files=x", "trainer.nnodes=1"]))
    assert not any(map(entry_point, others))
    assert entry_point(Launch(OWN, True))


def test_the_recipe_places_the_models_and_a_check_of_the_config_reads_nothing(monkeypatch, caplog):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))
    nodes = (
        "policy_num_nodes=2",
        "policy_num_gpus_per_node=4",
        "ref_num_gpus_per_node=2",
        "colocate_all=false",
    )
    config = check(
        OWN,
        *(f"trainer.placement.{each}" for each in (*nodes, "colocate_policy_ref=false")),
        *(f"{ENGINE}.{each}" for each in ("num_engines=3", "tensor_parallel_size=2")),
        *("trainer.policy.model.path=nobody/student", "trainer.ref.model.path=nobody/teacher"),
        *("trainer.policy.model.lora.rank=4", "trainer.policy.model.lora.train_mlp=false"),
        *(f"{ALGORITHM}.pull=2", "remote_backend.url=http://127.0.0.1:9"),
    )
    assert (config.training_gpus, config.sampling_gpus, config.sampling_tp_size) == (8, 6, 2)
    assert (config.models["reference"].model_name, config.models["reference"].gpus) == ("nobody/teacher", 2)
    assert "no effect" not in caplog.text
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ((f"{ENGINE}.async_engine=true", "trainer.epoch=2"), "no key 'trainer.epoch'. Did you mean 'epochs'"),
        ((f"{ALGORITHM}.pull=2",), "no key 'trainer.algorithm.pull'"),
        (("trainer.policy_mini_batch_size=3",), "should be divisible by policy_mini_batch_size"),
        (("trainer.train_batch_size=4",), r"train_batch_size >= .*policy_mini_batch_size"),
        (("trainer.placement.policy_num_gpus_per_node=2",), "must be the same when colocating"),
        (("trainer.fully_async.enabled=true",), "train_batch_size must equal policy_mini_batch_size"),
        (("generator.batched=true", "generator.step_wise_trajectories=true"), "doesn't support `batched"),
        (("trainer.update_ref_every_epoch=true",), "trainer.update_ref_every_epoch=True"),
        (("trainer.arctic_rl.colocate=true", "remote_backend.backend=cortex"), "ARCTIC_RL_BACKEND"),
    ],
)
def test_a_check_blames_the_key_at_fault(changes, message):
    with pytest.raises(ConfigError, match=message):
        check(MAIN_BASE, *changes)


def test_split_prefill_is_accepted_and_named(caplog):
    split = (f"{ENGINE}.{each}" for each in ("enable_pd=true", "num_prefill=1", "num_engines=2"))
    check(MAIN_BASE, *split, "trainer.placement.colocate_all=false")
    assert f"These have no effect: {ENGINE}.enable_pd." in caplog.messages


def test_a_full_check_looks_for_the_data(overrides, tiny_model):
    assert check(MAIN_BASE, *overrides(), config_only=False).model_name == str(tiny_model())
    with pytest.raises(ConfigError, match=r"data\.train_data has gone\.parquet"):
        check(MAIN_BASE, *overrides("data.train_data=[gone.parquet]"), config_only=False)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_our_keys_reach_a_config_that_the_program_builds_itself(tmp_path):
    (script := tmp_path / "train.py").write_text(f"{HEAD}BasePPOExp(SkyRLTrainConfig()).run()")
    assert check(script, "remote_backend.cpu_threads=3").cpu_threads == 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "class Mine(RayPPOTrainer):\n def build_models(self): ...\n"
            "class Exp(BasePPOExp):\n def get_trainer(self, **given): return Mine(**given)\nExp(cfg)",
            r"Mine\.build_models",
        ),
        (
            "from skyrl.backends.skyrl_train.workers.worker import PolicyWorkerBase\n"
            "class Mine(PolicyWorkerBase): ...\nBasePPOExp(cfg)",
            "the worker class Mine",
        ),
        (
            "class Exp(BasePPOExp):\n def get_generator(self, cfg, _, client):\n"
            "  client.get_endpoint_url()\nExp(cfg)",
            "get_endpoint_url",
        ),
        (
            "class Exp(BasePPOExp):\n def __init__(self, cfg): ...\nExp(cfg).run()",
            r"Exp\.__init__ \(call super",
        ),
        ("@ray.remote\nclass Runner: ...\nRunner.remote(cfg)", "a Ray actor"),
        ("ray.remote(runtime_env={'pip': ['x']})(lambda cfg: 0).remote(cfg)", "runtime_env's pip"),
        ("", "ends without building"),
    ],
)
def test_what_would_be_skipped_is_refused_by_name(body, message, tmp_path):
    (script := tmp_path / "train.py").write_text(HEAD + body)
    with pytest.raises(ConfigError, match=message):
        check(script)
