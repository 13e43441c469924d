"""Whole runs of unmodified verl, through `arctic-rl run`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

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

    def launch(*overrides, reward=REWARD):
        (tmp_path / "reward.py").write_text(reward)
        settings = [
            f"actor_rollout_ref.model.path={tiny_model()}",
            f"reward.custom_reward_function.path={tmp_path / 'reward.py'}",
            *("data.train_files=problems.jsonl", "data.val_files=problems.jsonl", "data.val_max_samples=4"),
            *("data.train_batch_size=4", "data.max_response_length=12", "actor_rollout_ref.rollout.n=4"),
            *("trainer.logger=[console,file]", "trainer.test_freq=2", "trainer.save_freq=2"),
            "actor_rollout_ref.actor.optim.lr=1e-3",
        ]
        (tmp_path / "metrics.jsonl").unlink(missing_ok=True)
        result = subprocess.run(
            [Path(sys.executable).with_name("arctic-rl"), "run", "verl/gsm8k", *settings, *overrides],
            cwd=tmp_path,
            env=os.environ | {"VERL_FILE_LOGGER_PATH": str(tmp_path / "metrics.jsonl")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(result.stdout[-6000:])
        lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
        return result, {row["step"]: row["data"] for row in map(json.loads, lines)}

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
