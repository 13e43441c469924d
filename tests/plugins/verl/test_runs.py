"""Whole runs of unmodified verl. Each takes most of a minute to start, so several tests share one."""

import json
import pickle
import re
import signal
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY

from tests.plugins.verl import users_code
from tests.plugins.verl.launches import CHECKOUT, HERE, OLD_MODULE, launcher_in
from tests.support import reference
from tests.support.processes import wait_until
from tests.support.tiny_models import EOS, tiny_tokenizer

TEMPLATE = "{% for each in messages %}The next message of this conversation: {{ each.content }} {% endfor %}"
GDPO_PARTS = "+algorithm.gdpo_reward_keys=[vowels,length]"
# An epoch has two steps.
FIVE_STEPS = [
    "trainer.total_training_steps=5",
    *("actor_rollout_ref.actor.ppo_mini_batch_size=2", "actor_rollout_ref.actor.ppo_epochs=2"),
    *("actor_rollout_ref.actor.shuffle=true", "actor_rollout_ref.actor.optim.lr_scheduler_type=cosine"),
    "actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]",
    *("algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl.type=adaptive", "algorithm.kl_ctrl.horizon=10"),
    f"actor_rollout_ref.model.custom_chat_template='{TEMPLATE}'",
    # What a recipe for verl's own engines would have:
    *("actor_rollout_ref.rollout.name=vllm", "trainer.n_gpus_per_node=8"),
]


@pytest.fixture
def run(tiny_model, tmp_path):
    return launcher_in(tmp_path, tiny_model)


def on(server):
    return "remote_backend.backend=cortex", f"remote_backend.cortex.cortex_base_url={server.url}"


def ending_the_driver(ending, server, once):
    def end(launcher):
        wait_until(lambda: once.exists() or launcher.poll() is not None, timeout_s=300)
        (job,) = server.board.active
        (driver,) = psutil.Process(launcher.pid).children()
        driver.send_signal(ending)
        wait_until(lambda: job.status == "cancelled", timeout_s=15)

    return end


@pytest.fixture(scope="module")
def unbroken(tiny_model, tmp_path_factory):
    """A run on-prem, in which one reward fails once."""
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "trouble").write_text("fails once")
    result, metrics = launcher_in(folder, tiny_model)(*FIVE_STEPS, reward="troubled")
    assert result.returncode == 0
    return SimpleNamespace(folder=folder, output=result.stdout, metrics=metrics)


def test_a_rollout_that_fails_once_is_retried(unbroken):
    assert sorted(unbroken.metrics) == [0, 1, 2, 3, 4, 5]
    assert [unbroken.metrics[step]["training/rollout_failure/retries"] for step in (1, 2)] == [1, 0]


def test_a_run_ends_with_its_summary(unbroken):
    rewards = [unbroken.metrics[step]["val-core/problems/acc/mean@1"] for step in (0, 5)]
    assert re.fullmatch(
        r"Steps trained: +5\nHeld-out reward: +{:.3f} -> {:.3f}\n".format(*rewards)
        + rf"Training time: +\d+ s\nCheckpoint: +{unbroken.folder}/run/global_step_5\n"
        + r"Total time: +\d+ s\nMetrics and log: +runs/gsm8k-.*\n",
        unbroken.output[unbroken.output.rindex("Steps trained") :],
    )


def test_a_runs_folder_has_its_config_log_metrics_and_plot(unbroken):
    (folder,) = (unbroken.folder / "runs").iterdir()
    assert {file.name for file in folder.iterdir()} == {"config.yaml", "log.txt", "metrics.jsonl", "plot.png"}
    _, first, *_ = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert first["grad_norm"] == pytest.approx(unbroken.metrics[1]["actor/grad_norm"])
    assert 0 < first["logprob_gap"] < 1e-4
    assert first["shared_tokens"] > 0.7


def test_throughput_is_per_worker_of_the_backend(unbroken):
    """It has a trainer, a sampler and a reference model."""
    found = unbroken.metrics[1]
    per_second = found["perf/total_num_tokens"] / found["perf/time_per_step"]
    assert found["perf/throughput"] == pytest.approx(per_second / 3)


@pytest.fixture(scope="module")
def resumed(tiny_model, tmp_path_factory, cortex_server):
    """The same run on Cortex. It is killed in step 3, launched with other data, and then resumed."""
    folder = tmp_path_factory.mktemp("resumed")
    run, common = launcher_in(folder, tiny_model), (*FIVE_STEPS, *on(cortex_server))
    (folder / "trouble").write_text("hangs in step 3")
    kill = ending_the_driver(signal.SIGKILL, cortex_server, once=folder / "hanging")
    _, killed = run(*common, reward="troubled", meanwhile=kill)
    (folder / "trouble").write_text("")
    num_jobs = len(cortex_server.board.jobs)
    refused, _ = run(*common, "data.train_max_samples=6")
    refusal = refused.stdout, len(cortex_server.board.jobs) - num_jobs
    result, metrics = run(*common, reward="troubled")
    return SimpleNamespace(folder=folder, output=result.stdout, metrics=metrics | killed, refusal=refusal)


