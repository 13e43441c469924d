"""A model's weights in the layout of the checkpoint that it was loaded from.

transformers renames and fuses tensors as it loads them. Its own way back drops those that the model does not
use, and does not always give the names that it started with. So each stored name is followed forwards.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from arctic_core.engine.loading.text_part import text_layers


def destinations(module: Any, state: dict[str, Tensor]) -> Callable[[str], tuple[str, bool]]:
    """Where the loader puts a stored tensor, and whether it fuses, splits or transposes it on the way."""
    transforms = get_model_conversion_mapping(module)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def destination(stored_name: str) -> tuple[str, bool]:
        name, pattern = rename_source_key(stored_name, renamings, converters, module.base_model_prefix, state)
        return (stored_name, False) if name not in state and stored_name in state else (name, bool(pattern))

    return destination


def in_natural_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=dot_natural_key)


def in_stored_layout(module: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Every stored tensor: the model's present value of it, or the stored one if the model has none."""
    state = module.state_dict(keep_vars=True)
    destination = destinations(module, state)
    tensors, placed = {}, set()
    parts: defaultdict[str, list[str]] = defaultdict(list)
    for stored_name in in_natural_order(stored):
        name, is_converted = destination(stored_name)
        if name not in state:
            tensors[stored_name] = stored[stored_name]
        elif is_converted:
            parts[name].append(stored_name)
        else:
            tensors[stored_name] = state[name].detach()
            placed.add(id(state[name]))

    # What is left was converted, or was never stored: a head that a merge has untied, for one.
    text = {id(weight) for layer in text_layers(module) for weight in layer.parameters()}
    left = {name: tensor.detach() for name, tensor in state.items() if id(tensor) not in placed}
    reverted = revert_weight_conversion(module, left)
    found: defaultdict[str, list[str]] = defaultdict(list)
    for reverted_name in in_natural_order(reverted):
        found[destination(reverted_name)[0]].append(reverted_name)
    for name, reverted_names in found.items():
        if len(parts[name]) == len(reverted_names):
            tensors.update(zip(parts[name], map(reverted.get, reverted_names), strict=True))
        elif parts[name] or name not in state or id(state[name]) in text:
            tensors.update({each: reverted[each] for each in reverted_names})
    return tensors
