"""A model on several workers: sharding it, and sending its weights to a sampler."""
