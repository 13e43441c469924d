import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture(scope="package")
def on_gpu():
    """Calls a function in a process that has the simulated GPUs."""
    from tests.support import simulated_gpu

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), simulated_gpu.install) as process:
        yield lambda *call: process.submit(simulated_gpu.checked, *call).result()
