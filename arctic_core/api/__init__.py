"""What crosses the seam between the client and a backend: config, samples, losses, ops and results.

It needs numpy, and neither torch nor Ray.
"""
