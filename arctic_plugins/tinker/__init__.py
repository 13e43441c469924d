"""SkyRL's Tinker server on any Arctic backend."""
