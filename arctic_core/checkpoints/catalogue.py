"""Names a run's checkpoints, finds the latest and says which to prune. A store moves their contents.

Each checkpoint is a folder with one record, which is written last. A run takes a new id whenever it loads,
so it never saves under a name that is taken.
"""

import json
import logging
import time
import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import NonNegativeInt

from arctic_core.api.validated import Settings
from arctic_core.checkpoints.origin import Origin
from arctic_core.errors import CheckpointError
from arctic_core.folders import write_file

logger = logging.getLogger(__name__)

DEFAULT_ROOT = "checkpoints"


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


class Record(Settings):
    error_type = CheckpointError
    file_name: ClassVar[str]
    present_format: ClassVar[int]
    folder_pattern: ClassVar[str] = "step_{step}-{run_id}"
    if_missing: ClassVar[str] = ""

    format_version: int
    run_id: str
    saved_at_ns: int
    global_step: NonNegativeInt
    origin: Origin | None = None
    ancestors: dict[str, int] = {}  # noqa: RUF012 (pydantic copies it)
    """The runs that this one has resumed, each with the time up to which it counts as ours."""

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return (folder / cls.file_name).exists()

    @classmethod
    def migrate(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The fields of a record in an older format."""
        return values

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            values = json.loads((folder / cls.file_name).read_bytes())
            version = values.get("format_version") if isinstance(values, dict) else None
            if version not in range(1, cls.present_format + 1):
                raise ValueError(
                    f"its format version is {version!r}, and this release of arctic-plugins reads up to "
                    f"{cls.present_format}; upgrade to read it"
                )
            checksum, is_old = values.pop("checksum", None), version != cls.present_format
            record = cls.parse(cls.migrate(dict(values)) if is_old else values)
            if checksum != (None if is_old else _checksum(values)):
                raise ValueError("it is damaged, as its checksum shows")
        except (OSError, ValueError, RecursionError, CheckpointError) as error:
            raise CheckpointError(
                f"Cannot read {folder / cls.file_name}: {str(error).rstrip('.')}. Use another checkpoint."
            ) from error
        return record

    def write(self, folder: Path) -> None:
        values = self.model_dump(mode="json")
        write_file(folder / self.file_name, json.dumps(values | {"checksum": _checksum(values)}, indent=2))

    @property
    def automatic_name(self) -> str:
        return self.folder_pattern.format(step=self.global_step, run_id=self.run_id)

    @property
    def lineage(self) -> dict[str, int]:
        return self.ancestors | {self.run_id: self.saved_at_ns}

    def is_among(self, lineage: dict[str, int]) -> bool:
        return self.saved_at_ns <= lineage.get(self.run_id, -1)


R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Entry(Generic[R]):
    folder: Path
    record: R
    is_resumed: bool = False
    """Whether the run that loads it is its run, going on. Otherwise it is a branch, and owns none of it."""


class Catalogue(Generic[R]):
    def __init__(
        self, kind: type[R], root: str | Path | None, origin: Origin, run_id: str | None = None
    ) -> None:
        self.kind = kind
        self.root = Path(root or DEFAULT_ROOT).absolute()
        self.origin = origin
        self.run_id = run_id or uuid.uuid4().hex[:8]
        self._ancestors: dict[str, int] = {}
        self._own_ids: set[str] = set()

    def new_record(self, global_step: int, **fields: Any) -> R:
        self._own_ids.add(self.run_id)
        return self.kind(
            format_version=self.kind.present_format,
            run_id=self.run_id,
            saved_at_ns=time.time_ns(),
            global_step=global_step,
            origin=self.origin,
            ancestors=self._ancestors,
            **fields,
        )

    def folder_for(self, record: R, path: str | None = None) -> Path:
        return Path(path) if path else self.root / record.automatic_name

    def entries(self, root: Path) -> tuple[list[Entry[R]], list[CheckpointError]]:
        """The checkpoints in `root`, oldest first, and why any others cannot be read."""
        found, errors = [], []
        for folder in root.glob("*"):
            try:
                if self.kind.is_in(folder):
                    found.append(Entry(folder, self.kind.read(folder)))
            except CheckpointError as error:
                errors.append(error)
            except OSError:  # another user's folder
                continue
        return sorted(found, key=lambda entry: entry.record.saved_at_ns), errors

    def find(self, path: str | None) -> Entry[R]:
        """The checkpoint in `path`, or the latest of this model and adapter among its subfolders."""
        root = Path(path) if path else self.root
        if self.kind.is_in(root):
            return Entry(root, self.kind.read(root))
        found, errors = self.entries(root)
        if not found:
            raise next(iter(errors), None) or CheckpointError(
                f"There is no checkpoint in {root}. Give a path that save_checkpoint returned. "
                + self.kind.if_missing
            )
        for error in errors:
            logger.warning("Passing over a checkpoint. %s", error)
        own = [entry for entry in found if entry.record.run_id in self._own_ids]
        fitting = own or [entry for entry in found if not self.origin.differences(entry.record.origin)]
        latest = (fitting or found)[-1]
        is_resumed = all(entry.record.is_among(latest.record.lineage) for entry in fitting)
        if not (is_resumed or own):
            logger.warning(
                "%s holds several runs of this model. Loading the most recent checkpoint, %s; none of their "
                "checkpoints will be pruned. Give each run its own checkpoint_path.",
                root,
                latest.folder.name,
            )
        return Entry(latest.folder, latest.record, is_resumed)

    def check_origin(self, entry: Entry[R], more_differences: Sequence[str] = ()) -> None:
        if differences := [*self.origin.differences(entry.record.origin), *more_differences]:
            raise CheckpointError(
                f"The checkpoint in {entry.folder} belongs to another run: {'; '.join(differences)}. Use its "
                "settings to load it, or give this run a folder of its own."
            )

    def continue_from(self, entry: Entry[R], *, weights_only: bool = False) -> None:
        if entry.is_resumed and not weights_only:
            self._ancestors = self._ancestors | entry.record.lineage
        if self.run_id in self._own_ids:
            self._ancestors = self._ancestors | {self.run_id: time.time_ns()}
        self.run_id = uuid.uuid4().hex[:8]

    def surplus(self, newest: Path, num_to_keep: int | None) -> list[Path]:
        """This run's checkpoints with automatic names, but for the last few."""
        if not num_to_keep or num_to_keep < 0:
            return []
        older = [
            entry.folder
            for entry in self.entries(self.root)[0]
            if entry.folder != newest
            and entry.folder.name == entry.record.automatic_name
            and (entry.record.run_id == self.run_id or entry.record.is_among(self._ancestors))
        ]
        return older[: max(0, len(older) + 1 - num_to_keep)]
