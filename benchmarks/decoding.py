"""The sampler beside llama.cpp, and under a large `max_tokens` in a small KV cache."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
from harness import MODEL, Targets
from ours import connected
from workloads import tokens

from arctic_core import ArcticRLClient

NUM_THREADS = 2
SAMPLER = {"training_gpus": 0, "device": "cpu", "cpu_threads": NUM_THREADS}
# Prompt tokens, replies and their tokens, and the least that llama.cpp's time over ours should be.
GOALS = {(300, 16, 32): 3.0, (64, 8, 128): 2.0, (64, 1, 64): 0.8}
# Punctuation and the commonest words, so that a reply ends soon after its `min_tokens`.
COMMON_TOKENS = list(range(400))


def _seconds(client: ArcticRLClient, prompts: list[list[int]], **params: Any) -> float:
    client.reset_prefix_cache().result()
    started = time.perf_counter()
    client.generate(prompts, params).result()
    return time.perf_counter() - started


def _medians(rounds: int, *contenders: Callable[[], float]) -> list[float]:
    """They take turns, so that they share the machine's noise."""
    times = [[contender() for contender in contenders] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def against_llama_cpp(targets: Targets, rounds: int) -> None:
    program = llama_cpp.find_program()
    with tempfile.TemporaryDirectory() as folder, connected(MODEL, **SAMPLER) as client:
        llama_cpp.write_model(MODEL, model_file := Path(folder, "model.gguf"))
        _seconds(client, [tokens(8)], max_tokens=4)  # llama.cpp warms up too
        for shape, goal in GOALS.items():
            length, count, new_tokens = shape
            ours, theirs = _medians(
                rounds,
                partial(_seconds, client, [tokens(length)], n=count, max_tokens=new_tokens, ignore_eos=True),
                partial(llama_cpp.seconds, program, model_file, shape, NUM_THREADS),
            )
            print(f"{length} x {count} x {new_tokens}: ours {ours:.2f} s, llama.cpp {theirs:.2f} s")
            targets.at_least("llama.cpp over ours", theirs / ours, goal)


def short_replies(targets: Targets, rounds: int) -> None:
    """The cache has room for one reply of 4,000 tokens. The seed gives both limits the same replies."""
    with connected(MODEL, max_seq_len=4096, max_cache_tokens=6400, **SAMPLER) as client:
        prompts = [tokens(64) for _ in range(4)]
        sample = partial(_seconds, client, prompts, n=8, seed=0, min_tokens=24, stop_token_ids=COMMON_TOKENS)
        sample(max_tokens=24)
        tight, loose = _medians(rounds, partial(sample, max_tokens=64), partial(sample, max_tokens=4000))
    print(f"4 x 64 x 8 short replies: {tight:.2f} s under max_tokens=64, {loose:.2f} s under 4,000")
    targets.at_most("the large limit over the tight one", loose / tight, 1.3)


def main() -> None:
    parts = {part.__name__: part for part in (against_llama_cpp, short_replies)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, targets = parser.parse_args(), Targets()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](targets, arguments.rounds)
    targets.exit()


if __name__ == "__main__":
    main()
