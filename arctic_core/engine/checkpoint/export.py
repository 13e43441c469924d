"""Hugging Face folders: a whole model, a LoRA adapter, or the two merged."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from arctic_core.api.batch import split_by_budget
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.engine.checkpoint.stored_layout import in_stored_layout
from arctic_core.engine.loaded_model import LoadedModel
from arctic_core.engine.loading.lora import merged_model
from arctic_core.engine.loading.pretrained import find_source
from arctic_core.engine.loading.source import Source
from arctic_core.engine.loading.stored_weights import StoredWeights
from arctic_core.engine.model.causal_lm import CausalLM
from arctic_core.errors import CheckpointError
from arctic_core.folders import new_folder

SHARD_BYTES = 5 << 30


def export(trainer: LoadedModel, path: str, *, adapter_only: bool) -> None:
    source = trainer.model.source
    if not source.folder.is_dir():
        raise CheckpointError(
            f"An export takes the model's other tensors and files from {source.folder}, which is gone. "
            "Put it back; save_checkpoint works without it."
        )
    # The folder stands for the revision that was loaded, whatever the repository has gained since.
    pinned = trainer.config.replace(model_name=str(source.folder))
    if (model := _whole_model(trainer, pinned)) is None:
        return
    with new_folder(path) as draft:
        if pinned.head != "lm":  # its class is not the source's, so neither is its layout
            (model.adapter.merge_and_unload() if model.adapter else model.module).save_pretrained(draft)
            if trainer.tokenizer is not None:
                trainer.tokenizer.save_pretrained(draft)
            return
        if model.adapter is None:
            _write_model(draft, model.module, source)
            return
        from arctic_core.engine.loading import saved_adapters

        saved_adapters.write(draft, pinned, model.adapter, trainer.config.model_name)
        if not adapter_only:
            merge_adapter(pinned, draft, source)
        elif trainer.tokenizer is not None:
            trainer.tokenizer.save_pretrained(draft)


def merge_adapter(config: ArcticRLClientConfig, folder: Path, source: Source | None = None) -> None:
    """Replace the adapter in `folder` with the merged model."""
    try:
        module = merged_model(config, folder)
    except (ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"Cannot merge the adapter: {str(error).rstrip('.'):.500}. Export it with adapter_only=True."
        ) from error
    shutil.rmtree(folder)
    folder.mkdir()
    _write_model(folder, module, source or find_source(config))


def _whole_model(trainer: LoadedModel, config: ArcticRLClientConfig) -> CausalLM | None:
    """Of several workers, the first gathers it into the host's memory."""
    is_merged_in_place = config.head != "lm" and config.lora
    if trainer.shards.world_size == 1 and not is_merged_in_place:
        return trainer.model
    config = config.replace(dtype="float32") if is_merged_in_place else config
    model = None if trainer.shards.rank else CausalLM(config, torch.device("cpu"), fp32_weights=True)
    targets = model.tensors() if model else {}
    for name, tensor in trainer.model.tensors().items():
        whole = trainer.shards.all_gather(tensor)
        if model:
            targets[name].copy_(whole)
    return model


def _write_model(folder: Path, module: Any, source: Source) -> None:
    """The source again, with the model's weights, and all of it in fp32."""
    stored = StoredWeights(source)
    source.copy_other_files(folder, stored.files)
    _write_tensors(folder, in_stored_layout(module, stored))
    config = _describing_fp32(json.loads(source.file("config.json").read_bytes()))
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = "float32"
    config.pop("transformers_weights", None)
    head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
    if head is not None and head.weight is not embedding.weight:
        for own, loaded in (
            (config, module.config),
            (config.get("text_config"), module.config.get_text_config()),
        ):
            if own and getattr(loaded, "tie_word_embeddings", False):
                own["tie_word_embeddings"] = False
    _write_json(folder / "config.json", config)


def _describing_fp32(config: dict[str, Any]) -> dict[str, Any]:
    described: dict[str, Any] = {}
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            described[key] = "float32"
        elif key != "quantization_config":
            described[key] = _describing_fp32(value) if isinstance(value, dict) else value
    return described


def _write_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    names = list(tensors)
    dtypes = {
        name: torch.float32 if each.is_floating_point() else each.dtype for name, each in tensors.items()
    }
    sizes = [tensors[name].numel() * dtypes[name].itemsize for name in names]
    shards = [names[run] for run in split_by_budget(sizes, SHARD_BYTES, len(names))]
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        # Copies, because safetensors refuses tensors that share memory, as tied weights and experts do.
        copies = {
            name: tensors[name].to("cpu", dtypes[name], copy=True, memory_format=torch.contiguous_format)
            for name in shard
        }
        save_file(copies, folder / file, {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": files}
        _write_json(folder / "model.safetensors.index.json", index)


def _write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
