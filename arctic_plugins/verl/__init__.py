"""Runs stock verl on an `arctic_core` backend."""
