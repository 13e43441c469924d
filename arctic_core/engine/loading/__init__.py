"""From a Hugging Face folder to a transformers model, with its LoRA adapter."""
