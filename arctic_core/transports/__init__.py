"""Transports deliver requests to jobs and know no RL."""
