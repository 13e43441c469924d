"""LoRA through peft, which changes the model's layers in place."""

import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from arctic_core.api.config import ArcticRLClientConfig, LoraConfig
from arctic_core.engine.loading import fused_lora, pretrained
from arctic_core.engine.loading.text_part import other_towers, share_text_layers
from arctic_core.errors import ConfigError

logger = logging.getLogger(__name__)

# transformers stacks a layer's experts into one weight, and fuses their first two projections.
FUSED_NAMES = {**dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"), "w2": "down_proj"}


@contextmanager
def _seeded_and_quiet(seed: int) -> Iterator[None]:
    """peft warns of layouts and tied weights, which it handles, and of gaps that we check ourselves."""
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(seed)
        yield


def add_adapter(module: Any, config: ArcticRLClientConfig, lora: LoraConfig, *, for_training: bool) -> Any:
    """Freezes `module` and returns peft's wrapper, which saves the adapter."""
    frozen = other_towers(module) if config.images and config.freeze_vision_tower else []
    lora = _excluding(lora, [path for path, layer in module.named_modules() if layer in frozen])
    experts, head = _stacked_experts(module), module.get_output_embeddings()
    linear = [
        path for path, layer in module.named_modules() if type(layer) is nn.Linear and layer is not head
    ]
    with _seeded_and_quiet(config.seed):
        if lora.adapter_path:
            wrapper = _saved_adapter(module, config, lora, lora.adapter_path, for_training=for_training)
        else:
            wrapper = _new_adapter(module, lora, experts)
    if any(weight.requires_grad for tower in frozen for weight in tower.parameters()):
        raise ConfigError("This LoRA adapter reaches the vision tower. Set freeze_vision_tower=False.")
    if for_training and not lora.adapter_path:
        _report_surprises(lora, linear, _adapted(module))
    if for_training and (left_out := experts - _adapted(module)):
        logger.warning(
            "LoRA leaves out the routed experts' %s. A new adapter reaches them if lora.target_modules "
            "lists them.",
            _last_two_parts(left_out),
        )
    return wrapper


def _excluding(lora: LoraConfig, paths: list[str]) -> LoraConfig:
    if not paths:
        return lora
    given = lora.exclude_modules or ()
    patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in given]
    return lora.replace(
        exclude_modules="|".join([*patterns, *(rf"{re.escape(path)}(\..*)?" for path in paths)])
    )


def _report_surprises(lora: LoraConfig, linear: list[str], adapted: set[str]) -> None:
    """peft rewrites the targets for some MoE families. Its choice stands, since checkpoints depend on it."""
    asked = [
        path for path in linear if lora.target_modules == "all-linear" or _selects(lora.target_modules, path)
    ]
    if dropped := [
        path for path in asked if path not in adapted and not _selects(lora.exclude_modules, path)
    ]:
        logger.warning(
            "LoRA leaves out %s, which this release of peft drops. Upgrade peft.", _last_two_parts(dropped)
        )
    if added := [
        name
        for name in adapted
        if _selects(lora.exclude_modules, name) or _selects(lora.exclude_modules, name.rpartition(".")[0])
        if name not in linear
    ]:
        logger.warning(
            "peft adapts %s although lora.exclude_modules names them. List the layers to adapt in "
            "lora.target_modules instead.",
            _last_two_parts(added),
        )


def _selects(choice: str | tuple[str, ...] | None, path: str) -> bool:
    if isinstance(choice, str):
        return bool(re.fullmatch(choice, path))
    return any(_matches(name, [path]) for name in choice or ())


def _last_two_parts(names: Iterable[str]) -> list[str]:
    return sorted({".".join(name.split(".")[-2:]) for name in names})


def _stacked_experts(module: Any) -> set[str]:
    return {
        f"{path}.{name}"
        for path, layer in module.named_modules()
        for name, weight in layer.named_parameters(recurse=False)
        if weight.ndim == 3 and min(weight.shape) > 1 and not isinstance(layer, nn.Conv1d)
    }


def _adapted(module: Any) -> set[str]:
    """The layers, and the weights that are adapted by themselves."""
    from peft.tuners.lora import LoraLayer, ParamWrapper

    return {
        f"{path.replace('.base_layer', '')}.{layer.parameter_name}"
        if isinstance(layer, ParamWrapper)
        else path
        for path, layer in module.named_modules()
        if isinstance(layer, LoraLayer)
    }


def _matches(name: str, paths: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for path in paths)


def _fused(name: str) -> str:
    return re.sub(r"\w+$", lambda last: FUSED_NAMES.get(last[0], last[0]), name)


