"""All that the adapter takes from verl's private side. It imports no verl, so any process can afford it."""

import importlib.util
from pathlib import Path

# TransferQueue's controller, the forwarder, and room for the actors that need a CPU only to start.
RAY_CPUS_BESIDE_STORAGE = 3


def has_remote_backend() -> bool:
    """Whether this verl has a trainer of its own for remote backends."""
    verl = importlib.util.find_spec("verl")
    return bool(verl and verl.origin and Path(verl.origin).with_name("remote_backend").is_dir())
