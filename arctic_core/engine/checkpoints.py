"""Checkpoints on disk. `docs/checkpoints.md` describes the format.

Tensor files get a fresh name at each save, and the manifest that names them is swapped in last. So a
folder always holds one whole checkpoint or none, even when a save over an older one is cut short.
"""

import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from arctic_core.config import ArcticRLClientConfig
from arctic_core.engine.shards import Shards
from arctic_core.errors import ArcticError, CheckpointError
from arctic_core.settings import Settings

# One worker writes a file for each part, and several a folder of torch's distributed format.
WHOLE_FORMAT, SHARDED_FORMAT = 1, 2
MANIFEST = "arctic_checkpoint.json"
OWN_FILE = re.compile(r"(model|optimizer|manifest)-[0-9a-f]{32}\.(safetensors|shards|tmp)")


class Manifest(Settings):
    error_type = CheckpointError

    format_version: int
    model_name: str
    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{8}$")]
    save_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    saved_at_ns: int
    global_step: NonNegativeInt
    sampler_state: dict[str, Any] | None
    lora_alpha: int | None = None
    num_files: dict[str, int] | None = None
    """In each part's folder. torch would read a folder that lacks some as a smaller tensor."""

    def file_name(self, part: str) -> str:
        return f"{part}-{self.save_id}.{'shards' if self.format_version == SHARDED_FORMAT else 'safetensors'}"


@contextmanager
def _reporting(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError) as error:
        raise CheckpointError(f"Cannot {action}: {str(error).rstrip('.')}. {remedy}") from error


@dataclass(frozen=True)
class SavedCheckpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def read(cls, folder: Path) -> "SavedCheckpoint":
        with _reporting(f"read {folder / MANIFEST}", "Use another checkpoint."):
            values = json.loads((folder / MANIFEST).read_bytes())
            version = values.get("format_version") if isinstance(values, dict) else None
            if version not in (WHOLE_FORMAT, SHARDED_FORMAT):
                raise ValueError(
                    f"its format version is {version!r}, and this release of arctic-plugins reads up to "
                    f"{SHARDED_FORMAT}; upgrade to read it"
                )
            return cls(folder, Manifest.parse(values))

    @contextmanager
    def _reading(self, part: str) -> Iterator[Path]:
        path = self.folder / self.manifest.file_name(part)
        with _reporting(f"read {path}", "Use another checkpoint, or copy this one again."):
            yield path

    def shapes(self, part: str) -> dict[str, tuple[int, ...]]:
        with self._reading(part) as path:
            if self.manifest.format_version == WHOLE_FORMAT:
                return {name: tuple(tensor.shape) for name, tensor in load_file(path).items()}
            from arctic_core.engine import sharded_files

            if (found := _count_files(path)) != (expected := (self.manifest.num_files or {}).get(part)):
                raise ValueError(f"it has {found} of its {expected} files")
            return sharded_files.shapes(path) if found else {}

    def read_into(self, part: str, tensors: Mapping[str, Tensor], shards: Shards) -> None:
        with self._reading(part) as path:
            if self.manifest.format_version == SHARDED_FORMAT:
                from arctic_core.engine import sharded_files

                return sharded_files.read_into(path, tensors)
            mapped = load_file(path)  # which takes no memory of its own
            for name, tensor in tensors.items():
                shards.local(tensor).copy_(shards.own_rows(mapped[name], like=tensor))
        return None


def _count_files(folder: Path) -> int:
    return len(list(folder.glob("shard-*.safetensors")))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _remove_own_files(folder: Path, unless: str | None = None) -> None:
    for file in folder.iterdir():
        if OWN_FILE.fullmatch(file.name) and not (unless and unless in file.name):
            _remove(file)


def _write_shards(folder: Path, tensors: Mapping[str, Tensor], shards: Shards) -> int:
    from arctic_core.engine import sharded_files

    shards.share()
    if tensors:
        sharded_files.write(folder, tensors)
    counts = shards.share(_count_files(folder))
    if tensors and set(counts) != {shards.count}:
        raise OSError("the workers do not all see the same folder")
    return int(counts[0])


