"""Whole runs of SkyRL's own loop and generator."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from arctic_core import ArcticRLClient, ConfigError, UnsupportedError
from arctic_core.cli.recipes import load_recipe
from tests.support import reference
from tests.support.tiny_models import EOS

TWO_TURNS = ("generator.max_turns=2", "generator.max_input_length=64")
LORA = ("trainer.policy.model.lora.rank=4", "trainer.policy.optimizer_config.lr=3e-2")


def on(server):
    return "remote_backend.backend=cortex", f"remote_backend.cortex.cortex_base_url={server.url}"


def weights(folder):
    (file,) = folder.glob("policy/model*.safetensors")
    return load_file(file)


@pytest.mark.parametrize(
    "changes",
    [
        TWO_TURNS,
        (*TWO_TURNS, "generator.step_wise_trajectories=true", "generator.max_input_length=99"),
        ("generator.batched=true", "generator.sampling_params.temperature=0.7"),
        ("trainer.algorithm.policy_loss_type=squared_ratio", "trainer.algorithm.use_entropy_loss=true"),
        (
            "trainer.algorithm.policy_loss_type=regular",
            "trainer.algorithm.off_policy_correction.tis_ratio_type=token",
        ),
    ],
    ids=lambda changes: changes[-1],
)
def test_the_trainer_gets_the_tokens_and_log_probs_that_the_sampler_drew(changes, train, tiny_model):
    logs, (batch, _) = train(*changes)
    assert all(logs[step]["policy/grad_norm"] > 0 for step in (1, 2))
    assert (batch["loss_mask"] != batch["response_mask"]).any() == (changes[:2] == TWO_TURNS)
    model, temperature = reference.load(tiny_model()), 0.7 if "generator.batched=true" in changes else 1
    for row, real in enumerate(batch["attention_mask"].bool()):
        # SkyRL bans EOS at a turn's first token, which changes that token's log-prob.
        drawn = batch["loss_mask"][row].bool()
        chosen = (drawn[1:] & drawn[:-1]).nonzero()[:, 0] + 1 - len(drawn)
        expected = reference.logprobs(model, batch["sequences"][row][real].tolist(), temperature)
        torch.testing.assert_close(
            batch["rollout_logprobs"][row][chosen], expected[chosen], atol=1e-4, rtol=0
        )


def test_the_last_eos_keeps_its_log_prob_and_an_added_one_is_masked(train, tiny_model):
    _, batches = train(
        *("generator.use_conversation_multi_turn=false", "generator.sampling_params.max_generate_length=60"),
        *("trainer.algorithm.policy_loss_type=regular", "generator.sampling_params.stop=[z]"),
    )
    batch = batches[0]
    ends_with_eos, trained = batch["sequences"][:, -1] == EOS, batch["loss_mask"][:, -1] > 0
    assert (ends_with_eos & trained).any()
    assert (ends_with_eos & ~trained).any()
    found, expected = (
        batch[name][ends_with_eos & trained, -1] for name in ("rollout_logprobs", "action_log_probs")
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(stop, train, tmp_path):
    """An epoch has two steps."""
    common = (
        *("trainer.epochs=3", "trainer.ckpt_interval=1", "trainer.eval_interval=2", *TWO_TURNS),
        *("trainer.policy_mini_batch_size=2", "trainer.update_epochs_per_batch=2"),
        *(
            "trainer.policy.optimizer_config.scheduler=cosine",
            "trainer.policy.optimizer_config.num_warmup_steps=2",
        ),
        *("trainer.algorithm.use_kl_loss=false", "trainer.algorithm.use_kl_in_reward=true"),
        *("trainer.algorithm.kl_ctrl.type=adaptive", "trainer.algorithm.kl_ctrl.horizon=10"),
        "generator.eval_sampling_params.max_generate_length=4",
    )
    logs, _ = train(*common)
    resume = "trainer.resume_mode=from_path", f"trainer.resume_path={tmp_path}/run/global_step_{stop}"
    resumed, _ = train(*common, *resume, f"trainer.ckpt_path={tmp_path}/second")
    assert sorted(resumed) == list(range(stop, 7))
    assert logs[1]["policy/policy_lr"] == pytest.approx(1e-3 * (0 + 0.5 + 1 + 0.995) / 4, rel=1e-3)
    final = [weights(tmp_path / name / "global_step_6") for name in ("run", "second")]
    torch.testing.assert_close(*final, atol=1e-5, rtol=0)


def test_the_gsm8k_recipe_gives_one_curve_and_weights_on_every_backend(
    train, overrides, cortex_server, quick_polls, tmp_path
):
    problems = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(8)]
    (data := tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))
    # A random model solves no problem.
    (reward := tmp_path / "reward.py").write_text("def reward(reply, answer): return reply.count('a') / 4")
    recipe = load_recipe("skyrl/gsm8k")
    common = recipe.framework.command(
        recipe.settings,
        overrides(
            *(f"data.train_data=[{data}]", f"task.reward={reward}", "trainer.max_prompt_length=200"),
            *("trainer.epochs=2", "trainer.policy_mini_batch_size=2", "trainer.hf_save_interval=4"),
        ),
    )[3:]
    local, remote = (
        train(
            *common,
            *place,
            f"trainer.ckpt_path={tmp_path / name}",
            f"trainer.export_path={tmp_path / name}/hf",
        )[0]
        for name, place in (("onprem", ()), ("cortex", on(cortex_server)))
    )
    assert sorted(local) == sorted(remote) == [1, 2, 3, 4]
    for step, logs in local.items():
        assert logs["policy/grad_norm"] > 0
        for name in ("policy/final_loss", "policy/grad_norm", "policy/policy_kl", "reward/avg_raw_reward"):
            assert remote[step][name] == pytest.approx(logs[name], rel=1e-3, abs=1e-5), (step, name)
    final = [weights(tmp_path / name / "hf/global_step_4") for name in ("onprem", "cortex")]
    torch.testing.assert_close(*final, atol=2e-5, rtol=0)


def test_the_command_resumes_in_a_new_process_on_cortex(
    train, overrides, cortex_server, quick_polls, tmp_path
):
    common = "trainer.epochs=2", "trainer.max_ckpts_to_keep=1", "trainer.hf_save_interval=4"
    train(*common, f"trainer.ckpt_path={tmp_path}/unbroken", f"trainer.export_path={tmp_path}/unbroken")
    before = set(cortex_server.board.jobs)
    train(*common, *on(cortex_server), "trainer.max_training_steps=1")
    command = [
        Path(sys.executable).with_name("arctic-rl"),
        "run",
        "--run-dir",
        tmp_path / "logs",
        "skyrl/gsm8k",
    ]
    recipes_own = (
        "trainer.policy.optimizer_config.lr=1e-3",
        "environment.env_class=vowels",
        "trainer.seed='42'",
    )
    entry_point = "trainer.override_entrypoint=tests.plugins.skyrl.environments"
    printed = subprocess.check_output(
        [*command, *overrides(*common, *on(cortex_server), *recipes_own, entry_point)],
        cwd=Path(__file__).parents[3],
        text=True,
    )
    assert "3 (resumed after step 1)" in printed
    final = [weights(tmp_path / name / "global_step_4") for name in ("unbroken", "exports")]
    torch.testing.assert_close(*final, atol=2e-5, rtol=0)
    jobs = set(cortex_server.board.jobs) - before
    assert sum(len(cortex_server.board.storage.checkpoints(job)) for job in jobs) == 1
    assert not cortex_server.board.active


@pytest.mark.parametrize("backend", ["onprem", "cortex"])
def test_lora_learns(backend, train, cortex_server, quick_polls, tmp_path):
    logs, _ = train(
        *(
            *LORA,
            "trainer.epochs=8",
            "trainer.hf_save_interval=16",
            "trainer.algorithm.grpo_norm_by_std=true",
        ),
        *(on(cortex_server) if backend == "cortex" else ["remote_backend.merge_lora=true"]),
    )
    assert logs[1]["policy/policy_kl"] == pytest.approx(0, abs=1e-6)
    assert logs[1]["reward/avg_raw_reward"] < 0.3
    assert logs[16]["reward/avg_raw_reward"] > 0.8
    export = tmp_path / "exports" / "global_step_16" / "policy"
    assert (export / "adapter_config.json").exists() if backend == "cortex" else reference.load(export)


def test_the_fully_async_trainer_runs_and_resumes(train, monkeypatch):
    asked, real = set(), ArcticRLClient.sync_weights
    monkeypatch.setattr(
        ArcticRLClient,
        "sync_weights",
        lambda self, in_flight: asked.add(in_flight) or real(self, in_flight=in_flight),
    )
    common = "trainer.fully_async.enabled=true", "trainer.fully_async.num_parallel_generation_workers=8"
    logs, _ = train(*common, "trainer.epochs=2")
    assert all(logs[step]["policy/grad_norm"] > 0 for step in (1, 2, 3, 4))
    assert sorted(train(*common, "trainer.epochs=3")[0]) == [5, 6]
    assert asked == {True}


def test_another_reference_model_and_attention_only_lora(train, tiny_model, tmp_path):
    logs, _ = train(
        f"trainer.ref.model.path={tiny_model('gpt2')}", *LORA, "trainer.policy.model.lora.train_mlp=false"
    )
    assert logs[1]["policy/policy_kl"] > 0.1
    assert all("self_attn" in name for name in weights(tmp_path / "run" / "global_step_2"))


def test_a_failed_reward_stops_the_run(train):
    with pytest.raises(ZeroDivisionError):
        train(failing_rows=[5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("trainer.mtp.enabled=true", "trainer.mtp.enabled=True"),
        ("trainer.policy.model.lora.dropout=0.1", "lora.dropout=0.1"),
        ("trainer.update_ref_every_epoch=true", "update_ref_every_epoch"),
        ("trainer.ckpt_path=s3://bucket/run", "use a folder"),
        ("trainer.policy.optimizer_config.scheduler=reduce_lr_on_plateau", "depends on more than the step"),
        ("trainer.algorithm.policy_loss_type=nope", "invalid policy_loss_type"),
        ("trainer.train_bach_size=4", "Did you mean 'train_batch_size'"),
        ("trainer.epochs=many", "valid integer"),
        ("trainer.train_batch_size=16", "has 8 prompts"),
        ("generator.sampling_params.additional_kwargs={bad_words: [x]}", "bad_words"),
        ("generator.inference_engine.engine_init_kwargs={quantization: fp8}", "quantization=fp8"),
        ("remote_backend.sampling_gpu=1", "Did you mean 'sampling_gpus'"),
        ("remote_backend.log_prob_gpus=0", "KL needs the reference model"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, message, train):
    with pytest.raises(ConfigError, match=message):
        train(change)


def test_cortex_refuses_an_entropy_bonus_before_a_job_exists(train, cortex_server):
    before = len(cortex_server.board.jobs)
    with pytest.raises(UnsupportedError, match="compute entropy"):
        train(*on(cortex_server), "trainer.algorithm.use_entropy_loss=true")
    assert len(cortex_server.board.jobs) == before


def test_another_skyrl_version_is_refused(monkeypatch):
    from arctic_plugins.skyrl import main

    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.6.1")
    with pytest.raises(SystemExit, match=r"skyrl 0\.6\.1 is installed.*0\.5\.x"):
        main()