def _new_adapter(module: Any, lora: LoraConfig, experts: set[str]) -> Any:
    import peft

    layers = dict(module.named_modules())
    names = () if isinstance(lora.target_modules, str) else lora.target_modules
    of_experts = [name for name in names if not _matches(name, layers) and _matches(_fused(name), experts)]
    stacked = [_fused(name) for name in of_experts]
    for name, whole in zip(of_experts, stacked, strict=True):
        if name != whole and whole.endswith("gate_up_proj") and stacked.count(whole) == 1:
            raise ConfigError(
                f"lora.target_modules has {name!r}, which in this model's experts is half of {whole!r}. Name "
                "both halves or neither."
            )
    try:
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM" if module.can_generate() else None,
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=[name for name in names if name not in of_experts]
            if names
            else _for_peft(lora.target_modules),
            target_parameters=sorted(set(stacked)) or None,
            exclude_modules=_for_peft(lora.exclude_modules),
            init_lora_weights=lora.init == "kaiming" or "gaussian",
        )
        wrapper: Any = peft.get_peft_model(module, settings).eval()
    except (ValueError, OSError, RuntimeError) as error:
        raise ConfigError(f"Cannot add the LoRA adapter: {error!s:.500}") from error
    _unwrap_broken_routers(wrapper)
    if lora.init == "xavier":
        for name, weight in module.named_parameters():
            if ".lora_A." in name:  # stacked experts' matrices have `rank` rows each
                nn.init.normal_(weight, std=(2 / (weight.shape[1] + lora.rank)) ** 0.5)
    if lora.fused:
        fused_lora.start_equal(module)
    adapted = _adapted(module)
    # peft is content if any one name matches.
    if unmatched := [
        name
        for name in names
        if not any(_matches(each, adapted) for each in (name, _fused(name), f"{name}.weight"))
    ]:
        raise ConfigError(f"lora.target_modules has {unmatched}, which match no layer of the model.")
    return wrapper


def _for_peft(names: str | tuple[str, ...] | None) -> Any:
    return list(names) if isinstance(names, tuple) else names


def _unwrap_broken_routers(wrapper: Any) -> None:
    """Wrapped by peft, the routers of some families hide a buffer from their layer, or return too much."""
    from peft.tuners.lora import LoraLayer, ParamWrapper

    module, settings = wrapper.get_base_model(), wrapper.active_peft_config
    layers = {path: layer for path, layer in module.named_modules() if isinstance(layer, LoraLayer)}
    routers = [path for path in layers if path.endswith((".gate", ".router"))]
    if not routers or _runs(module):
        return
    for path in routers:
        module.set_submodule(path, layers.pop(path).get_base_layer())
    adapted = _adapted(module)
    settings.target_parameters = [
        name for name in settings.target_parameters or () if _matches(name, adapted)
    ]
    if isinstance(settings.target_modules, str) or any(
        _matches(name, routers) for name in settings.target_modules
    ):
        settings.target_modules = [path for path in layers if not isinstance(layers[path], ParamWrapper)]


@torch.no_grad()
def _runs(module: Any) -> bool:
    try:
        module(torch.zeros(1, 1, dtype=torch.int64), use_cache=False)
    except AttributeError:
        return False
    return True


def _saved_adapter(
    module: Any, config: ArcticRLClientConfig, lora: LoraConfig, path: str, *, for_training: bool
) -> Any:
    from arctic_core.engine.loading import saved_adapters

    try:
        settings = saved_adapters.read_settings(path)
        if config.log_prob_gpus and config.training_gpus and saved_adapters.changes_the_base(settings):
            raise ValueError("it changes the model's own weights, so turning it off gives no reference model")
        wrapper = saved_adapters.load(config, module, path, settings, fp32=for_training)
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot start from lora.adapter_path={path!r}: {str(error).rstrip('.'):.500}. Give a LoRA "
            f"adapter of {config.model_name!r}; or merge this one with peft, and use that as model_name."
        ) from error
    if (settings.r, settings.lora_alpha) != (lora.rank, lora.alpha):
        raise ConfigError(
            f"{path} does not have rank={lora.rank} and alpha={lora.alpha}. Set lora.rank={settings.r} and "
            f"lora.alpha={settings.lora_alpha}."
        )
    return wrapper


@contextmanager
def adapter_off(module: Any) -> Iterator[None]:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    kinds = (BaseTunerLayer, AuxiliaryTrainingWrapper)
    layers = [layer for layer in module.modules() if isinstance(layer, kinds)]
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    for layer in layers:
        layer.enable_adapters(False)
    for weight in trained:  # peft's switch also freezes them, which FSDP would remember
        weight.requires_grad_()
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def merged_model(config: ArcticRLClientConfig, adapter_folder: Path) -> Any:
    """A new model on the CPU, so that the weights in training are never rounded by a merge."""
    from arctic_core.engine.loading import saved_adapters

    with _seeded_and_quiet(config.seed):
        base = pretrained.load_module(config, torch.float32, whole=True)
        embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
        path = str(adapter_folder)
        wrapper = saved_adapters.load(config, base, path, saved_adapters.read_settings(path), fp32=True)
        adapted = base.get_input_embeddings() is not embedding or base.get_output_embeddings() is not head
        if adapted and head.weight is embedding.weight:  # a merge into one would change the other
            head.weight = nn.Parameter(head.weight.clone())
        share_text_layers(wrapper.merge_and_unload(), base)
    return base
