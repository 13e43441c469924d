"""Runs the benchmarks beside their peers, prints ratios, and exits non-zero if a target is missed."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import workloads
from harness import HERE, MODEL, SKYRL_PYTHON, Contender, Measurement, Targets, race, report
from workloads import Requests, Rows, tokens

USUAL = (2, 300, 8, 32)
REMOTE = {"Ray": "ray", "HTTP": "http", "Cortex-only": "cortex"}
# Work is made for this many steps, which is more than any race takes.
NUM_STEPS = 11
# The cases that are scripts of their own.
SCRIPTS = (
    "ppo",
    "decoding",
    "long_prefix",
    "workers",
    "worker_memory",
    "large_model",
    "checksums",
    "cortex_client",
    "in_flight",
    "open_calls",
)

targets = Targets()
CASES: dict[str, Callable[[], None]] = {}


def case(function: Callable[[], None]) -> Callable[[], None]:
    CASES[function.__name__] = function
    return function


def heat(
    title: str, contenders: dict[str, Contender], rounds: int, warmup: int = 1
) -> dict[str, Measurement]:
    results = race(contenders, rounds, warmup)
    report(title, results)
    return results


def against_transformers(kind: str, title: str, work: Any, rounds: int = 2, **more: Contender) -> Any:
    contenders = {"ours": Contender(f"ours:{kind}", work), "transformers": Contender(f"peers:{kind}", work)}
    return heat(title, contenders | more, rounds)


def named(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _step(cpu: str, over_trl: float, over_transformers: float) -> None:
    work = workloads.grpo(USUAL, NUM_STEPS)
    title = f"GRPO step {cpu}, {named(USUAL)}"
    results = against_transformers("grpo", title, work, TRL=Contender("peers:trl", work))
    targets.ahead_of(results, "TRL", over_trl)
    targets.ahead_of(results, "transformers", over_transformers)
    targets.ahead_of(results, "transformers", 3, "sampling")


def _has_avx512() -> bool:
    import torch

    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@contextmanager
def _without_avx512() -> Iterator[None]:
    """For the contenders, which are started meanwhile."""
    limits = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    with patch.dict(os.environ, limits if _has_avx512() else {}):
        yield


@case
def step() -> None:
    if _has_avx512():
        _step("with AVX-512", 11, 7)
    with _without_avx512():
        _step("without AVX-512", 6.8, 4.5)


@case
def other_steps() -> None:
    for shape, model in (((8, 100, 1, 32), MODEL), ((4, 40, 2, 48), MODEL), ((2, 150, 4, 24), "gpt2")):
        work = workloads.grpo(shape, NUM_STEPS, model)
        results = against_transformers("grpo", f"GRPO step, {named(shape)}, {model}", work)
        for lap in ("sampling", "training"):
            targets.ahead_of(results, "transformers", 1, lap)
        if shape[2] == 1:
            _no_more_memory(results)


def _no_more_memory(results: dict[str, Measurement]) -> None:
    targets.at_most("our memory over theirs", results["ours"].peak_gib / results["transformers"].peak_gib, 1)


def _rows(model: str, build: Callable[[], list[tuple[list[int], int]]]) -> Rows:
    return Rows(model, [build() for _ in range(NUM_STEPS)])


@case
def long_prompt() -> None:
    work = _rows(MODEL, lambda: [(prompt + tokens(64), 64) for prompt in [tokens(1024)] * 16])
    results = against_transformers("training", "Training, 1 x 1,024 x 16 x 64", work, rounds=1)
    targets.ahead_of(results, "transformers", 7)
    _no_more_memory(results)


@case
def update() -> None:
    work = _rows(MODEL, lambda: [(prompt + tokens(32), 32) for prompt in [tokens(300), tokens(300)] * 8])
    verl = {"verl's FSDP engine": Contender("peers:verl_training", work)}
    results = against_transformers("training", f"The update alone, {named(USUAL)}", work, 1, **verl)
    targets.ahead_of(results, "verl's FSDP engine", 2)


@case
def other_training() -> None:
    def turns() -> list[tuple[list[int], int]]:
        return [(row[:end], 24) for row in (tokens(320) for _ in range(3)) for end in (128, 192, 256, 320)]

    with tempfile.TemporaryDirectory() as folder:
        small, wide = (workloads.small_model(Path(folder, str(size)), size) for size in (16_384, 151_936))
        works = {
            "no sharing, 6 rows of 40 to 540": _rows(
                MODEL, lambda: [(tokens(n), n - 16) for n in range(40, 541, 100)]
            ),
            "3 conversations, a row for each of 4 turns": _rows(MODEL, turns),
            "4,096 rows of 8, small model": _rows(small, lambda: [(tokens(8), 4) for _ in range(4096)]),
            "no sharing, 152k vocabulary": _rows(wide, lambda: [(tokens(256), 192) for _ in range(8)]),
        }
        for title, work in works.items():
            targets.ahead_of(against_transformers("training", f"Training, {title}", work), "transformers", 1)


@case
def ragged() -> None:
    def requests(longest: int) -> list[tuple[list[int], int]]:
        return [(tokens(32), int(count)) for count in np.linspace(8, longest, 64)]

    work = Requests(MODEL, [requests(16), requests(256), []])  # a short warm-up
    batching = {"continuous batching": Contender("peers:continuous_batching", work)}
    results = against_transformers("sampling", "Sampling 64 requests of 8 to 256 tokens", work, 1, **batching)
    targets.ahead_of(results, "transformers", 2)
    targets.ahead_of(results, "continuous batching", 1)


@case
def turns() -> None:
    steps = [[(tokens(200), 16) for _ in range(8)] for _ in range(NUM_STEPS)]
    work = Requests(MODEL, steps, turns=4, observation=tuple(tokens(24)))
    again = {"ours, prefilling again": Contender("ours:sampling", work, {"forgets": True})}
    results = against_transformers("sampling", "Four turns, 8 x 200 x (16 + 24 observed)", work, 1, **again)
    targets.ahead_of(results, "ours, prefilling again", 2)


def _near_in_process(title: str, contenders: dict[str, Contender], names: tuple[str, ...]) -> Any:
    results = heat(title, contenders, rounds=8, warmup=2)
    for name in names:
        targets.at_most(
            f"{name} over in-process", results[name].seconds() / results["in-process"].seconds(), 1.1
        )
    return results


@case
def interfaces() -> None:
    work = workloads.grpo(USUAL, NUM_STEPS)
    local = {"in-process": Contender("ours:grpo", work)}
    ray, http, cortex = ({name: Contender("ours:grpo", work, {"via": via})} for name, via in REMOTE.items())
    _near_in_process("The step over Ray and HTTP", local | ray | http, ("Ray", "HTTP"))
    legacy = {"arctic_platform.rl": Contender("ours:legacy", work)}
    _near_in_process("The step on Cortex's API and the old names", local | cortex | legacy, ())


@case
def tinker() -> None:
    work = workloads.grpo(USUAL, NUM_STEPS)
    contenders = {
        "in-process": Contender("ours:grpo", work, {"lora": {"rank": 16}}),
        "Tinker": Contender("ours:tinker", work, {"rank": 16}, SKYRL_PYTHON),
    }
    _near_in_process("The step with LoRA", contenders, ())


@case
def frameworks() -> None:
    # The chat template makes up the 300 tokens.
    work = workloads.grpo((2, 270, 8, 32), NUM_STEPS)
    for name, python, module in (
        ("verl", sys.executable, "verl.trainer.ppo.v1"),
        ("SkyRL", SKYRL_PYTHON, "skyrl.train.entrypoints.main_base"),
    ):
        contenders = {
            "in-process": Contender("ours:grpo", work, {"as_chat": True}),
            name: Contender(f"frameworks:{name.lower()}", work, python=python),
            "imports and model": Contender(
                "frameworks:imports_and_model", work, {"modules": [module]}, python
            ),
        }
        results = _near_in_process(f"The step through {name}", contenders, (name,))
        # Its clock starts at the first rewards, by when it has sampled once.
        launch_s = results[name].startup_s - results["in-process"].seconds("sampling")
        extra_s = launch_s - results["imports and model"].startup_s
        if name == "verl":  # mostly verl's own chain of processes
            print(f"  seconds of launch over those: {extra_s:.2f}")
        else:
            targets.at_most("seconds of launch over those", extra_s, 15)


@case
def ops() -> None:
    work = workloads.grpo((1, 16, 2, 8), NUM_STEPS)
    contenders = {"in-process": Contender("ours:every_op", work)}
    contenders |= {name: Contender("ours:every_op", work, {"via": via}) for name, via in REMOTE.items()}
    heat("Every op, 1 x 16 x 2 x 8", contenders | {"transformers": Contender("peers:every_op", work)}, 3)


@case
def tenfold() -> None:
    usual = (1, 300, 8, 32)
    shapes = [(10, 300, 8, 32), (1, 3000, 8, 32), (1, 300, 8, 320)]
    for shape in shapes:
        contenders = {named(each): Contender("ours:grpo", workloads.grpo(each, 3)) for each in (usual, shape)}
        small, large = heat("Ten times the size", contenders, rounds=1).values()
        targets.at_most("time", large.seconds() / small.seconds(), 10)
        targets.at_most("memory", large.peak_gib / small.peak_gib, 10)


def _script(name: str) -> None:
    print(flush=True)
    targets.at_most(f"exit status of {name}", subprocess.call([sys.executable, HERE / name]), 0)


for name in SCRIPTS:
    CASES[name] = partial(_script, f"{name}.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in names:
        CASES[name]()
    targets.exit()


if __name__ == "__main__":
    main()
