"""LoRA on projections that Megatron fuses, such as a layer's q, k and v, which then have one A matrix.

Each projection keeps a copy of it, so the adapter stays one that peft and vLLM can load. The copies start
equal and get the same gradient, and so they stay equal.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up"),
    **{f"in_proj_{part}": "in_proj" for part in ("qkv", "z", "b", "a", "qkvz", "ba")},  # of gated delta nets
}


def _copies(names: Iterable[str]) -> list[list[str]]:
    groups = defaultdict(list)
    for name in names:
        if (found := re.fullmatch(r"(.*)\.(\w+)\.lora_A\.\w+\.weight", name)) and found[2] in FUSED:
            groups[found[1], FUSED[found[2]]].append(name)
    return list(groups.values())


@torch.no_grad()
def start_equal(module: Any) -> None:
    weights = dict(module.named_parameters())
    for first, *others in _copies(weights):
        for name in others:
            weights[name].copy_(weights[first])


def share_gradients(gradients: Mapping[str, Tensor], local: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Gives each copy the sum. Returns the gradients with each matrix once, as the norm counts them."""
    distinct = dict(gradients)
    for first, *others in _copies(gradients):
        total = local(gradients[first])
        for name in others:
            total.add_(local(distinct.pop(name)))
        for name in others:
            local(gradients[name]).copy_(total)
    return distinct
