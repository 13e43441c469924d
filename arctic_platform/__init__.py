"""The names of `arctic-platform`, which warn and forward. `arctic_plugins.legacy.aliases` lists them."""
