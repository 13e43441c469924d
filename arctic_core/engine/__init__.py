"""The trainer and sampler, on PyTorch and transformers. Needs the `onprem` extra."""

import os

import torch

# Huge pages spare large CPU tensors most of their page faults, which is 6% of a training step. PyTorch has no
# call for them, and reads this variable once, at its first allocation. `os.environ` never holds it.
if "THP_MEM_ALLOC_ENABLE" not in os.environ:
    os.putenv("THP_MEM_ALLOC_ENABLE", "1")
    torch.empty(1, device="cpu")
    os.unsetenv("THP_MEM_ALLOC_ENABLE")
