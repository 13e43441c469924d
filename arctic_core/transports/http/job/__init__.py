"""A job on the service: creating it, submitting work, its checkpoints, and seeing that it ends."""
