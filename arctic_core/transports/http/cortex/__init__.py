"""Our ops on the documented Cortex API alone."""
