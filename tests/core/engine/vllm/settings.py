"""What vLLM needs in order to run a tiny model on the CPU plugin."""

HEAD = {"head_dim": 32}  # the smallest that its attention takes
ON_CPU = {
    "sampler": "vllm",
    "dtype": "float32",
    "max_seq_len": 256,
    "max_concurrent_sequences": 16,
    # Long prompts then take several steps.
    "sampler_options": {
        "enforce_eager": True,
        "kv_cache_memory_bytes": 1 << 24,
        "max_num_batched_tokens": 48,
    },
    "max_cache_tokens": 1024,
}
