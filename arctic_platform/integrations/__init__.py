"""Old names; see `arctic_plugins.legacy.aliases`."""
