"""The engine in Ray actors, one for each worker."""