@pytest.mark.timeout(1200)  # its fixtures launch verl four times
class TestARunThatWasKilledOnCortex:
    def test_it_refuses_other_data_before_a_job_exists(self, resumed):
        output, num_new_jobs = resumed.refusal
        assert re.search(
            r"status 1:\n.*Cannot resume the run in .*run: its data is 8 prompts from problems.jsonl, "
            r"and this run's is 6 .*; its reward is troubled in users_code.py, and this run's is vowels "
            r".*--fresh",
            output,
        )
        assert num_new_jobs == 0

    def test_it_says_where_it_resumes_and_prunes_the_earlier_checkpoints(self, resumed):
        assert "Note: Resuming after step 2" in resumed.output
        assert "3 (resumed after step 2)" in resumed.output
        kept = {file.name for file in resumed.folder.glob("run/global_step_*")}
        assert kept == {"global_step_4", "global_step_5"}

    def test_it_follows_the_curve_of_an_unbroken_run_on_prem(self, resumed, unbroken):
        assert sorted(resumed.metrics) == sorted(unbroken.metrics)
        for step, found in resumed.metrics.items():
            if step:  # so the first rollout after the resume comes from the restored weights
                assert found["actor/grad_norm"] > 0
                assert found["training/rollout_probs_diff_max"] < 1e-4
            for name in found.keys() & {"actor/loss", "actor/grad_norm", "actor/lr", "critic/rewards/mean"}:
                expected = pytest.approx(unbroken.metrics[step][name], rel=1e-3, abs=1e-5)
                assert found[name] == expected, (step, name)

    def test_it_exports_that_runs_weights_and_its_own_chat_template(self, resumed, unbroken):
        exports = [each.folder / "run/global_step_5/actor/huggingface" for each in (unbroken, resumed)]
        weights = [load_file(export / "model.safetensors") for export in exports]
        torch.testing.assert_close(*weights, atol=2e-5, rtol=0)
        assert AutoTokenizer.from_pretrained(exports[1]).chat_template == TEMPLATE


def test_rollouts_that_keep_failing_stop_the_run_with_their_cause(run):
    """Launched as verl's own Megatron scripts are, which no other run is."""
    result, metrics = run(
        *("trainer.val_before_train=false", "data.shuffle=false", "model_engine=megatron"),
        *("actor_rollout_ref.actor.use_dynamic_bsz=true", "actor_rollout_ref.rollout.name=vllm"),
        *(
            "actor_rollout_ref.model.lora.rank=4",
            "ray_kwargs.ray_init.runtime_env.py_executable=uv run --frozen",
        ),
        reward="broken",
        as_a_script=True,
    )
    assert result.returncode != 0
    assert not metrics
    assert re.search(
        r"The run failed with status 1:\n"
        r".*Rollouts of train step 1 keep failing\. The cause: .*ZeroDivisionError",
        result.stdout,
        re.DOTALL,
    )


def test_tool_calls_are_masked_and_ctrl_c_ends_the_job(run, cortex_server, tmp_path):
    tools = [
        "enable=true",
        "max_assistant_turns=2",
        "format=always",
        f"function_tool_path={HERE / 'users_tool.py'}",
    ]
    _, metrics = run(
        *(*on(cortex_server), "data.max_response_length=160", "trainer.val_before_train=false"),
        *(f"actor_rollout_ref.rollout.multi_turn.{key}" for key in tools),
        "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent",
        f"trainer.checkpoint_callback_class={users_code.__name__}.NextEstimator",
        meanwhile=ending_the_driver(
            signal.SIGINT, cortex_server, once=tmp_path / "run/global_step_2/data.pt"
        ),
    )
    assert metrics[1]["actor/grad_norm"] > 0
    assert metrics[1]["training/rollout_probs_diff_max"] < 1e-4
    rows = pickle.loads((tmp_path / "run/global_step_1/rows.pickle").read_bytes())
    observed = [
        ids[-len(mask) :][mask == 0]
        for ids, mask in zip(rows["input_ids"], rows["response_mask"], strict=True)
    ]
    assert {tiny_tokenizer().decode(ids).strip() for ids in observed if len(ids)} == {"t:42\na:"}


def expected_advantages(name, rows, model, config):
    """verl's estimator, on inputs that come from the naive reference."""
    rewards, mask = (pad_sequence(rows[key], batch_first=True) for key in ("rm_scores", "response_mask"))
    inputs = {
        "token_level_rewards": rewards,
        "response_mask": mask,
        "index": np.array(rows["uid"]),
        "config": config,
    }
    if name == "gdpo":
        parts = {
            key: [each["reward_extra_info"][key] for each in rows["extra_fields"]]
            for key in ("vowels", "length")
        }
        inputs |= {"non_tensor_batch": parts, "batch": {"prompts": mask[:, :0], "attention_mask": mask}}
    elif name == "remax":
        replies = [
            model.generate(ids[None], max_new_tokens=12, eos_token_id=EOS)[0, len(ids) :]
            for ids in rows["prompts"]
        ]
        texts = tiny_tokenizer().batch_decode(replies, skip_special_tokens=True)
        inputs["reward_baselines"] = torch.tensor([users_code.vowels(text)["score"] for text in texts])
    elif name.endswith("token_baseline"):
        pairs = [
            (ids.tolist(), len(own))
            for ids, own in zip(rows["input_ids"], rows["response_mask"], strict=True)
        ]
        columns = {
            "old_log_probs": [reference.logprobs(model, ids, 0.7)[-length:] for ids, length in pairs],
            "sum_pi_squared": [
                reference.distributions(model, ids, 0.7).exp().square().sum(-1)[-length - 1 : -1]
                for ids, length in pairs
            ],
        }
        inputs |= {key: pad_sequence(column, batch_first=True) for key, column in columns.items()}
    return ADV_ESTIMATOR_REGISTRY[name](**inputs)[0] * mask


