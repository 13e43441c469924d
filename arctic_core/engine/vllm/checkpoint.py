"""The trainer's tensors under the names and in the shapes of the model's files, which are what vLLM loads."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.engine.checkpoint.stored_layout import destinations, in_natural_order
from arctic_core.engine.loaded_model import dtype_name
from arctic_core.engine.loading import pretrained
from arctic_core.engine.loading.stored_weights import StoredWeights, quantization
from arctic_core.engine.loading.text_part import text_layers
from arctic_core.errors import UnsupportedError


class Checkpoint:
    def __init__(self, config: ArcticRLClientConfig) -> None:
        self.source = pretrained.find_source(config)
        if quantization(self.source):
            raise UnsupportedError(
                f"vLLM would keep {config.model_name!r} quantized, so its log-probs would not be the "
                "trainer's. Use an unquantized copy of the model."
            )
        self.meta_model: Any = pretrained.meta_model(
            config, pretrained.load_architecture(config), whole=config.images
        )
        state = self.meta_model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(state.items())}
        self.tensors: dict[str, Tensor] = {
            name: tensor.detach() for name, tensor in state.items() if first_names[id(tensor)] == name
        }
        """As the trainer lists them, without values. A tied tensor is under its first name."""
        self.stored_names: dict[str, list[str]] = {name: [] for name in self.tensors}
        self._converted: set[str] = set()
        destination = destinations(self.meta_model, state)
        self.stored = StoredWeights(self.source)
        for stored_name in in_natural_order(self.stored):
            name, is_converted = destination(stored_name)
            if name in state:
                self.stored_names[first_names[id(state[name])]].append(stored_name)
                self._converted.update([name] if is_converted else [])
        text = {
            id(each)
            for layer in text_layers(self.meta_model)
            for each in layer.state_dict(keep_vars=True).values()
        }
        self.beside_text = {
            name for name in self.tensors if id(state[name]) not in text and not config.images
        }
        """Such as a vision encoder's in a run without images, which vLLM does not load and nothing trains."""
        self._check(config.model_name)

    def _check(self, model_name: str) -> None:
        for name, _ in self.meta_model.named_parameters():
            try:
                parts = self.as_stored(name, self.tensors[name])
            except (ValueError, RuntimeError):
                parts = []
            if not parts or any(part.shape != self.stored[own].shape for own, part in parts):
                raise UnsupportedError(
                    f"The trainer's {name} cannot be put back as the files of {model_name!r} hold it, so "
                    "vLLM could not be given its updates."
                )

    def layout(self, dtype: torch.dtype) -> dict[str, tuple[tuple[int, ...], str]]:
        """vLLM keeps some vectors, such as a router's bias, in fp32 whatever the model's type."""
        return {
            name: (
                tuple(tensor.shape),
                dtype_name(
                    tensor.to(dtype if tensor.ndim > 1 else torch.float32)
                    if tensor.is_floating_point()
                    else tensor
                ),
            )
            for name, tensor in self.tensors.items()
        }

    def as_stored(self, name: str, tensor: Tensor, *, with_ties: bool = True) -> list[tuple[str, Tensor]]:
        names = self.stored_names[name]
        if name not in self._converted:
            return [(own, tensor) for own in (names if with_ties else names[:1])]
        parts = revert_weight_conversion(self.meta_model, {name: tensor})
        return [(own, parts[part]) for own, part in zip(names, in_natural_order(parts), strict=True)]

    def completed(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """vLLM must reload all or nothing. The files give what the trainer lacks or did not send."""
        given = set()
        for name, tensor in tensors:
            given.update(self.stored_names[name])
            yield from self.as_stored(name, tensor)
        yield from ((name, self.stored[name]) for name in in_natural_order(self.stored.keys() - given))
