"""Adapters that connect RL frameworks to the `arctic_core` client."""
