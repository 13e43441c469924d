"""SkyRL's own `integrations/arctic_rl`, unedited, from the checkout that `SKYRL_CHECKOUT` names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

CHECKOUT = os.environ.get("SKYRL_CHECKOUT")
pytestmark = pytest.mark.skipif(not CHECKOUT, reason="SKYRL_CHECKOUT is not set")

# Its reward processes know only skyrl-gym's own environments and those that they import.
SITE_CUSTOMIZE = """
import skyrl_gym
skyrl_gym.register("vowels_by_name", "tests.plugins.skyrl.environments:Vowels")
"""


@pytest.fixture
def run(overrides, tmp_path):
    (tmp_path / "path").mkdir()
    (tmp_path / "path" / "integrations").symlink_to(Path(CHECKOUT).absolute() / "integrations")
    (tmp_path / "path" / "sitecustomize.py").write_text(SITE_CUSTOMIZE)

    def launch(*changes, failing_rows=(), **variables):
        arguments = overrides("data.dataloader.num_workers=0", *changes, failing_rows=failing_rows)
        data = tmp_path / f"rows{len(failing_rows)}.jsonl"
        data.write_text(data.read_text().replace(json.dumps("vowels"), json.dumps("vowels_by_name")))
        path = os.pathsep.join([str(tmp_path / "path"), str(Path(__file__).parents[3])])
        entry_point = "trainer.override_entrypoint=integrations.arctic_rl.entrypoint"
        result = subprocess.run(
            [sys.executable, "-m", "skyrl.train.entrypoints.main_base", entry_point, *arguments],
            env=os.environ | {"PYTHONPATH": path, "ARCTIC_RL_SCORING_WORKERS": "1"} | variables,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(result.stdout[-5000:])
        return result

    return launch


@pytest.mark.parametrize("backend", ["onprem", "cortex"])
def test_it_trains_resumes_and_exports(backend, run, cortex_server, tiny_model, tmp_path):
    variables = (
        {"ARCTIC_RL_BACKEND": "cortex", "CORTEX_BASE_URL": cortex_server.url} if backend == "cortex" else {}
    )
    common = [
        *("trainer.ckpt_interval=1", "trainer.hf_save_interval=2", "trainer.policy_mini_batch_size=2"),
        "generator.sampling_params.temperature=0.7",
        f"trainer.placement.policy_num_gpus_per_node={2 if variables else 1}",
        f"trainer.placement.ref_num_gpus_per_node={2 if variables else 1}",
        *("trainer.placement.colocate_all=false", f"trainer.arctic_rl.colocate={not variables}"),
    ]
    jobs_before = len(cortex_server.board.jobs)
    unbroken = run(*common, **variables)
    assert unbroken.returncode == 0
    assert "policy/policy_kl" in unbroken.stdout
    resume = "trainer.resume_mode=from_path", f"trainer.resume_path={tmp_path}/run/global_step_1"
    assert run(*common, *resume, f"trainer.export_path={tmp_path}/second", **variables).returncode == 0
    assert len(cortex_server.board.jobs) - jobs_before == (2 if variables else 0)
    assert not cortex_server.board.active

    first, second = (
        load_file(tmp_path / name / "global_step_2/policy/model.safetensors")
        for name in ("exports", "second")
    )
    torch.testing.assert_close(first, second, atol=2e-5, rtol=0)
    assert not first["lm_head.weight"].allclose(
        load_file(f"{tiny_model()}/model.safetensors")["lm_head.weight"]
    )


def test_a_setting_that_its_generator_drops_points_to_our_entry_point(run):
    result = run("generator.max_turns=2")
    assert result.returncode != 0
    assert (
        "drops generator.max_turns=2 (use 1). trainer.override_entrypoint=arctic_plugins.skyrl"
        in result.stdout
    )


def test_a_failed_reward_is_not_a_zero(run):
    result = run(failing_rows=range(1, 8))
    assert result.returncode != 0
    assert "rewards failed, the first with ZeroDivisionError" in result.stdout
