"""Where and in which precision the engine computes."""

import gc

import psutil
import torch

from arctic_core.config import ArcticRLClientConfig
from arctic_core.errors import ConfigError

# The share of a device's memory that activations, or the sampler's cache, may take by default.
WORKING_MEMORY_SHARE = 0.25


def pick_device(config: ArcticRLClientConfig, slot: int) -> torch.device:
    """The device of the process's `slot`-th job. Jobs share GPUs when there are too few."""
    num_gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    if config.device == "cuda" and not num_gpus:
        raise ConfigError('device="cuda", but PyTorch sees no GPU. Use device="auto" or "cpu".')
    return torch.device("cuda", slot % num_gpus) if num_gpus else torch.device("cpu")


def pick_dtype(config: ArcticRLClientConfig, device: torch.device) -> torch.dtype:
    if config.dtype == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.bfloat16 if config.dtype == "bfloat16" else torch.float32


def working_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * WORKING_MEMORY_SHARE)
    return int(psutil.virtual_memory().total * WORKING_MEMORY_SHARE)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
