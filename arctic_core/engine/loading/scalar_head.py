"""A model whose head gives one number for each token: a critic or a reward model.

Whatever class was saved, it becomes transformers' token classifier with one label, which verl also uses.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForTokenClassification

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.engine.loading import pretrained
from arctic_core.engine.loading.stored_weights import StoredWeights, quantization
from arctic_core.engine.loading.text_part import output_head, text_paths
from arctic_core.errors import ModelError

# As transformers' classifiers, SkyRL and TRL store it.
STORED_NAMES = ("score", "classifier", "value_head", "v_head.summary")
LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def load_module(config: ArcticRLClientConfig, dtype: torch.dtype, *, deferred: bool = False) -> Any:
    architecture, source = pretrained.load_architecture(config), pretrained.find_source(config)
    if quantization(source):
        raise ModelError(
            f"model_name={config.model_name!r} is quantized, which head={config.head!r} cannot be."
        )
    architecture.num_labels = 1
    with pretrained.as_model_error(config):
        module, missing = pretrained.load_as(
            AutoModelForTokenClassification, config, architecture, dtype, deferred=deferred
        )
        own = text_paths(module)[1]
        pretrained.refuse_missing(config, [key for key in missing if key.rpartition(".")[0] != own])
        _fill_head(config, module, StoredWeights(source))
    return module


@torch.no_grad()
def _fill_head(config: ArcticRLClientConfig, module: Any, stored: StoredWeights) -> None:
    head = output_head(module)
    head.bias = nn.Parameter(head.weight.new_zeros(1), requires_grad=config.head_bias)
    if name := next((name for name in STORED_NAMES if f"{name}.weight" in stored), None):
        for key, parameter in head.named_parameters():
            if f"{name}.{key}" in stored:
                parameter.copy_(stored[f"{name}.{key}"].view_as(parameter))
        return
    is_language_model = all(each.endswith(LANGUAGE_MODELS) for each in module.config.architectures or ())
    if not (config.training_gpus and is_language_model):
        raise ModelError(
            f"model_name={config.model_name!r} has no {config.head} head ({', '.join(STORED_NAMES)}), so its "
            "outputs would be random. Only a language model with trained=True gets a new one."
        )
    # Every rank must draw the same.
    noise = torch.randn(head.weight.shape, generator=torch.Generator().manual_seed(config.seed))
    usual = getattr(module.config, "initializer_range", 0.02)
    head.weight.copy_(noise * (usual if config.head_init_std is None else config.head_init_std))


@contextmanager
def removed(module: Any) -> Iterator[None]:
    """The model gives its hidden states instead. One number a token, perhaps 0, could hide a wrong pass."""
    path, head = text_paths(module)[1], output_head(module)
    module.set_submodule(path, nn.Identity())
    try:
        yield
    finally:
        module.set_submodule(path, head)