def _write(
    folder: Path, manifest: Manifest, parts: Mapping[str, Mapping[str, Tensor]], shards: Shards
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f"manifest-{manifest.save_id}.tmp"
    files = {part: folder / manifest.file_name(part) for part in parts}
    try:
        if shards.count > 1:
            counts = {part: _write_shards(files[part], tensors, shards) for part, tensors in parts.items()}
            manifest = manifest.replace(num_files=counts)
        else:
            for part, tensors in parts.items():
                save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, files[part])
                _flush(files[part])
        if shards.rank:
            return
        draft.write_text(manifest.model_dump_json(indent=2, exclude_defaults=True), encoding="utf-8")
        _flush(draft)
        draft.replace(folder / MANIFEST)
    except Exception:
        for file in (draft, *files.values()):
            with suppress(OSError):  # the other workers are removing them too
                _remove(file)
        raise
    _flush(folder)
    _remove_own_files(folder, unless=manifest.save_id)


class CheckpointStore:
    """Saves and finds one run's checkpoints. Folder names hold the run's id, so runs can share a root."""

    def __init__(self, config: ArcticRLClientConfig, shards: Shards) -> None:
        self._config = config
        self._shards = shards
        self._root = Path(config.checkpoint_path or "checkpoints")
        self._run_id = uuid.uuid4().hex[:8]

    def save(
        self,
        path: str | None,
        parts: Mapping[str, Mapping[str, Tensor]],
        global_step: int,
        sampler_state: dict[str, Any] | None,
    ) -> str:
        self._run_id, save_id = self._shards.from_first((self._run_id, uuid.uuid4().hex))
        folder = Path(path) if path else self._root / f"step_{global_step}-{self._run_id}"
        manifest = Manifest(
            format_version=SHARDED_FORMAT if self._shards.count > 1 else WHOLE_FORMAT,
            model_name=self._config.model_name,
            run_id=self._run_id,
            save_id=save_id,
            saved_at_ns=time.time_ns(),
            global_step=global_step,
            sampler_state=sampler_state,
            lora_alpha=self._config.lora.alpha if self._config.lora else None,
        )
        with _reporting(
            f"save to {folder}", "Earlier checkpoints are intact; free space or give another path."
        ):
            _write(folder, manifest, parts, self._shards)
            if path is None and self._config.keep_checkpoints and self._shards.rank == 0:
                self._prune(folder, self._config.keep_checkpoints)
        return str(folder)

    def _prune(self, newest: Path, keep: int) -> None:
        older = []
        for folder in self._root.iterdir():
            if folder != newest and re.fullmatch(rf"step_\d+-{self._run_id}", folder.name):
                with suppress(ArcticError):
                    older.append(SavedCheckpoint.read(folder))
        older.sort(key=lambda saved: -saved.manifest.saved_at_ns)
        for saved in older[keep - 1 :]:
            self.delete(str(saved.folder))

    def delete(self, path: str) -> None:
        folder = Path(path)
        with _reporting(f"delete the checkpoint in {folder}", "Give a path that save_checkpoint returned."):
            (folder / MANIFEST).unlink()
            _remove_own_files(folder)
        with suppress(OSError):  # the user has put files of their own there
            folder.rmdir()

    def open(self, path: str | None) -> SavedCheckpoint:
        """The checkpoint in `path`, or the most recently saved one among its subfolders."""
        folder = Path(path) if path else self._root
        if (folder / MANIFEST).exists():
            return SavedCheckpoint.read(folder)
        found = [SavedCheckpoint.read(manifest.parent) for manifest in folder.glob(f"*/{MANIFEST}")]
        if not found:
            raise CheckpointError(
                f"There is no checkpoint in {folder}. Give a path that save_checkpoint returned. (To start "
                "from a Hugging Face folder, use it as model_name.)"
            )
        return max(found, key=lambda saved: saved.manifest.saved_at_ns)

    def continue_run(self, saved: SavedCheckpoint) -> None:
        self._run_id = saved.manifest.run_id
