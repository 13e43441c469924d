"""Tensors in torch's distributed checkpoint format, stored as safetensors so that nothing is pickled."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:  # which is not even an Exception
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"worker {rank}: {cause}") from None


def write(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Every worker calls this, and writes its own rows."""
    with _plain_errors():
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(dict(tensors), storage_writer=writer)


def merged(own: dict[str, str]) -> dict[str, str]:
    """Every worker calls this, and gets the entries of all."""
    gathered = [own] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return {key: value for entries in gathered for key, value in entries.items()}


def shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    found = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    return {name: tuple(getattr(entry, "size", ())) for name, entry in found.items()}


def read_into(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Each worker reads the rows that it now holds, whoever wrote them."""
    with _plain_errors():
        dcp.load(dict(tensors), storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
