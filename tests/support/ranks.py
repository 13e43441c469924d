"""Runs a function on the ranks of a sharded job, without Ray, whose workers take seconds each to start."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from arctic_core.engine.distributed.fsdp import FsdpShards

CPU = torch.device("cpu")
TIMEOUT_S = 120


def _on_rank(folder, rank, count, function, arguments):
    torch.set_num_threads(1)
    shards = FsdpShards(dist.FileStore(f"{folder}/store", count), rank, count, CPU, TIMEOUT_S)
    try:
        return function(shards, *arguments)
    finally:
        dist.destroy_process_group()


@contextmanager
def ranks(count):
    """Gives `run(function, *arguments)`, which returns each rank's `function(shards, *arguments)`."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]

        def run(function, *arguments):
            with tempfile.TemporaryDirectory() as folder:
                futures = [
                    pool.submit(_on_rank, folder, rank, count, function, arguments)
                    for rank, pool in enumerate(pools)
                ]
                return [future.result() for future in futures]

        yield run
