"""What the engine writes: resumable checkpoints, and Hugging Face exports."""
