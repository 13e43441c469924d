"""Launches unmodified verl on a tiny model."""

import json
import os
import subprocess
import sys
from pathlib import Path

from arctic_core.cli.recipes import load_recipe
from tests.plugins.verl import users_code

HERE = Path(__file__).parent
CHECKOUT = os.environ.get("VERL_CHECKOUT")
OLD_MODULE = {"VERL_USE_EXTERNAL_MODULES": "arctic_platform.integrations.verl.register"}


def launcher_in(tmp_path, tiny_model, num_problems=8):
    problems = [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(num_problems)]
    (tmp_path / "problems.jsonl").write_text("\n".join(map(json.dumps, problems)))

    def launch(*overrides, reward="vowels", as_a_script=False, meanwhile=lambda process: None, **variables):
        settings = [
            f"actor_rollout_ref.model.path={tiny_model()}",
            f"reward.custom_reward_function.path={users_code.__file__}",
            f"reward.custom_reward_function.name={reward}",
            *("data.train_files=problems.jsonl", "data.val_files=problems.jsonl", "data.val_max_samples=4"),
            *("data.train_batch_size=4", "data.max_response_length=12", "actor_rollout_ref.rollout.n=4"),
            *("trainer.logger=[console,file]", "trainer.test_freq=5", "trainer.save_freq=1"),
            *("actor_rollout_ref.actor.optim.lr=1e-3", "trainer.default_local_dir=run", *overrides),
        ]
        command = [Path(sys.executable).with_name("arctic-rl"), "run", "--verbose", "verl/gsm8k", *settings]
        if as_a_script or OLD_MODULE.items() <= variables.items():
            recipe = load_recipe("verl/gsm8k")
            stock = recipe.framework.command(recipe.settings, settings)
            del stock[3:5]  # --config-name arctic_ppo
            command = (
                [*command[:3], "--", "uv", "run", "--frozen", "python3", *stock[1:]] if as_a_script else stock
            )
        log, metrics = tmp_path / "log.txt", tmp_path / "metrics.jsonl"
        metrics.write_text("")
        path = os.pathsep.join(
            [str(HERE.parents[2]), *([CHECKOUT] if variables.pop("checkout", False) else [])]
        )
        variables |= {"VERL_FILE_LOGGER_PATH": str(metrics), "PYTHONPATH": path}
        with (
            log.open("w") as output,
            subprocess.Popen(
                command, stdout=output, stderr=output, cwd=tmp_path, env=os.environ | variables
            ) as process,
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
