"""Old names; see `arctic_plugins.legacy.aliases`."""

from arctic_plugins.legacy.aliases import forward

__all__, __getattr__ = forward(__name__)
