"""A training step beside many open `generate` calls, and one very large call, with sampling stubbed."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import HERE, Targets

sys.path.insert(0, str(HERE.parent))  # first, because a dependency installs a `tests` of its own

import numpy as np

from arctic_core import ArcticRLClient, Generation, Sample, create_arctic_rl_client
from arctic_core.transports.http.gathering import WINDOW_S

# The stub tells these calls by their length.
HELD, RELEASING, LONG = 1001, 1002, 4096
PROMPT_TOKENS, GROUP_SIZE, CHARACTERS_PER_TOKEN = 2048, 8, 3.5
NUM_STEPS, NUM_TOKEN_IDS = 15, 40

targets = Targets()


def long_reply(first_token: int) -> Generation:
    text = (f"Reply {first_token}: so x² = \\frac{{10}}{{2}}\n" * LONG)[: int(CHARACTERS_PER_TOKEN * LONG)]
    return Generation([first_token] * LONG, [-1.25] * LONG, text, "length", 0)


def serve(folder: Path, cortex_only: bool) -> None:
    from arctic_core.engine.sampler import Sampler
    from tests.support.servers import serving
    from tests.support.tiny_models import save_tiny_model

    real_start, held = Sampler.start, []

    def start(sampler, sequences, future) -> None:
        lengths = {row.max_tokens for row in sequences}
        if lengths == {LONG}:
            return future.set_result([long_reply(int(row.prompt[0])) for row in sequences])
        if not lengths & {HELD, RELEASING}:
            return real_start(sampler, sequences, future)
        held.append((future, [Generation([int(row.prompt[0])], [-1.0], "", "stop", 0) for row in sequences]))
        while RELEASING in lengths and held:
            waiting, replies = held.pop()
            waiting.set_result(replies)
        return None

    Sampler.start = start
    save_tiny_model(folder / "model", "llama", max_position_embeddings=PROMPT_TOKENS + LONG)
    with serving(folder / "data", cortex_only=cortex_only) as server:
        print(server.url, flush=True)
        sys.stdin.read()


def step_seconds(client: ArcticRLClient) -> float:
    rows = np.random.default_rng(0).integers(1, NUM_TOKEN_IDS, (16, 256))
    samples = [
        Sample(row, advantages=np.ones(len(row)), old_logprobs=np.full(len(row), -4.0)) for row in rows
    ]
    seconds = []
    for _ in range(NUM_STEPS):
        started = time.perf_counter()
        client.fwd_bwd(samples)
        client.step().result()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[NUM_STEPS // 3 :])


def open_calls(client: ArcticRLClient, count: int) -> None:
    alone, calls = step_seconds(client), []
    for index in range(count):
        calls.append(client.generate([[index % NUM_TOKEN_IDS]], {"max_tokens": HELD}))
        time.sleep(3 * WINDOW_S)  # so that it does not leave with the next
    beside = step_seconds(client)
    cpu = time.process_time()
    time.sleep(5)
    cpu, released = time.process_time() - cpu, time.perf_counter()
    client.generate([[1]], {"max_tokens": RELEASING})
    wrong = sum(call.result()[0].token_ids != [index % NUM_TOKEN_IDS] for index, call in enumerate(calls))
    collected_s = time.perf_counter() - released
    alone = min(alone, step_seconds(client))
    print(
        f"  a step takes {alone:.3f} s alone and {beside:.3f} s beside {count} open calls, which take "
        f"{cpu / 5:.1%} of a core to wait for and {collected_s:.1f} s to collect"
    )
    targets.at_most("step beside them over step alone", beside / alone, 1.5)
    targets.at_most("wrong replies", wrong, 0)


def large_call(client: ArcticRLClient, num_prompts: int) -> None:
    prompts, started = (
        np.random.default_rng(0).integers(1, NUM_TOKEN_IDS, (num_prompts, PROMPT_TOKENS)),
        time.perf_counter(),
    )
    replies = client.generate(prompts, {"n": GROUP_SIZE, "max_tokens": LONG}).result()
    print(f"  {num_prompts} x {GROUP_SIZE} replies of {LONG} tokens: {time.perf_counter() - started:.1f} s")
    expected = {token: long_reply(token) for token in range(NUM_TOKEN_IDS)}
    pairs = zip(replies, np.repeat(prompts[:, 0], GROUP_SIZE), strict=True)
    targets.at_most("replies that are not whole", sum(reply != expected[token] for reply, token in pairs), 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=8192)
    parser.add_argument("--prompts", type=int, default=1024)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(Path(options.serve[0]), options.serve[1] == "cortex")
        return
    for mode, title in {"own": "Our own server", "cortex": "Cortex-only"}.items():
        print(title, flush=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryDirectory() as folder,
            subprocess.Popen([sys.executable, __file__, "--serve", folder, mode], **pipes) as server,
        ):
            url = server.stdout.readline().strip()
            own, cortex = (
                {"comm_protocol": "http", "url": url},
                {"backend": "cortex", "cortex": {"base_url": url}},
            )
            config = {"model_name": f"{folder}/model", "checkpoint_path": folder}
            with create_arctic_rl_client(config | (own if mode == "own" else cortex)) as client:
                open_calls(client, options.calls)
                large_call(client, options.prompts)
    targets.exit()


if __name__ == "__main__":
    main()
