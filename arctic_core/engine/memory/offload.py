"""Takes tensors' memory away and gives it back, while every reference to them stays valid."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _bytes_of(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Offloaded:
    """A GPU's tensors go to the host's memory, and a CPU's to a temporary file."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._cleanup = ExitStack()
        self._file = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (until `restore`)
        self._saved: list[tuple[Any, int, Tensor | None]] = []
        tensors = list(tensors)
        for tensor in tensors:
            if not tensor.untyped_storage().resizable():  # as when transformers has mapped it from its file
                tensor.data = tensor.data.clone()
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors}
        try:
            for storage in storages.values():
                on_host = None if storage.device.type == "cpu" else _bytes_of(storage).cpu()
                if on_host is None:
                    # Through DLPack, because `numpy()` would make the storage unresizable for good.
                    self._file.write(np.from_dlpack(_bytes_of(storage)).data)
                self._saved.append((storage, storage.nbytes(), on_host))
            self._file.flush()
        except BaseException:
            self._cleanup.close()
            raise
        for storage, _, _ in self._saved:
            storage.resize_(0)

    def restore(self) -> None:
        """If this fails, as for lack of memory, it can be called again."""
        self._file.seek(0)
        for storage, size, on_host in self._saved:
            storage.resize_(size)
            if on_host is None:
                self._file.readinto(np.from_dlpack(_bytes_of(storage)).data)
            else:
                _bytes_of(storage).copy_(on_host)
        self._cleanup.close()

    def __del__(self) -> None:
        self._cleanup.close()
