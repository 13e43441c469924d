"""What checksums add to a save and to a load of the 135M model with its optimizer."""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from harness import MODEL, Targets
from workloads import tokens

from arctic_core import Sample, create_arctic_rl_client
from arctic_core.engine.checkpoint import store

ROUNDS = 7
TARGET = 1.15
SAVE, COLD_LOAD, WARM_LOAD = "a save", "a load from the disk", "a load from the page cache"


def evict(folder: Path) -> None:
    """A resume comes in a new process, and mostly on a machine that has not read these files."""
    for file in folder.iterdir():
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    seconds = defaultdict(list)

    def timed(name: str, checked: bool, op, folder: Path) -> None:
        started = time.perf_counter()
        op(folder).result()
        seconds[name, checked].append(time.perf_counter() - started)

    config = {"model_name": MODEL, "dtype": "float32"}
    with tempfile.TemporaryDirectory() as scratch, create_arctic_rl_client(config) as client:
        client.fwd_bwd([Sample(tokens(8))], "cross_entropy")
        client.step().result()
        folder = Path(scratch, "saved")
        for index in range(2 * ROUNDS):
            checked = index % 4 in (0, 3)
            with nullcontext() if checked else patch.object(store, "checksum", lambda _: ""):
                timed(SAVE, checked, client.save_checkpoint, folder)
                timed(WARM_LOAD, checked, client.load_checkpoint, folder)
                evict(folder)
                timed(COLD_LOAD, checked, client.load_checkpoint, folder)
            client.delete_checkpoint(folder).result()
    targets = Targets()
    medians = {key: statistics.median(times) for key, times in seconds.items()}
    for name in (SAVE, COLD_LOAD, WARM_LOAD):
        print(f"{name}: {medians[name, True]:.2f} s with checksums, {medians[name, False]:.2f} s without")
    for names in ([SAVE], [COLD_LOAD], [SAVE, WARM_LOAD]):
        with_them, without = (sum(medians[name, checked] for name in names) for checked in (True, False))
        targets.at_most(f"{' and '.join(names)}, with over without", with_them / without, TARGET)
    targets.exit()


if __name__ == "__main__":
    main()
