"""Trains `skyrl/arithmetic` with real vLLM as its sampler, and compares its log-probs with the trainer's.

The newest vLLM cannot be installed beside SkyRL, so it runs behind `arctic-rl serve`, in the environment
that `make vllm` builds. Arguments are overrides of the recipe.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import HERE, MODEL, SKYRL_PYTHON, Targets

STEPS = 12
OPTIONS = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 29}
LARGEST_GAP = "policy/minibatch_rollout_logprobs_abs_diff_max"


def train(folder: Path, url: str) -> list[dict]:
    settings = [f"remote_backend.url={url}", "remote_backend.dtype=float32"]
    settings += [f"trainer.{key}={STEPS}" for key in ("max_training_steps", "eval_interval")]
    settings += ["trainer.ckpt_interval=-1", *sys.argv[1:]]
    command = [Path(SKYRL_PYTHON).with_name("arctic-rl"), "run", "--run-dir", "run", "skyrl/arithmetic"]
    subprocess.run([*command, *settings], cwd=folder, check=True)
    return [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    serve = [HERE.parent / ".venv-vllm" / "bin" / "arctic-rl", "serve", "--port", "0", "--model", MODEL]
    serve += ["--sampler", "vllm", "--sampler-options", json.dumps(OPTIONS)]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, cwd=folder, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            records = train(Path(folder), server.stdout.readline().split()[-1])
        finally:
            server.terminate()
    # Each batch trains in one step, so the trainer scores it with the weights that were just synced.
    gaps = [each["framework"][LARGEST_GAP] for each in records if each["reward"] is not None]
    before, *_, after = (each["held_out_reward"] for each in records if each["held_out_reward"] is not None)
    print("Largest log-prob gap of each step:", *(f"{gap:.1e}" for gap in gaps))
    targets = Targets()
    targets.at_most("largest gap, in millionths", 1e6 * max(gaps), 100)
    targets.at_least("gain in held-out reward", after - before, 0.3)
    targets.exit()


if __name__ == "__main__":
    main()
