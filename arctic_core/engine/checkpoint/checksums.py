"""Checksums of tensor files, fast enough to take at every save and load."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

# Part of the format: a file's checksum is that of its blocks' checksums, so that threads can share the work.
BLOCK_BYTES = 32 << 20


def checksum(file: Path) -> str:
    with (
        file.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped) as view,
        ThreadPoolExecutor(torch.get_num_threads()) as threads,
    ):
        starts = range(0, len(view), BLOCK_BYTES)
        digests = threads.map(lambda start: xxh3_64_digest(view[start : start + BLOCK_BYTES]), starts)
        return xxh3_64_hexdigest(b"".join(digests))
