"""Runs `arctic-rl run ARGUMENTS`, and adds the peak memory of all its processes to the summary."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

SAMPLE_INTERVAL_S = 2


def shared_memory_bytes(root: psutil.Process) -> int:
    """Proportional set size, so that libraries mapped by several processes count once."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def main() -> int:
    command = [Path(sys.executable).with_name("arctic-rl"), "run", *sys.argv[1:]]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled", "RAY_ADDRESS": "local"}
    peak = 0
    with subprocess.Popen(command, env=os.environ | quiet) as run:
        while run.poll() is None:
            peak = max(peak, shared_memory_bytes(psutil.Process(run.pid)))
            with suppress(subprocess.TimeoutExpired):
                run.wait(SAMPLE_INTERVAL_S)
    print(f"Peak memory:      {peak / 2**30:.1f} GiB")
    return run.returncode


if __name__ == "__main__":
    sys.exit(main())
