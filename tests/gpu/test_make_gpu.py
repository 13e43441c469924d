"""`make gpu`, rehearsed on the CPU."""

import os
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_rehearsal_checks_parity_and_times_every_contender(tmp_path):
    arguments = "--tiny --parity sinks --minutes 20 --peak-tflops 1"
    done = subprocess.run(
        ["make", "gpu", f"PYTHON={sys.executable}", f"ARGS={arguments}"],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "MAKEFLAGS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(re.findall(r"sinks, (\w+): ok", done.stdout)) == ["bfloat16", "float32"]
    timed = re.findall(r"^  ([a-z ]+?) {2,}\d.*?(%?) +\d+$", done.stdout, re.MULTILINE)
    assert timed == [("ours", "%"), ("transformers", "%")] * 2 + [("continuous batching", "")]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("task", "seconds", "reason"),
    [
        (("math:sqrt", -1), 60, "ValueError"),
        (("os:_exit", 1), 60, "died"),
        (("time:sleep", 600), 0.1, "stopped"),
        (("os:getpid",), 0, "no time"),
    ],
)
def test_a_task_that_fails_or_overruns_does_not_lose_the_next(monkeypatch, task, seconds, reason):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_worker import TaskError, Worker

    with closing(Worker("os:getpid")) as worker:
        with pytest.raises(TaskError, match=reason):
            worker.run(*task, deadline=time.monotonic() + seconds)
        assert worker.run("math:sqrt", 9, deadline=time.monotonic() + 60) == 3
