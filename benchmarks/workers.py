"""What a second training worker buys, and what a sync between processes costs."""

import argparse
import statistics
import time
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import psutil
import ray
from harness import MODEL, Targets

from arctic_core import Role, Sample, create_arctic_rl_client
from arctic_core.transports.ray.cluster import ray_connection


def median_s(work: Callable[[], Any], rounds: int) -> float:
    for _ in range(2):  # the first allocates, and the second still faults pages in
        work()
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def in_trainers(client: Any, function: Callable[[Any], Any]) -> list[Any]:
    workers = client._transport._workers[Role.TRAINING]
    return ray.get([worker.__ray_call__.remote(lambda own: function(own.engine)) for worker in workers])


def held_bytes(engine: Any) -> tuple[int, int]:
    """Of weights, gradients and optimizer state, and of the whole process."""
    storages = [engine.shards.local(tensor).untyped_storage() for tensor in engine._held_tensors()]
    return sum(
        {each.data_ptr(): each.nbytes() for each in storages}.values()
    ), psutil.Process().memory_full_info().uss


def training(count: int, options: argparse.Namespace) -> tuple[float, int, int]:
    rng = np.random.default_rng(0)
    prompts = rng.integers(1000, 9000, (options.prompts, 300)).tolist() * 8
    samples = [
        Sample(prompt + rng.integers(1000, 9000, 32).tolist(), [0] * 300 + [1] * 32) for prompt in prompts
    ]
    settings = {"training_gpus": count, "sampling_gpus": 0, "cpu_threads": 1, "comm_protocol": "ray"}
    with create_arctic_rl_client({"model_name": options.model, "device": "cpu"} | settings) as client:

        def step() -> None:
            client.fwd_bwd(samples, "cross_entropy")
            client.step().result()

        return median_s(step, options.rounds), *max(in_trainers(client, held_bytes))


def sync(options: argparse.Namespace, **settings: Any) -> tuple[float, int]:
    config = {"model_name": options.model, "device": "cpu", "comm_protocol": "ray"} | settings
    with create_arctic_rl_client(config) as client:
        sizes = in_trainers(
            client, lambda engine: sum(piece.rows.nbytes for piece in engine.weights()["pieces"])
        )
        return median_s(lambda: client.sync_weights().result(), 7), sum(sizes)


def plain_copy(size: int) -> float:
    """Into shared memory and out again, with every page already mapped."""
    source, target, shared = (
        np.ones(size, np.uint8),
        np.ones(size, np.uint8),
        SharedMemory(create=True, size=size),
    )

    def copy() -> None:
        shared.buf[:] = source.data
        target.data[:] = shared.buf

    try:
        return median_s(copy, 7)
    finally:
        shared.close()
        shared.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=4, help="of 300 tokens, each with 8 replies of 32")
    parser.add_argument("--rounds", type=int, default=2)
    options, targets = parser.parse_args(), Targets()
    with ray_connection():
        one, two = (training(count, options) for count in (1, 2))
        for name, (seconds, held, process) in (("1 worker", one), ("2 workers", two)):
            print(
                f"{name}: {seconds:.1f} s a step; each holds {held / 2**20:.0f} MiB of "
                f"{process / 2**20:.0f} MiB"
            )
        targets.at_least("speed of two one-thread workers over one", one[0] / two[0], 1.6)
        targets.at_most("weights and optimizer per worker, two over one", two[1] / one[1], 0.6)

        (whole_s, size), (sharded_s, _) = sync(options), sync(options, training_gpus=2)
        copy_s, (lora_s, lora_size) = plain_copy(size), sync(options, lora={"rank": 16})
        print(
            f"sync of {size / 2**20:.0f} MiB: {whole_s:.3f} s; from 2 workers {sharded_s:.3f} s; a plain "
            f"copy {copy_s:.3f} s"
        )
        print(f"sync of a rank-16 adapter: {lora_size / 2**20:.1f} MiB in {lora_s:.3f} s")
        targets.at_most("sync over a plain copy", whole_s / copy_s, 3)
    targets.exit()


if __name__ == "__main__":
    main()
