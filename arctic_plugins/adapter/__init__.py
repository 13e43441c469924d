"""What the adapters share. Nothing here imports a framework."""
