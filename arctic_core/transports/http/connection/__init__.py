"""Reaching the service: its address, signing in, and one HTTP exchange with its retries."""
