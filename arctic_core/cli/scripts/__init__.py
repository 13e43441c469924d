"""Runs a user's own launch command, and takes over the training program that it starts."""