@pytest.fixture(scope="module")
def old_command(tiny_model, tmp_path_factory):
    """A command for arctic-platform, with LoRA on Ray, that takes each step with another estimator."""
    folder = tmp_path_factory.mktemp("old_command")
    result, metrics = launcher_in(folder, tiny_model)(
        *("remote_backend=arctic", "trainer.remote_backend=arctic", "trainer.use_legacy_worker_impl=disable"),
        *("remote_backend.comms.protocol=ray", "remote_backend.train.zorro_train.enable=true", GDPO_PARTS),
        *(
            "+actor_rollout_ref.model.override_config.attn_implementation=flash_attention_2",
            "hydra.searchpath=[file:///gone]",
        ),
        *(
            "actor_rollout_ref.model.lora_rank=4",
            "remote_backend.merge_lora=true",
            "actor_rollout_ref.rollout.temperature=0.7",
        ),
        "actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]",
        *(
            f"trainer.total_training_steps={len(users_code.ESTIMATORS)}",
            "trainer.max_actor_ckpt_to_keep=null",
        ),
        f"trainer.checkpoint_callback_class={users_code.__name__}.NextEstimator",
        **OLD_MODULE,
    )
    assert result.returncode == 0
    return SimpleNamespace(folder=folder, output=result.stdout, metrics=metrics)


def test_an_arctic_platform_command_is_told_what_is_old(old_command):
    assert "register is deprecated" in old_command.output
    assert "no effect: remote_backend.train.zorro_train.enable" in old_command.output


def test_the_kl_of_a_lora_run_starts_at_zero_and_grows(old_command):
    assert old_command.metrics[1]["actor/kl_loss"] == pytest.approx(0, abs=1e-7)
    assert old_command.metrics[5]["actor/kl_loss"] > 1e-6


def test_every_estimator_without_a_critic_is_tried():
    assert set(users_code.ESTIMATORS) == ADV_ESTIMATOR_REGISTRY.keys() - {"gae"}


@pytest.mark.parametrize(("step", "name"), list(enumerate(users_code.ESTIMATORS, 1))[1:])
@torch.no_grad()
def test_an_estimator_gets_the_inputs_of_the_naive_reference(step, name, old_command, verl_config):
    model = reference.load(old_command.folder / f"run/global_step_{step - 1}/actor/huggingface")
    rows = pickle.loads((old_command.folder / f"run/global_step_{step}/rows.pickle").read_bytes())
    found = pad_sequence(rows["advantages"], batch_first=True)
    expected = expected_advantages(name, rows, model, verl_config(GDPO_PARTS).algorithm)
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-4)
    assert old_command.metrics[step]["actor/grad_norm"] > 0


@pytest.mark.skipif(not CHECKOUT, reason="VERL_CHECKOUT is not set")
def test_verls_own_remote_backend_trainer_gives_the_same_weights(run, cortex_server, tmp_path):
    common = "trainer.total_training_steps=2", "actor_rollout_ref.model.lora_rank=4"
    for name, checkout in (("released", False), ("checkout", True)):
        result, _ = run(*common, f"trainer.default_local_dir={name}", checkout=checkout)
        assert result.returncode == 0
        assert ("'arctic_plugins.verl.trainer'" in result.stdout) == checkout
    final = [
        load_file(*(tmp_path / name).glob("global_step_2/actor/model-*")) for name in ("released", "checkout")
    ]
    torch.testing.assert_close(*final, atol=2e-5, rtol=0)

    # Without our primary config, verl's trainer runs as it is and finds us in its registry.
    small = [
        *("actor_rollout_ref.rollout.name=arctic", "actor_rollout_ref.rollout.tensor_model_parallel_size=1"),
        *(
            "actor_rollout_ref.actor.use_dynamic_bsz=true",
            "trainer.n_gpus_per_node=1",
            "reward.num_workers=1",
        ),
        *("actor_rollout_ref.rollout.agent.num_workers=1", "data.dataloader_num_workers=0"),
        *("transfer_queue.backend.SimpleStorage.num_data_storage_units=1", "ray_kwargs.ray_init.num_cpus=6"),
        "trainer.total_training_steps=2",
    ]
    result, metrics = run("remote_backend=arctic", *on(cortex_server), *small, checkout=True, **OLD_MODULE)
    assert result.returncode == 0
    assert metrics[2]["actor/grad_norm"] > 0
    assert not cortex_server.board.active
