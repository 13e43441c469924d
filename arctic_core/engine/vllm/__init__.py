"""vLLM as the sampler. Only `engine.py` imports it, in processes of its own. `docs/vllm.md` is the manual."""
