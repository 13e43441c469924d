"""The sampler's parts: prefill and decode steps, the KV cache, and drawing tokens."""
