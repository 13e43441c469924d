"""A LoRA adapter as vLLM takes it.

It stays apart from the weights, because a merge in bfloat16 would round small updates away.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn

from arctic_core.api.config import ArcticRLClientConfig, LoraConfig
from arctic_core.engine.loaded_model import dtype_name
from arctic_core.engine.loading.lora import add_adapter
from arctic_core.engine.loading.text_part import text_layers
from arctic_core.engine.vllm.checkpoint import Checkpoint
from arctic_core.engine.vllm.readback import Reading, Readings
from arctic_core.errors import UnsupportedError
from arctic_core.folders import ADAPTER_CONFIG

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"vLLM cannot run this adapter: {cause}. Use plain LoRA on the decoder's linear layers, or "
        'sampler="arctic".'
    )


class Adapter:
    def __init__(
        self, config: ArcticRLClientConfig, lora: LoraConfig, checkpoint: Checkpoint, dtype: torch.dtype
    ) -> None:
        from peft.tuners.lora import Linear

        from arctic_core.engine.loading import saved_adapters

        if lora.adapter_path:
            settings = saved_adapters.read_settings(lora.adapter_path)
            if saved_adapters.changes_the_base(settings) or settings.alora_invocation_tokens:
                raise refusal("it changes the model's own weights, or applies to only some tokens")
        # peft then starts the adapter exactly as the trainer's. The model's own memory is never touched.
        module = checkpoint.meta_model.to(dtype).to_empty(device="cpu")
        module.tie_weights()
        add_adapter(module, config, lora, for_training=False)
        self.tensors: dict[str, Tensor] = {
            name: weight.detach().to(dtype)
            for name, weight in module.named_parameters()
            if weight.requires_grad
        }
        self.layout = {name: (tuple(each.shape), dtype_name(each)) for name, each in self.tensors.items()}
        self._keys: dict[str, tuple[str, float]] = {}
        """For each tensor that text reaches, its name in vLLM's file and its scale."""
        text = {layer for part in text_layers(module) for layer in part.modules()}
        plain = set()
        for path, layer in module.named_modules():
            stored = checkpoint.stored_names.get(f"{path}.weight")
            is_linear = isinstance(layer, Linear) and type(layer.base_layer) is nn.Linear
            if stored and is_linear and layer is not module.get_output_embeddings():
                for side, scale in (("A", 1.0), ("B", layer.scaling["default"])):
                    plain.add(name := f"{path}.lora_{side}.default.weight")
                    if layer in text:
                        key = f"base_model.model.{stored[0].removesuffix('.weight')}.lora_{side}.weight"
                        self._keys[name] = key, scale
        if others := sorted(self.tensors.keys() - plain):
            raise refusal(f"it trains {others[0]}")
        if config.images and (of_tower := sorted(self.tensors.keys() - self._keys.keys())):
            raise refusal(f"it trains {of_tower[0]}, which freeze_vision_tower=True would leave out")
        rank = max((len(self.tensors[name]) for name in self._keys if ".lora_A." in name), default=1)
        if rank > VLLM_RANKS[-1]:
            raise refusal(f"its rank is {rank}, over {VLLM_RANKS[-1]}")
        self.rank = min(size for size in VLLM_RANKS if size >= rank)

    def _scaled(self, name: str) -> Tensor:
        return self.tensors[name] * self._keys[name][1]

    def write(self, folder: Path) -> None:
        """With each layer's scale folded in, since vLLM knows only one for the whole adapter."""
        folder.mkdir(exist_ok=True)
        file = folder / "adapter_model.safetensors"
        file.unlink(missing_ok=True)  # vLLM may still have it mapped
        save_file({key: self._scaled(name) for name, (key, _) in self._keys.items()}, file)
        modules = sorted({key.split(".")[-3] for key, _ in self._keys.values()})
        settings = {"r": self.rank, "lora_alpha": self.rank, "target_modules": modules}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings))

    def not_held(self, model: Any) -> list[str]:
        """The tensors that are in none of the slots from which vLLM computes. Every rank must call this."""
        own = [
            [Reading.of(stack) for stack in getattr(layer, side)]
            for layer in model.modules()
            for side in ("lora_a_stacked", "lora_b_stacked")
            if isinstance(vars(layer).get(side), tuple | list)
        ]
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
        held = set()
        for layer in zip(*by_rank, strict=True):
            # Equal readings are copies, and different ones are shares of one tensor.
            sums = [sum(each.checksum for each in set(shares)) for shares in zip(*layer, strict=True)]
            held.update([*sums, sum(sums)])
        return [name for name in self._keys if Reading.of(self._scaled(name)).checksum not in held]

    def read(self, model: Any) -> Readings:
        missing = set(self.not_held(model))
        return {
            name: {} if name in missing else {(): Reading.of(tensor)} for name, tensor in self.tensors.items()
        }
