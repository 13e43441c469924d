"""Writes that appear whole or not at all, and that leave nothing behind for good after a crash.

Work in progress goes into a hidden *draft* folder, whose writer holds a lock on a file beside it. The system
frees the lock when the writer dies, so a later writer can tell an abandoned draft from one in use.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from arctic_core.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(file: Path, text: str) -> None:
    """The unfinished copy has a fixed name, so the next write replaces what a crash has left."""
    unfinished = file.with_name(f".{file.name}.tmp")
    try:
        unfinished.write_text(text, encoding="utf-8")
        flush(unfinished)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)
    flush(file.parent)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _lock_file(folder: Path) -> Path:
    return folder.with_suffix(".lock")


def _remove_draft(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _lock_file(folder).unlink(missing_ok=True)


@contextmanager
def draft(parent: Path, name: str, kind: str = "tmp", *, stays: bool = False) -> Iterator[Path]:
    """A new draft in `parent`. One that `stays` is left for `abandoned_drafts`, as if its writer had died."""
    folder = parent / f".{name[:100]}-{uuid.uuid4().hex}.arctic-{kind}"
    parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(_lock_file(folder), thread_local=False):
            folder.mkdir()
            yield folder
    finally:
        if not stays:
            _remove_draft(folder)


def drafts(parent: Path, kind: str = "tmp") -> list[Path]:
    pattern = rf"\..+-[0-9a-f]{{32}}\.arctic-{kind}"
    with suppress(OSError):  # it is no folder, or another user's
        return [each for each in parent.iterdir() if re.fullmatch(pattern, each.name)]
    return []


def abandoned_drafts(parents: Iterable[Path], kind: str = "tmp") -> Iterator[Path]:
    """Each is removed once the caller has dealt with it and asks for the next."""
    for folder in [each for parent in parents for each in drafts(parent, kind)]:
        lock = FileLock(_lock_file(folder), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except OSError:  # its writer is alive, or is another user
            continue
        try:
            if folder.exists():  # it may have been listed twice, or just been finished
                yield folder
            _remove_draft(folder)
        finally:
            lock.release()


def clear_scratch(parent: Path) -> None:
    for _ in abandoned_drafts([parent]):
        pass


@contextmanager
def scratch(parent: Path, name: str) -> Iterator[Path]:
    """A draft that needs no undoing. Making it clears away those that crashes have left in `parent`."""
    clear_scratch(parent)
    with draft(parent, name) as folder:
        yield folder


@contextmanager
def new_folder(path: str | Path) -> Iterator[Path]:
    """A draft to fill, which then takes the place of `path`. That must be absent or empty."""
    folder = Path(path).resolve()
    try:
        if "://" in str(path) or (folder.exists() and any(folder.iterdir())):
            raise FileExistsError("it is not empty, or no folder")
        with scratch(folder.parent, folder.name) as filled:
            yield filled
            filled.replace(folder)
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot export to {path}: {error}. Give a new or empty folder on a disk with room."
        ) from error
