"""The engine's checkpoints on disk. `docs/checkpoints.md` describes the format.

Tensor files get a fresh name at each save, and the manifest that names them is swapped in last. So a
folder always holds one whole checkpoint or none, even when a save over an older one is cut short.
"""

import re
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from arctic_core import folders
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.checkpoints import Catalogue, Entry, Origin, Record
from arctic_core.engine.checkpoint.checksums import checksum
from arctic_core.engine.distributed.shards import Shards
from arctic_core.errors import CheckpointError

OWN_FILE = re.compile(
    r"(model|optimizer|manifest)-[0-9a-f]{32}\.(safetensors|shards|tmp)|\.arctic_checkpoint\.json\.tmp"
)
DRAFT_KIND = "saving"

Parts = Mapping[str, Mapping[str, Tensor]]


class Manifest(Record):
    file_name = "arctic_checkpoint.json"
    present_format = 3
    if_missing = "(To start from a Hugging Face folder, use it as model_name.)"

    save_id: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    sampler_state: dict[str, Any] | None
    num_files: dict[str, int] | None = None
    """In each part's folder, if several workers saved. torch takes missing files for a smaller tensor."""
    checksums: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)

    @classmethod
    def migrate(cls, values: dict[str, Any]) -> dict[str, Any]:
        alpha = values.pop("lora_alpha", None)
        lora = {"alpha": str(alpha)} if alpha else {"rank": "0"}
        origin = {"model_name": values.pop("model_name", None), "lora": lora}
        return values | {"origin": origin}

    def part_name(self, part: str) -> str:
        return f"{part}-{self.save_id}.{'safetensors' if self.num_files is None else 'shards'}"


@contextmanager
def _as_checkpoint_error(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError) as error:
        raise CheckpointError(f"Cannot {action}: {str(error).rstrip('.')}. {remedy}") from error


def _shard_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.safetensors"))


@dataclass(frozen=True)
class SavedCheckpoint(Entry[Manifest]):
    @contextmanager
    def _reading(self, part: str) -> Iterator[Path]:
        path = self.folder / self.record.part_name(part)
        with _as_checkpoint_error(f"read {path}", "Use another checkpoint, or copy this one again."):
            yield path

    def verify(self, part: str, shards: Shards) -> None:
        """The workers divide the files among them. Formats 1 and 2 have no checksums."""
        with self._reading(part) as path:
            if (num_files := self.record.num_files) is not None:
                found, expected = len(_shard_files(path)), num_files.get(part)
                if found != expected:
                    raise ValueError(f"it has {found} of its {expected} files")
            names = sorted(name for name in self.record.checksums if name.startswith(path.name))
            for name in names[shards.rank :: shards.world_size]:
                if checksum(self.folder / name) != self.record.checksums[name]:
                    raise ValueError("it is damaged, as its checksum shows")

    def shapes(self, part: str) -> dict[str, tuple[int, ...]]:
        with self._reading(part) as path:
            if self.record.num_files is None:
                return {name: tuple(tensor.shape) for name, tensor in load_file(path).items()}
            from arctic_core.engine.checkpoint import dcp

            return dcp.shapes(path) if self.record.num_files[part] else {}

    def read_into(self, part: str, tensors: Mapping[str, Tensor], shards: Shards) -> None:
        with self._reading(part) as path:
            if self.record.num_files is not None:
                from arctic_core.engine.checkpoint import dcp

                dcp.read_into(path, tensors)
                return
            mapped = load_file(path)  # which takes no memory of its own
            for name, tensor in tensors.items():
                shards.local(tensor).copy_(shards.own_rows(mapped[name], like=tensor))


def _write_whole(draft: Path, manifest: Manifest, parts: Parts) -> Manifest:
    pending = {}
    with ThreadPoolExecutor(1) as meanwhile:  # a file's checksum is taken while the disk takes the file
        for part, tensors in parts.items():
            file = draft / manifest.part_name(part)
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
            pending[file.name] = meanwhile.submit(checksum, file)
            folders.flush(file)
    return manifest.replace(checksums={name: each.result() for name, each in pending.items()})


