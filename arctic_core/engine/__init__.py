"""The trainer and sampler, on PyTorch and transformers. Needs the `onprem` extra."""

import os

# Huge pages spare large CPU tensors most of their page faults. PyTorch reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
