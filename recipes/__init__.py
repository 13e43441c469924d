"""The recipes that `arctic-rl run` knows by name, one folder per framework."""
