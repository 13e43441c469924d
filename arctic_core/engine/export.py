"""Hugging Face folders: a whole model, a LoRA adapter, or the two merged."""

import shutil
from pathlib import Path
from typing import Any

from arctic_core.config import ArcticRLClientConfig
from arctic_core.engine.loading import load_tokenizer
from arctic_core.engine.lora import merged_model


def write_model(folder: Path, module: Any, tokenizer: Any | None, **options: Any) -> None:
    # transformers loads generation configs that it refuses to save, such as top_k without do_sample.
    generation = module.generation_config
    module.generation_config = type(generation)()
    try:
        module.save_pretrained(folder, **options)
    finally:
        module.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def write_adapter(folder: Path, wrapper: Any, **options: Any) -> None:
    wrapper.save_pretrained(folder, save_embedding_layers=False, **options)
    (folder / "README.md").unlink(missing_ok=True)  # a model card of blanks


def merge_adapter(config: ArcticRLClientConfig, folder: Path) -> None:
    """Replace the adapter in `folder` with the merged model."""
    module = merged_model(config, folder)
    shutil.rmtree(folder)
    write_model(folder, module, load_tokenizer(config))
