"""A model's decoder and output head, which a multimodal class and its text-only class name differently."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def output_head(module: Any) -> Any:
    """The language-model head, or the last layer of a model that gives a number for each token."""
    if type(module).__name__.endswith("ForTokenClassification"):
        return list(module.children())[-1]
    return module.get_output_embeddings()


def text_paths(module: Any) -> tuple[str, str]:
    """The decoder's and the head's."""
    paths = {layer: name for name, layer in module.named_modules()}
    return paths[module.get_input_embeddings()].rpartition(".")[0], paths[output_head(module)]


def is_multimodal(module: Any) -> bool:
    return module.config.get_text_config() is not module.config


def text_layers(module: Any) -> list[nn.Module]:
    return [module.get_submodule(path) for path in text_paths(module)] if is_multimodal(module) else [module]


def repeated_layers(module: Any) -> list[nn.Module]:
    """The transformer blocks, of every tower."""
    return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]


def text_decoder(module: Any) -> Any:
    """The smallest part that has the token embeddings and the blocks that follow them."""
    path = text_paths(module)[0]
    while "." in path and not repeated_layers(module.get_submodule(path)):
        path = path.rpartition(".")[0]
    return module.get_submodule(path)


def other_towers(module: Any) -> list[nn.Module]:
    """The largest parts that hold weights and none of the text's, such as a vision encoder."""
    text = {weight for layer in text_layers(module) for weight in layer.parameters()}

    def search(parent: nn.Module) -> list[nn.Module]:
        weights = set(parent.parameters())
        if weights <= text:
            return []
        if weights.isdisjoint(text) and not isinstance(parent, nn.ModuleList | nn.ModuleDict):
            return [parent]
        return [tower for child in parent.children() for tower in search(child)]

    return search(module)


def share_text_layers(src: Any, dst: Any) -> None:
    """Afterwards both models share the decoder and head of `src`, each under its own names."""
    if src is not dst:
        for path, own in zip(text_paths(dst), text_paths(src), strict=True):
            dst.set_submodule(path, src.get_submodule(own))
