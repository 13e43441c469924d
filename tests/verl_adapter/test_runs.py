"""Whole runs of unmodified verl, through `arctic-rl run`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.processes import wait_until

REWARD = """
def compute_score(solution_str, **_):
    return sum(letter in "aeiou" for letter in solution_str) / 10
"""
FAILING_REWARD = """
def compute_score(extra_info, **_):
    return 1 / (extra_info["index"] % 2)
"""


@pytest.fixture
def run(tiny_model, tmp_path):
    problems = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(20)]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))

    def launch(*overrides, reward=REWARD, meanwhile=lambda process: None):
        (tmp_path / "reward.py").write_text(reward)
        settings = [
            f"actor_rollout_ref.model.path={tiny_model()}",
            f"reward.custom_reward_function.path={tmp_path / 'reward.py'}",
            *("data.train_files=problems.jsonl", "data.val_files=problems.jsonl", "data.val_max_samples=4"),
            *("data.train_batch_size=4", "data.max_response_length=12", "actor_rollout_ref.rollout.n=4"),
            *("trainer.logger=[console,file]", "trainer.test_freq=2", "trainer.save_freq=2"),
            "actor_rollout_ref.actor.optim.lr=1e-3",
        ]
        command = [Path(sys.executable).with_name("arctic-rl"), "run", "verl/gsm8k", *settings, *overrides]
        log, metrics = tmp_path / "log.txt", tmp_path / "metrics.jsonl"
        metrics.write_text("")
        options = {"cwd": tmp_path, "env": os.environ | {"VERL_FILE_LOGGER_PATH": str(metrics)}}
        with (
            log.open("w") as output,
            subprocess.Popen(command, stdout=output, stderr=output, **options) as process,
        ):
            try:
                meanwhile(process)
                process.wait(400)
            finally:
                process.terminate()
        result = subprocess.CompletedProcess(command, process.returncode, log.read_text())
        print(result.stdout[-6000:])
        return result, {row["step"]: row["data"] for row in map(json.loads, metrics.read_text().splitlines())}

    return launch


def weights(folder):
    (file,) = (folder / "actor").glob("model-*.safetensors")
    return load_file(file)


def test_grpo_with_kl_mini_batches_epochs_validation_save_and_resume(run, tmp_path):
    common = [
        "trainer.total_training_steps=4",
        "actor_rollout_ref.actor.ppo_mini_batch_size=2",
        "actor_rollout_ref.actor.ppo_epochs=2",
        "actor_rollout_ref.rollout.temperature=0.7",
        # What a recipe for verl's own engines would have:
        *("actor_rollout_ref.rollout.name=vllm", "trainer.n_gpus_per_node=8"),
    ]
    result, metrics = run(*common, "trainer.default_local_dir=first")
    assert result.returncode == 0
    assert sorted(metrics) == [0, 1, 2, 3, 4]
    for step in (1, 2, 3, 4):
        assert metrics[step]["actor/grad_norm"] > 0
        assert metrics[step]["actor/kl_loss"] > 0
        assert metrics[step]["training/rollout_probs_diff_max"] < 1e-4
        assert metrics[step]["training/off_policy/trajectory_staleness/max"] == 0
    rewards = [metrics[step]["val-core/problems/acc/mean@1"] for step in (0, 4)]
    ending = result.stdout[result.stdout.rindex("Steps trained") :]
    assert re.fullmatch(
        r"Steps trained: +4\nHeld-out reward: +{:.3f} -> {:.3f}\n".format(*rewards)
        + rf"Training time: +\d+ s\nCheckpoint: +{tmp_path}/first/global_step_4\nTotal time: +\d+ s\n",
        ending,
    )

    result, resumed = run(
        *common,
        *("trainer.resume_mode=resume_path", "trainer.resume_from_path=first/global_step_2"),
        *("trainer.default_local_dir=second", "remote_backend.comm_protocol=ray"),
    )
    assert result.returncode == 0
    assert sorted(resumed) == [2, 3, 4]
    assert "2 (resumed after step 2)" in result.stdout
    # Known fault 22: the first rollout after a resume comes from the restored weights.
    assert resumed[3]["training/rollout_probs_diff_max"] < 1e-4
    assert resumed[3]["critic/score/mean"] == pytest.approx(metrics[3]["critic/score/mean"])
    final = [weights(tmp_path / name / "global_step_4") for name in ("first", "second")]
    torch.testing.assert_close(*final, atol=2e-5, rtol=0)


def test_failed_rollouts_stop_the_run(run):
    result, metrics = run("trainer.val_before_train=false", "data.shuffle=false", reward=FAILING_REWARD)
    assert result.returncode != 0
    assert not metrics
    assert "Rollouts failed for 2 train prompts at step 1" in result.stdout
    assert "ZeroDivisionError" in result.stdout


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_one_key_moves_a_run_to_cortex_and_its_job_ends_with_the_driver(ending, run, cortex_server, tmp_path):
    def end_the_driver(launcher):
        trained = tmp_path / "run" / "global_step_4" / "data.pt"
        wait_until(lambda: trained.exists() or launcher.poll() is not None, timeout_s=300)
        (job,) = cortex_server.board.active
        (driver,) = psutil.Process(launcher.pid).children()
        driver.send_signal(ending)
        wait_until(lambda: job.status == "cancelled", timeout_s=15)

    _, metrics = run(
        *("remote_backend.backend=cortex", f"remote_backend.cortex.cortex_base_url={cortex_server.url}"),
        *("trainer.default_local_dir=run", "trainer.max_actor_ckpt_to_keep=1"),
        meanwhile=end_the_driver,
    )
    for step in (1, 2, 3):
        assert metrics[step]["actor/grad_norm"] > 0
        assert metrics[step]["training/rollout_probs_diff_max"] < 1e-4
