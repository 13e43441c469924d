"""How many tokens the sampler's KV cache may hold."""

import torch

from arctic_core.engine.decoding.kv_cache import PAGE_TOKENS
from arctic_core.engine.devices import free_memory, working_memory
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.errors import ConfigError

# Of the free memory. The rest is for the sampler's own activations and logits.
CACHE_SHARE = 0.8
# What the cache gets however much a trainer is expected to need, since it may have taken that already.
MIN_CACHE_SHARE = 0.25
# An fp32 gradient and AdamW's two moments, none of which exists before the first step.
TRAINING_BYTES_PER_WEIGHT = 12


class CacheBudget:
    def __init__(self, model: CausalLM) -> None:
        config, self._device = model.config, model.device
        self._max_tokens = config.max_cache_tokens
        # A prompt and a reply each end in a part-filled page.
        if self._max_tokens and self._max_tokens < (needed := model.max_seq_len + 2 * PAGE_TOKENS):
            raise ConfigError(
                f"max_cache_tokens={self._max_tokens} is too small for one sequence of max_seq_len="
                f"{model.max_seq_len}. Raise it to {needed}, or lower max_seq_len."
            )
        layers, width = (
            getattr(model.architecture, key, 0) or 1 for key in ("num_hidden_layers", "hidden_size")
        )
        self._bytes_per_token = model.cache_bytes_per_token or 2 * layers * width * model.dtype.itemsize
        self._num_replicas = max(1, config.sampling_gpus) if self._device.type == "cpu" else 1
        self._for_training = 0
        if _may_host_a_trainer(model):
            num_trained = sum(tensor.numel() for tensor in model.tensors().values())
            num_shards = 1 if self._device.type == "cpu" else max(1, config.training_gpus)
            self._for_training = working_memory(self._device)
            self._for_training += TRAINING_BYTES_PER_WEIGHT * num_trained // num_shards

    def measure(self, num_held_tokens: int) -> int:
        free = free_memory(self._device) / self._num_replicas + num_held_tokens * self._bytes_per_token
        if self._max_tokens:
            return min(self._max_tokens, int(CACHE_SHARE * free / self._bytes_per_token))
        room = max(CACHE_SHARE * free - self._for_training / self._num_replicas, MIN_CACHE_SHARE * free)
        return int(room / self._bytes_per_token)


def _may_host_a_trainer(model: CausalLM) -> bool:
    config = model.config
    if model.device.type == "cpu" or config.colocate:
        return True
    # Ray's workers are told whether they are colocated. In one process, too few GPUs are shared.
    num_roles = 1 + bool(config.training_gpus) + bool(config.log_prob_gpus)
    return config.comm_protocol != "ray" and torch.cuda.device_count() < num_roles