def _write_shards(draft: Path, manifest: Manifest, parts: Parts, shards: Shards) -> Manifest:
    from arctic_core.engine.checkpoint import dcp

    manifest, num_files, own = manifest.replace(num_files={}), {}, {}
    for part, tensors in parts.items():
        folder = draft / manifest.part_name(part)
        shards.barrier()
        if tensors:
            dcp.write(folder, tensors)
        files = _shard_files(folder)
        if tensors and set(shards.all_gather_scalar(len(files))) != {shards.world_size}:
            raise OSError("the workers do not all see the same folder")
        num_files[part] = len(files)
        for file in files[shards.rank :: shards.world_size]:
            folders.flush(file)
            own[f"{folder.name}/{file.name}"] = checksum(file)
    shards.barrier()
    return manifest.replace(num_files=num_files, checksums=dcp.merged(own))


def _remove_own_files(folder: Path, unless: str | None = None) -> None:
    for file in folder.iterdir():
        if OWN_FILE.fullmatch(file.name) and not (unless and unless in file.name):
            folders.remove(file)


def _remove_stale_files(folder: Path) -> None:
    """Remove the tensor files that the folder's manifest does not name, unless it cannot be read."""
    with suppress(CheckpointError, OSError):
        _remove_own_files(folder, unless=Manifest.read(folder).save_id if Manifest.is_in(folder) else None)


def _clear_crashed_saves(checkpoint_folders: list[Path]) -> None:
    tidied = []
    for draft in folders.abandoned_drafts(checkpoint_folders, DRAFT_KIND):
        _remove_stale_files(draft.parent)
        tidied.append(draft.parent)
    for folder in tidied:
        folders.remove_if_empty(folder)


class CheckpointStore:
    """Of several workers, the first keeps the catalogue."""

    def __init__(self, config: ArcticRLClientConfig, shards: Shards) -> None:
        self.catalogue = Catalogue(Manifest, config.checkpoint_path, Origin.of(config))
        self._num_to_keep = config.keep_checkpoints
        self._shards = shards

    def save(
        self, path: str | None, parts: Parts, global_step: int, sampler_state: dict[str, Any] | None
    ) -> str:
        shards = self._shards
        manifest = shards.broadcast(
            self.catalogue.new_record(global_step, save_id=uuid.uuid4().hex, sampler_state=sampler_state)
        )
        folder = self.catalogue.folder_for(manifest, path)
        remedy = "Earlier checkpoints are intact; free space or give another path."
        with _as_checkpoint_error(f"save to {folder}", remedy), ExitStack() as clean_up:
            own_draft = Path()
            if shards.rank == 0:
                _clear_crashed_saves(list(folder.parent.glob("*")))
                if not folder.exists():
                    clean_up.callback(folders.remove_if_empty, folder)
                own_draft = clean_up.enter_context(folders.draft(folder, "checkpoint", DRAFT_KIND))
                clean_up.callback(_remove_stale_files, folder)
            draft = shards.broadcast(own_draft)
            if shards.world_size > 1:
                manifest = _write_shards(draft, manifest, parts, shards)
            else:
                manifest = _write_whole(draft, manifest, parts)
            if shards.rank == 0:
                for file in list(draft.iterdir()):
                    file.replace(folder / file.name)
                manifest.write(folder)
        if path is None and shards.rank == 0:
            for older in self.catalogue.surplus(folder, self._num_to_keep):
                self.delete(str(older))
        return str(folder)

    def delete(self, path: str) -> None:
        folder = Path(path)
        _clear_crashed_saves([folder])
        remedy = "Give a path that save_checkpoint returned."
        with _as_checkpoint_error(f"delete the checkpoint in {folder}", remedy):
            (folder / Manifest.file_name).stat()
            # The manifest goes last, so that the next pruning finishes one that was cut short.
            _remove_own_files(folder)
            (folder / Manifest.file_name).unlink()
        folders.remove_if_empty(folder)

    def open(self, path: str | None) -> SavedCheckpoint:
        found = self._shards.broadcast(None if self._shards.rank else self.catalogue.find(path))
        assert found is not None
        return SavedCheckpoint(found.folder, found.record, found.is_resumed)
