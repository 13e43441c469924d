"""How much of a step of `verl/gsm8k` is spent outside the engine: in verl, the adapter and the transport.

Arguments are overrides of the recipe. verl imports this file as its checkpoint callback, in the process
that holds the engine.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import HERE, Targets
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

from arctic_core.adapter_kit import StepReport
from arctic_core.engine.sampler import Sampler
from arctic_core.engine.scorer import Scorer
from arctic_core.engine.trainer import Trainer

ENGINE_WORK = {Sampler: ("tick", "load_weights"), Scorer: ("forward",), Trainer: ("forward_backward", "step")}


class Timer(CheckpointCallback):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._busy_s, publish = 0.0, StepReport.publish
        for kind, names in ENGINE_WORK.items():
            for name in names:
                setattr(kind, name, self._timed(getattr(kind, name)))
        StepReport.publish = lambda report, _: publish(report, {"busy_s": self._busy_s, "at": time.time()})

    def _timed(self, method: Any) -> Any:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            try:
                return method(*arguments, **keywords)
            finally:
                self._busy_s += time.perf_counter() - started

        return timed


def main() -> None:
    settings = ["total_training_steps=2", "val_before_train=false", "test_freq=-1", "save_freq=-1"]
    settings += ["checkpoint_callback_class=engine_share.Timer", "resume_mode=disable"]
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("arctic-rl"), "run", "--run-dir", folder, "verl/gsm8k"]
        command += [*(f"trainer.{each}" for each in settings), *sys.argv[1:]]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(HERE)}, check=True)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    first, last = (json.loads(line)["framework"] for line in lines[-2:])
    step_s, busy_s = (last[key] - first[key] for key in ("at", "busy_s"))
    print(f"The last step took {step_s:.1f} s, and the engine worked for {busy_s:.1f} s of it.")
    (targets := Targets()).at_most("per cent outside the engine", 100 * (1 - busy_s / step_s), 5)
    targets.exit()


if __name__ == "__main__":
    main()
