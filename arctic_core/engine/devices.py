"""Where and in which precision the engine computes."""

import ctypes
import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.errors import BackendError, ConfigError

# The share of a device's memory that activations, or the sampler's cache, may take by default.
WORKING_MEMORY_SHARE = 0.25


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
    return int(psutil.virtual_memory().total * WORKING_MEMORY_SHARE)


def explained(error: Exception) -> Exception:
    is_lack = isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
    if not is_lack:
        return error
    return BackendError(
        "A worker ran out of memory. The weights are intact. For training, lower max_tokens_per_micro_batch, "
        "set activation_checkpointing=True, use lora or raise training_gpus. For sampling, lower "
        f"max_cache_tokens. PyTorch said: {error}"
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
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps freed memory otherwise
        trim(0)
