"""The trainer and sampler, on PyTorch and transformers. Needs the `onprem` extra."""
