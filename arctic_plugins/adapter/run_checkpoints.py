"""A framework's folder of `global_step_<n>` checkpoints: which run in it goes on, and what that run owns.

Both frameworks write over whatever is in their folder. So a run that does not continue the one that is
there gets a subfolder, `run_<n>`, and a record in each step's folder says whose it is.
"""

import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock, Timeout

from arctic_core import Catalogue, CheckpointError, ConfigError, Entry, Origin, Record, folders
from arctic_plugins.adapter import adaptive_kl
from arctic_plugins.adapter.critic import CRITIC
from arctic_plugins.adapter.notices import notify
from arctic_plugins.adapter.rescue import Rescue

# The second is that of verl's SFT trainer.
LOADER_STATES = ("data.pt", "data_0.pt")
# What either framework keeps in a step's folder, beside the policy's own folder.
STATE_FILES = (
    "trainer_state.pt",
    "fully_async_state.pt",
    "lora_train_meta.json",
    adaptive_kl.FILE,
    *LOADER_STATES,
)
# The prompts and rollouts that verl's asynchronous trainers have yet to train on, and its draft of them.
QUEUE_FOLDER, QUEUE_DRAFT = "transfer_queue", "transfer_queue.tmp"
EXPORT_OWNERS = ".arctic-exported-by"
DRAFT_KIND = "step"
# A run that was just killed may take a moment to let go of its folder.
LOCK_WAIT_S = 5


@dataclass(frozen=True)
class Layout:
    """What differs between the frameworks. The texts are settings, for messages."""

    latest_file: str
    folder_key: str
    fresh: str
    from_path: str


class Part(NamedTuple):
    """A model in a step's folder. `delete` takes that folder."""

    num_to_keep: int | None
    delete: Callable[[Path], None]


def _checksums(folder: Path) -> dict[str, int]:
    files = chain((folder / name for name in STATE_FILES), (folder / QUEUE_FOLDER).rglob("*"))
    return {str(file.relative_to(folder)): zlib.crc32(file.read_bytes()) for file in files if file.is_file()}


class StepRecord(Record):
    file_name = "arctic_run.json"
    present_format = 1
    folder_pattern = "global_step_{step}"

    checksums: dict[str, int] = {}  # noqa: RUF012 (pydantic copies it)

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        if not re.fullmatch(r"global_step_\d+", folder.name):
            return False
        # Release 0.2 and the stock frameworks write no record.
        has_loader_state = any((folder / name).exists() for name in LOADER_STATES)
        is_unrecorded = has_loader_state and not folders.drafts(folder, DRAFT_KIND)
        return super().is_in(folder) or is_unrecorded

    @classmethod
    def read(cls, folder: Path) -> Self:
        if super().is_in(folder):
            return super().read(folder)
        step = _number(folder)
        return cls(format_version=1, run_id="unrecorded", saved_at_ns=step, global_step=step)


def _number(folder: Path) -> int:
    return int(folder.name.rpartition("_")[2])


def _is_later_run(folder: Path) -> bool:
    return bool(re.fullmatch(r"run_0*[1-9]\d*", folder.name))


