"""The few lines that end a run."""

import os
from pathlib import Path

from arctic_core.settings import Settings

# Set by `arctic-rl run`, so that it can print the summary after the framework's last log line.
SUMMARY_FILE_VARIABLE = "ARCTIC_RL_SUMMARY_FILE"


class RunSummary(Settings):
    first_step: int
    last_step: int
    duration_s: float
    reward_before: float | None
    reward_after: float | None
    checkpoint: str | None

    def __str__(self) -> str:
        before, after = (
            "not measured" if reward is None else f"{reward:.3f}"
            for reward in (self.reward_before, self.reward_after)
        )
        resumed = f" (resumed after step {self.first_step})" if self.first_step else ""
        return (
            f"Steps trained:    {self.last_step - self.first_step}{resumed}\n"
            f"Held-out reward:  {before} -> {after}\n"
            f"Training time:    {self.duration_s:.0f} s\n"
            f"Checkpoint:       {self.checkpoint or 'none saved'}"
        )

    def publish(self) -> None:
        """Hand the summary to the launcher if it is on this machine, and print it otherwise."""
        file = os.environ.get(SUMMARY_FILE_VARIABLE)
        if file and Path(file).parent.is_dir():
            Path(file).write_text(str(self), encoding="utf-8")
        else:
            print(self, flush=True)
