"""Our Cortex client beside cortex-training and arctic-platform, on loopback. Needs `make peers` and Linux."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

os.environ.update(CORTEX_TRAINING_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", NO_PROXY="127.0.0.1")

HERE = Path(__file__).parent
PEERS = ("sdk", "arctic")
DURATIONS = ("0.005", "0.07", "0.2", "0.75", "2")
missed = []


def measure(who: str, *arguments: Any) -> dict[str, Any]:
    python = sys.executable if who == "ours" else HERE.parent / ".venv-peers" / "bin" / "python"
    command = [python, HERE / "cortex_contender.py", who, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def measure_all(*arguments: Any) -> dict[str, Any]:
    return {who: measure(who, *arguments) for who in ("ours", *PEERS)}


def report(
    name: str, values: dict[str, float], *, ratio: float | None = None, under: float | None = None
) -> None:
    cells = "".join(f"{values[who]:12.4g}" if who in values else f"{'-':>12}" for who in ("ours", *PEERS))
    lead = min(values[who] for who in PEERS) / values["ours"] if ratio else None
    met = (lead is None or lead >= ratio) and (under is None or values["ours"] <= under)
    goal = f"{lead:.1f}x, wanted {ratio}x" if ratio else f"wanted at most {under}" if under else ""
    print(f"{name:44}{cells}  {goal}{'' if met else '  MISSED'}", flush=True)
    missed.extend([] if met else [name])


def pick(results: dict[str, Any], *keys: str) -> dict[str, float]:
    return pick({who: result[keys[0]] for who, result in results.items()}, *keys[1:]) if keys else results


@contextmanager
def server(mode: str) -> Iterator[tuple[str, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, HERE / "timed_server.py", folder, mode]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as process:
            try:
                yield process.stdout.readline().strip(), Path(folder, "model")
            finally:
                process.terminate()


def main() -> None:
    print(f"{'':44}{'ours':>12}{'sdk':>12}{'arctic':>12}")
    for size, ratio in ((64, 3), (512, 6)):
        results = measure_all("codec", size)
        report(f"encode and chunk {size} MiB, CPU s", pick(results, "encode_s"), ratio=ratio)
        report("  extra memory, x the payload", pick(results, "extra"), under=0.3)
        report(f"decode {size} MiB, CPU s", pick(results, "decode_s"), ratio=2)
    rounds = [measure_all("imports") for _ in range(5)]
    medians = {
        who: sorted((each[who] for each in rounds), key=lambda result: result["s"])[2] for who in rounds[0]
    }
    report("import, s", pick(medians, "s"), ratio=4)
    report("import, MiB", pick(medians, "mib"), under=100)

    with server("cortex") as address:
        results = measure_all("ops", *address, *DURATIONS)
        padded = measure("ours", "upload", *address)
    for duration in DURATIONS:
        report(f"added to a {duration} s op, plain API, s", pick(results, duration, "added_s"), ratio=4)
        report("  polls a second", pick(results, duration, "polls_per_s"), under=10)
    report("requests for 512 generate calls", pick(results, "generate_requests"), under=40)
    with server("own") as address:
        results = {"ours": measure("ours", "ops", *address, *DURATIONS)}
        ragged = measure("ours", "upload", *address)
    for duration in DURATIONS:
        report(f"added to a {duration} s op, own server, s", pick(results, duration, "added_s"), under=0.01)
    report(f"a batch of {ragged['tokens']} tokens, plain API, MB", {"ours": padded["mb"]})
    report("  to our own server, MB", {"ours": ragged["mb"]}, under=2)
    raise SystemExit(f"Missed: {missed}" if missed else 0)


if __name__ == "__main__":
    main()
