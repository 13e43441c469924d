"""Exports at the paths that the frameworks choose, where a checkpoint or an earlier export may be."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from arctic_core import CheckpointError, folders

FILE_LIST = ".arctic-export.json"


def place_export(folder: Path, write: Callable[[Path], object]) -> None:
    """An earlier export stays until the new one is whole. Any other file stays for good."""
    with folders.scratch(folder.parent, folder.name) as draft:
        write(new := draft / "export")
        names = sorted(str(file.relative_to(new)) for file in new.rglob("*") if file.is_file())
        if taken := [name for name in set(names) - set(_listed(folder)) if (folder / name).exists()]:
            raise CheckpointError(
                f"Cannot export to {folder}, which has a {min(taken)} already. Move it away."
            )
        delete_export(folder)
        folders.write_file((folder if folder.exists() else new) / FILE_LIST, json.dumps(names))
        if not folder.exists():
            new.rename(folder)
            return
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).rename(folder / name)


def _listed(folder: Path) -> list[str]:
    with suppress(OSError, ValueError):
        names = json.loads((folder / FILE_LIST).read_bytes())
        return [name for name in names if (folder / name).resolve().is_relative_to(folder.resolve())]
    return []


def delete_export(folder: Path) -> None:
    folders.clear_scratch(folder.parent)
    for name in (*_listed(folder), FILE_LIST):
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents:
            folders.remove_if_empty(folder / parent)


def write_tokenizer(folder: Path, tokenizer: Any, chat_template: str | None) -> None:
    """The one that the framework made its prompts with, in place of the model's own."""
    stock, tokenizer.chat_template = tokenizer.chat_template, chat_template or tokenizer.chat_template
    try:
        # A processor would prefer the model's template in this older form.
        (folder / "chat_template.json").unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
    finally:
        tokenizer.chat_template = stock
