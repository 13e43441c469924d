"""Transports deliver the client's ops to jobs."""
