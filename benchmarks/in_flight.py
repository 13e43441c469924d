"""An asynchronous RL loop with a few long replies, with syncs that wait for them and syncs that do not."""

import asyncio
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import workloads
from harness import MODEL, Targets

from arctic_core import ArcticRLClient, Sample, create_arctic_rl_client

LONG_ONE_IN, LONG_FACTOR, BATCH = 32, 20, 32


async def steps_per_minute(client: ArcticRLClient, tokens: int, steps: int, *, in_flight: bool) -> float:
    """Rollouts run all the time, and each step trains on the next batch of them to finish."""
    rng, numbers = np.random.default_rng(0), itertools.count()
    finished: asyncio.Queue[Sample] = asyncio.Queue()
    # As in both frameworks, sampling may run only so far (one batch) ahead of training.
    room = asyncio.Semaphore(2 * BATCH)

    async def rollout() -> None:
        length = tokens * (LONG_FACTOR if next(numbers) % LONG_ONE_IN == 0 else 1)
        prompt = rng.integers(100, 16_000, tokens).tolist()
        (reply,) = await client.generate([prompt], {"max_tokens": length, "ignore_eos": True})
        pad, ones = [0] * len(prompt), [1] * length
        finished.put_nowait(Sample(prompt + reply.token_ids, pad + ones, pad + ones, pad + reply.logprobs))

    async def keep_sampling() -> None:
        async with asyncio.TaskGroup() as rollouts:
            while await room.acquire():
                rollouts.create_task(rollout())

    sampling, ends = asyncio.create_task(keep_sampling()), []
    # Long replies pile up over many steps, and the first steps would count without their cost.
    for _ in range((LONG_FACTOR if in_flight else 2) + steps):
        client.fwd_bwd([await finished.get() for _ in range(BATCH)])
        await client.step()
        await client.sync_weights(in_flight=in_flight)
        for _ in range(BATCH):
            room.release()
        ends.append(time.perf_counter())
    sampling.cancel()
    await asyncio.wait([sampling])
    await client.reset_prefix_cache()
    return 60 * steps / (ends[-1] - ends[-1 - steps])


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        small = workloads.small_model(Path(folder, "small"), 16_384)
        for title, model, tokens, steps in (("The small model", small, 16, 12), (MODEL, MODEL, 4, 5)):
            with create_arctic_rl_client({"model_name": model, "checkpoint_path": folder}) as client:
                waiting, in_flight = (
                    asyncio.run(steps_per_minute(client, tokens, steps, in_flight=each))
                    for each in (False, True)
                )
            print(
                f"{title}, {tokens} tokens: {waiting:.1f} steps a minute waiting, {in_flight:.1f} in flight"
            )
            targets.at_least("in flight over waiting", in_flight / waiting, 2)
    targets.exit()


if __name__ == "__main__":
    main()
