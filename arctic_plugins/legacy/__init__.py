"""The client and config of `arctic_platform.rl`, over `arctic_core`."""
