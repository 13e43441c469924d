"""Where and in which precision the engine computes."""

import ctypes
import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.errors import BackendError, ConfigError

# The share of a device's memory that activations may take by default.
WORKING_MEMORY_SHARE = 0.25
M_MMAP_THRESHOLD = -3  # glibc's
OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name, which is empty in cgroup v2: the limit, the usage, and the part that can be freed.
CGROUP_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def pick_device(config: ArcticRLClientConfig, slot: int) -> torch.device:
    """The device of the process's `slot`-th job. Jobs share GPUs when there are too few."""
    num_gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if config.device == "cuda" and not num_gpus:
        raise ConfigError('device="cuda", but PyTorch sees no GPU. Use device="auto" or "cpu".')
    if config.colocate is False and 0 < num_gpus <= slot:
        raise ConfigError(f"colocate=False needs a GPU for each role, and PyTorch sees {num_gpus}.")
    return (
        torch.device("cuda", 0 if config.colocate else slot % num_gpus) if num_gpus else torch.device("cpu")
    )


def pick_dtype(config: ArcticRLClientConfig, device: torch.device) -> torch.dtype:
    if config.dtype == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.bfloat16 if config.dtype == "bfloat16" else torch.float32


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """Without waiting for the device to finish what it has queued."""
    return torch.tensor(values).to(device, non_blocking=True)


def working_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * WORKING_MEMORY_SHARE)
    total = min([psutil.virtual_memory().total, *(limit for limit, _ in _container_memory())])
    return int(total * WORKING_MEMORY_SHARE)


def free_memory(device: torch.device) -> int:
    """The bytes that this process could take now."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return max(0, min([psutil.virtual_memory().available, *(free for _, free in _container_memory())]))


def _container_memory() -> Iterator[tuple[int, int]]:
    """The limit, and what is free under it, of each cgroup that this process is in. psutil sees the host."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_MEMORY_FILES:
            continue
        limit_file, usage_file, reclaimable = CGROUP_MEMORY_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (CGROUP_ROOT / controller / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # a container mounts only its own; no limit reads "max"
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit, limit - usage + int(counts.get(reclaimable, 0))


def explained(error: Exception) -> Exception:
    is_lack = isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
    if not is_lack:
        return error
    return BackendError(
        "A worker ran out of memory. The weights are intact. For training, lower max_tokens_per_micro_batch, "
        "set activation_checkpointing=True or offload_optimizer=True, use lora or raise training_gpus. "
        f"For sampling, lower max_cache_tokens. PyTorch said: {error}"
    )


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (clearer := explained(error)) is error:
            raise
        traceback.clear_frames(error.__traceback__)  # which hold the activations
        release_memory()
        raise clearer from None


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def keep_tensors_off_the_heap() -> None:
    """For a whole process of ours. Each tensor of a MiB or more then goes back to the system when freed."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 1 << 20)


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed memory otherwise
        trim(0)