class RunCheckpoints:
    """Decides at once where the run starts and saves. `close` lets other runs have its folders."""

    def __init__(
        self,
        layout: Layout,
        root: str,
        origin: Origin,
        resume: bool | str,
        *,
        saves: bool,
        has_critic: bool = False,
    ) -> None:
        """`resume` is whether to go on from the latest checkpoint, or the path of the one to go on from."""
        self._layout, self._saves = layout, saves
        self._root = Path(root).absolute()
        self._catalogue = Catalogue(StepRecord, self._root, origin)
        self._locks = ExitStack()
        self._earlier_ids: set[str] = set()
        start = self._named(resume) if isinstance(resume, str) else self._latest() if resume else None
        if start:
            self._verify(start)
        if start and has_critic and not (start.folder / CRITIC).is_dir():
            raise ConfigError(f"This run has a critic, and {start.folder} holds none. {self._remedy()}")
        continues = bool(start and start.is_resumed and self._is_last_step(start))
        if start and continues:
            self.folder, self._earlier_ids = start.folder.parent, set(start.record.lineage)
            if not self._lock(self.folder, "run", LOCK_WAIT_S):
                raise ConfigError(f"The run in {self.folder} is still going on. {self._remedy()}")
        else:
            self.folder = self._claim(self._root, "run", lambda each: not any(self._catalogue.entries(each)))
            if self.folder != self._root and saves:
                notify(f"{self._root} holds another run, so this one saves in {self.folder}.")
        self._catalogue.root = self.folder
        self.start = self.last_checkpoint = start.folder if start else None
        self.rescue = Rescue(self.folder)
        if start:
            # A run from a named checkpoint is a branch, and prunes none of the earlier ones.
            self._catalogue.continue_from(replace(start, is_resumed=continues and resume is True))
            notify(f"Resuming after step {start.record.global_step}, from {start.folder}.")

    def _remedy(self) -> str:
        return (
            f"To start anew beside it, pass --fresh to arctic-rl run, or set {self._layout.fresh}; or give "
            f"another {self._layout.folder_key}."
        )

    def _latest_in(self, place: Path) -> Entry[StepRecord] | None:
        """As in the frameworks, the user may point the marker at an earlier step, or delete it."""
        marker = place / self._layout.latest_file
        if not marker.exists():
            return None
        found, errors = self._catalogue.entries(place)
        if errors and not found:
            raise CheckpointError(f"{errors[0]} {self._remedy()}")
        for error in errors:
            notify(f"Passing over a checkpoint. {error}")
        marked = f"global_step_{marker.read_text(errors='replace').strip()}"
        return next((entry for entry in found if entry.folder.name == marked), found[-1] if found else None)

    def _latest(self) -> Entry[StepRecord] | None:
        """Of the last run to start that has this one's model, adapter, data and reward."""
        numbered = sorted(filter(_is_later_run, self._root.glob("run_*")), key=_number, reverse=True)
        other_runs = []
        for entry in filter(None, map(self._latest_in, (*numbered, self._root))):
            if (entry := self._compared(entry)).is_resumed:
                return entry
            other_runs.append(entry)
        if other_runs:
            raise ConfigError(self._refusal(other_runs[0]))
        return None

    def _compared(self, entry: Entry[StepRecord]) -> Entry[StepRecord]:
        return replace(entry, is_resumed=not self._catalogue.origin.differences(entry.record.origin))

    def _refusal(self, entry: Entry[StepRecord]) -> str:
        differences = self._catalogue.origin.differences(entry.record.origin)
        text = f"Cannot resume the run in {entry.folder.parent}: {'; '.join(differences)}. {self._remedy()}"
        if self._model_differences(entry):
            return text
        return f"{text} To train on from its weights all the same, set {self._layout.from_path}{entry.folder}"

    def _model_differences(self, entry: Entry[StepRecord]) -> list[str]:
        return self._catalogue.origin.replace(task={}).differences(entry.record.origin)

    def _named(self, path: str) -> Entry[StepRecord]:
        """The user has chosen it, so its data and reward may be others."""
        folder = Path(path).absolute()
        if not ((folder / StepRecord.file_name).exists() or StepRecord.is_in(folder)):
            raise ConfigError(f"There is no checkpoint in {folder}. Name a global_step_<n> folder.")
        entry = Entry(folder, StepRecord.read(folder))
        if differences := self._model_differences(entry):
            raise ConfigError(f"Cannot resume from {folder}: {'; '.join(differences)}. Use its settings.")
        return self._compared(entry)

    def _verify(self, entry: Entry[StepRecord]) -> None:
        """Both frameworks would go on without a lost file, from the first row of the data."""
        if damaged := entry.record.checksums.items() - _checksums(entry.folder).items():
            raise CheckpointError(
                f"{entry.folder / min(damaged)[0]} is missing or damaged. To resume from an earlier "
                f"checkpoint, set {self._layout.from_path}FOLDER. {self._remedy()}"
            )

    def _is_last_step(self, start: Entry[StepRecord]) -> bool:
        """Whether it is the last step of a run in our folder, so that saving there replaces nothing."""
        place, root = start.folder.parent.resolve(), self._root.resolve()
        last = max(map(_number, filter(StepRecord.is_in, place.iterdir())), default=0)
        is_in_root = place == root or (place.parent == root and _is_later_run(place))
        return is_in_root and last == start.record.global_step

    def _lock(self, place: Path, name: str, wait_s: float = 0) -> bool:
        try:
            if self._saves:
                place.mkdir(parents=True, exist_ok=True)
                lock = FileLock(place / f".arctic-{name}.lock", wait_s, thread_local=False)
                self._locks.enter_context(lock)
        except Timeout:
            return False
        except OSError as error:
            raise ConfigError(f"Cannot write to {place}: {error}. Give another folder.") from error
        return True

    def _claim(self, root: Path, name: str, is_free: Callable[[Path], bool]) -> Path:
        places = chain([root], (root / f"run_{number}" for number in count(2)))
        return next(place for place in places if is_free(place) and self._lock(place, name))

    def export_folder(self, given: str, outputs: tuple[str, ...]) -> Path:
        """For a framework that exports elsewhere. `outputs` are the patterns of what it writes there."""
        root = Path(given).absolute()
        if root.is_relative_to(self._root) and not root.is_relative_to(self.folder):
            root = self.folder / root.relative_to(self._root)

        def owners(place: Path) -> set[str]:
            with suppress(FileNotFoundError):
                return set((place / EXPORT_OWNERS).read_text(errors="replace").split())
            return set()

        def is_free(place: Path) -> bool:
            has_outputs = any(any(place.glob(pattern)) for pattern in outputs)
            return not has_outputs or bool(owners(place) & self._earlier_ids)

        place = self._claim(root, "exports", is_free)
        folders.write_file(place / EXPORT_OWNERS, " ".join([*self._earlier_ids, self._catalogue.run_id]))
        if place != root:
            notify(f"{root} holds another run's exports, so this run's go to {place}.")
        return place

    @contextmanager
    def saving(
        self, step: int, num_to_keep: int | None, delete_policy: Callable[[Path], None], *others: Part
    ) -> Iterator[Path]:
        """The framework fills the step's folder inside this. The `others` have limits of their own."""
        parts = [Part(num_to_keep, delete_policy), *others]

        def delete_state(folder: Path) -> None:
            for name in (QUEUE_FOLDER, QUEUE_DRAFT):
                shutil.rmtree(folder / name, ignore_errors=True)
            for name in (*STATE_FILES, StepRecord.file_name):
                (folder / name).unlink(missing_ok=True)

        def clear_drafts() -> None:
            parents = [each.parent for each in self.folder.glob(f"global_step_*/.*-{DRAFT_KIND}")]
            for draft in folders.abandoned_drafts(parents, DRAFT_KIND):
                if not (draft.parent / StepRecord.file_name).exists():
                    for part in parts:
                        part.delete(draft.parent)
                    delete_state(draft.parent)
            for parent in parents:
                folders.remove_if_empty(parent)

        clear_drafts()
        folder = self.folder / StepRecord.folder_pattern.format(step=step)
        with folders.draft(folder, "checkpoint", DRAFT_KIND, stays=True):
            yield folder
            self._catalogue.new_record(step, checksums=_checksums(folder)).write(folder)
        clear_drafts()
        limited = [part for part in parts if (part.num_to_keep or 0) > 0 and not self.rescue.is_saving]
        surpluses = [self._catalogue.surplus(folder, part.num_to_keep) for part in limited]
        for part, surplus in zip(limited, surpluses, strict=True):
            for older in surplus:
                part.delete(older)
        # The record goes with the policy, unless a later save needs it to find another part.
        for older in min(surpluses, key=len) if parts[0] in limited else ():
            delete_state(older)
            folders.remove_if_empty(older)
        self.last_checkpoint, self.rescue.has_unsaved_update = folder, False

    @contextmanager
    def loading(self) -> Iterator[None]:
        """The framework loads inside this. The backend may find damage, or another model."""
        try:
            yield
        except CheckpointError as error:
            # Ray wraps a worker's error in one whose text is the whole traceback.
            raise CheckpointError(f"{getattr(error, 'cause', error)} {self._remedy()}") from error

    def report_if_finished(self, step: int, total_steps: int) -> bool:
        if finished := self.start is not None and step >= total_steps:
            notify(f"The run has finished its {total_steps} steps already. {self._remedy()}")
        return finished

    def close(self) -> None:
        self._locks.close()
