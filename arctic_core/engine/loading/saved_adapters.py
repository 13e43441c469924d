"""Adapters in peft's files: loading one whole or not at all, and writing one for the source's own class.

A multimodal checkpoint has two classes, which name their layers differently. peft applies an adapter to the
class that it was trained on, and the engine's model shares that class's decoder and head.
"""

import copy
import re
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import save_file
from torch import Tensor

from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.engine.loading import pretrained
from arctic_core.engine.loading.text_part import is_multimodal, share_text_layers, text_paths

KEY_PREFIX = "base_model.model."
# Any other setting that is not at its default makes a variant that is not a plain function of the tokens,
# or that cannot be merged.
KNOWN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "megatron_core", "qalora_group_size", "lora_dropout"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out"),
    *("init_lora_weights", "eva_config"),
}
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
# These take the adapter's first value out of the model's weights, which peft can repeat exactly.
SUBTRACTING_INITS = ("pissa", "olora")


def read_settings(path: str) -> Any:
    settings: Any = peft.PeftConfig.from_pretrained(path)
    if type(settings) is not peft.LoraConfig:
        raise ValueError(f"it is of the kind {settings.peft_type.value}, and only LoRA is trained")
    if settings.task_type not in (None, "CAUSAL_LM"):
        raise ValueError(f"it was trained for the task {settings.task_type}")
    if settings.init_lora_weights not in (*PLAIN_INITS, *SUBTRACTING_INITS):
        raise ValueError(
            f"its start, init_lora_weights={settings.init_lora_weights!r}, cannot be repeated exactly"
        )
    defaults = peft.LoraConfig().to_dict()
    for key, value in settings.to_dict().items():
        if key not in KNOWN_SETTINGS and value and value != defaults.get(key):
            raise ValueError(f"it sets {key}, which is not supported")
    settings.inference_mode = False
    return settings


def changes_the_base(settings: Any) -> bool:
    """Whether the model with this adapter turned off differs from the model without it."""
    return bool(settings.bias != "none" or settings.init_lora_weights in SUBTRACTING_INITS)


def load(config: ArcticRLClientConfig, module: Any, path: str, settings: Any, *, fp32: bool) -> Any:
    """Applies it to `module` and returns peft's wrapper. `fp32` is for all that it trains."""
    tensors = peft.load_peft_weights(path, device="cpu")
    host = _class_trained_on(config, module, tensors)
    share_text_layers(module.requires_grad_(False), host)
    wrapper: Any = peft.get_peft_model(host, settings).eval()
    share_text_layers(host, module)
    for name, layer in host.named_modules():
        if isinstance(layer, LoraLayer) and settings.lora_bias and layer.get_base_layer().bias is None:
            raise ValueError(f"it has lora_bias, and {name} has no bias that an export could merge it into")
    weights = dict(wrapper.named_parameters(remove_duplicate=False))
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    for weight in trained.values() if fp32 else ():
        weight.data = weight.data.float()
    for name in tensors.keys() & weights.keys() - trained.keys():  # peft also saves adapted embeddings
        if not _same_but_for_rounding(tensors.pop(name), weights[name]):
            raise ValueError(f"it replaces the model's {name.removeprefix(KEY_PREFIX)} with another")
    try:
        report: Any = peft.set_peft_model_state_dict(wrapper, tensors)
    except KeyError as error:
        raise ValueError(f"it has no tensor {error}") from error
    if unused := report.unexpected_keys:
        raise ValueError(f"{len(unused)} of its tensors fit no layer of the model, such as {unused[0]}")
    loaded = {weights[name] for name in weights.keys() - set(report.missing_keys)}
    if missing := [name for name, weight in trained.items() if weight not in loaded]:
        raise ValueError(f"it lacks {len(missing)} tensors that its config calls for, such as {missing[0]}")
    return wrapper


def _same_but_for_rounding(saved: Tensor, own: Tensor) -> bool:
    precision = torch.finfo(torch.bfloat16).eps
    return saved.shape == own.shape and torch.allclose(saved.float(), own.float(), precision, atol=1e-6)


def _class_trained_on(config: ArcticRLClientConfig, module: Any, tensors: dict[str, Tensor]) -> Any:
    architecture = pretrained.load_architecture(config)
    if architecture.get_text_config() is architecture:
        return module
    text = pretrained.meta_text_model(architecture) if is_multimodal(module) else module
    if text is not None:
        decoder, head = text_paths(text)
        own = [head, *(f"{decoder}.{name}" for name, _ in text.get_submodule(decoder).named_children())]
        if all(name.startswith(tuple(f"{KEY_PREFIX}{path}." for path in own)) for name in tensors):
            return text
    # With real weights, so that what the adapter has for the other towers is kept for the export.
    return module if is_multimodal(module) else pretrained.load_module(config, module.dtype, whole=True)


def write(folder: Path, config: ArcticRLClientConfig, wrapper: Any, model_name: str) -> None:
    tensors = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    settings = copy.deepcopy(wrapper.active_peft_config)
    settings.inference_mode, settings.base_model_name_or_path, settings.revision = True, model_name, None
    host, architecture = wrapper.get_base_model(), pretrained.load_architecture(config)
    if not is_multimodal(host) and architecture.get_text_config() is not architecture:
        whole = pretrained.meta_model(config, architecture, whole=True)
        paths = dict(zip(text_paths(host), text_paths(whole), strict=True))
        _name_every_layer(settings, host, paths)
        tensors = {
            KEY_PREFIX + _renamed(name.removeprefix(KEY_PREFIX), paths): tensors[name] for name in tensors
        }
    copies = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    save_file(copies, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    settings.save_pretrained(folder)


def _renamed(name: str, paths: dict[str, str]) -> str:
    for old, new in paths.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def _name_every_layer(settings: Any, host: Any, paths: dict[str, str]) -> None:
    """In full, since a pattern could match other layers in the other class. On the wrong class peft then
    finds no layer and says so, where it would otherwise add an adapter that does nothing."""
    settings.exclude_modules = settings.layers_to_transform = settings.layers_pattern = None
    settings.rank_pattern, settings.alpha_pattern, settings.auto_mapping = {}, {}, None
    layers, parameters, copies = [], [], []
    for path, layer in host.named_modules():
        name = _renamed(path, paths).replace(".base_layer", "")
        if isinstance(layer, ModulesToSaveWrapper):
            copies.append(name)
        if not isinstance(layer, LoraLayer):
            continue
        if isinstance(layer, ParamWrapper):
            parameters.append(name := f"{name}.{layer.parameter_name}")
        else:
            layers.append(name)
        (rank,), (alpha,) = layer.r.values(), layer.lora_alpha.values()
        if (rank, alpha) != (settings.r, settings.lora_alpha):
            settings.rank_pattern[re.escape(name)], settings.alpha_pattern[re.escape(name)] = rank, alpha
    settings.target_modules = layers
    settings.target_parameters, settings.modules_to_save = parameters or None, copies or None
    if isinstance(tokens := settings.trainable_token_indices, dict):
        settings.trainable_token_indices = {_renamed(name, paths): tokens[name] for name in tokens}
