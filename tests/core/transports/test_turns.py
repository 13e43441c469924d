"""A sampler that reserves a GPU's memory is never fully awake beside a job on the same GPU."""

import asyncio
import random
from functools import partial

import pytest

from arctic_core.errors import WorkerDiedError
from arctic_core.ops import definitions as ops
from arctic_core.ops import worker_calls as calls
from arctic_core.transports.turns import Turn, Turns, turn_of

CALLS = [
    ("sampling", ops.Generate([])),
    ("sampling", ops.Generate([])),
    ("sampling", ops.Sleep()),
    ("sampling", ops.Wake()),
    ("sampling", calls.SamplerFingerprint()),
    ("training", calls.TrainerFingerprint({})),
    ("training", ops.Step(None)),
    ("training", ops.Wake()),
    ("training", ops.Sleep()),
    ("log_prob", ops.Wake()),
]


class Gpu:
    """Holds what the engines would."""

    def __init__(self):
        self.held, self.sleeps = {"training", "log_prob"}, []
        self.turns = Turns({job: partial(self.run, job) for job in ("sampling", "training", "log_prob")})

    def hold(self, *parts):
        self.held.update(parts)
        assert "cache" not in self.held or self.held == {"sampling", "cache"}

    async def run(self, job, call):
        if isinstance(call, ops.Sleep):
            if job == "sampling" and job in self.held:
                self.hold("cache")  # vLLM wakes fully before it sleeps
                self.held.remove("cache")
            self.held.discard(job)
            self.sleeps.append(job)
        else:
            self.hold(job, *["cache"] * isinstance(call, ops.Generate))
        for _ in range(3):
            await asyncio.sleep(0)
            assert not isinstance(call, ops.Step) or "sampling" not in self.held
            assert not isinstance(call, ops.Generate) or "cache" in self.held

    async def call(self, job, call):
        async with self.turns.take(turn_of(job, call)):
            await self.run(job, call)


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_calls_and_cancellations_fits_the_gpu(seed):
    async def main():
        gpu, rng, tasks = Gpu(), random.Random(seed), []
        for _ in range(300):
            tasks.append(asyncio.create_task(gpu.call(*rng.choice(CALLS))))
            for _ in range(rng.randrange(12)):
                await asyncio.sleep(0)
            if rng.random() < 0.1:
                rng.choice(tasks[-5:]).cancel()
        await asyncio.wait(tasks)
        assert sum(not task.cancelled() and task.result() is None for task in tasks) > 250

    asyncio.run(main())


def test_a_step_of_rl_puts_each_job_to_sleep_once():
    async def main():
        gpu = Gpu()
        await asyncio.gather(*(gpu.call("sampling", ops.Generate([])) for _ in range(3)))
        gpu.sleeps.clear()
        await gpu.call("training", ops.Step(None))
        async with gpu.turns.take(Turn.SYNC):
            gpu.hold("sampling", "training")
        await gpu.call("sampling", ops.Generate([]))
        assert gpu.sleeps == ["sampling", "training", "log_prob"]

    asyncio.run(main())


def test_the_trainer_gets_its_turn_when_the_sampler_has_died():
    async def dead(_):
        raise WorkerDiedError("gone", "sampling")

    async def main():
        turns, taken = Turns({"sampling": dead}), []
        for turn in (Turn.SAMPLING, Turn.TRAINING):
            async with turns.take(turn):
                taken.append(turn)
        return taken

    assert asyncio.run(main()) == [Turn.SAMPLING, Turn.TRAINING]
