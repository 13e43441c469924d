"""Trading time for memory: activation checkpointing and reuse, and offloading."""
