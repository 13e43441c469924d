"""Bytes on a device that a second process reads or writes in place: by CUDA IPC, or in a mapped file."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

Handle = tuple[Any, dict[str, Any]]


class SharedBuffer:
    def __init__(self, device: torch.device, size: int, folder: Path) -> None:
        """`folder` is private, and holds the file if the device is a CPU."""
        self._file = str(folder / f"buffer-{id(self)}")
        self.tensor = (
            torch.empty(size, dtype=torch.uint8, device=device)
            if device.type == "cuda"
            else torch.from_file(self._file, shared=True, size=size, dtype=torch.uint8)
        )

    def handle(self) -> Handle:
        """For one `open_buffer`, in a process on the same device."""
        if not self.tensor.is_cuda:
            return None, {"filename": self._file, "size": len(self.tensor)}
        rebuild, values = reduce_tensor(self.tensor)
        return rebuild, dict(inspect.signature(rebuild).bind(*values).arguments)


def open_buffer(handle: Handle, device: torch.device) -> Tensor:
    rebuild, arguments = handle
    if rebuild is None:
        return torch.from_file(**arguments, shared=True, dtype=torch.uint8)
    # Each process numbers the GPUs that it sees from 0.
    opened: Tensor = rebuild(**arguments | {"storage_device": device.index})
    return opened


def finish_copies(device: torch.device) -> None:
    """Before the other process is told to go on: it does not wait for this one's queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
