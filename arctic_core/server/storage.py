"""The data folder: jobs' records, logs and checkpoints. `docs/server.md` describes its layout."""

import hashlib
import hmac
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from arctic_core.errors import CheckpointError, ConfigError
from arctic_core.folders import write_file
from arctic_core.server.options import HttpError
from arctic_core.server.serving import lock_data_dir
from arctic_core.wire.cortex import NO_SUCH_JOB

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SAFE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
LINK_LIFETIME_S = 3600
MAX_LOG_ENTRIES, MAX_LOG_BYTES = 2000, 256 << 10


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(seconds or time.time(), UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _write_record(file: Path, record: dict[str, Any]) -> None:
    try:
        file.parent.mkdir(exist_ok=True)
        write_file(file, json.dumps({"format_version": FORMAT_VERSION, **record}))
    except OSError as error:
        raise CheckpointError(
            f"The server cannot write its {file.name}: {error}. Make room on its disk."
        ) from error


def _read_record(file: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(file.read_bytes())
        version = record.pop("format_version")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"The server cannot read its {file.name}: {error}.") from error
    if version != FORMAT_VERSION:
        raise ConfigError(f"{file} was written by a newer release. Upgrade arctic-plugins.")
    return record


def _readable_records(files: Iterable[Path]) -> Iterator[dict[str, Any]]:
    for file in files:
        try:
            yield _read_record(file)
        except CheckpointError as error:
            logger.warning("Passing over %s. %s", file.parent, error)


class Storage:
    def __init__(self, root: Path) -> None:
        self._jobs = root.absolute() / "jobs"
        self._signing_key = os.urandom(32)
        self._lock = lock_data_dir(root)
        try:
            self._jobs.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot use {root} as the data folder: {error}.") from error
        for folder in self._jobs.glob("*/checkpoints/*"):
            if not (folder / "checkpoint.json").exists():  # a save or a deletion that a crash cut short
                shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self._lock.close()

    def _folder(self, job_id: str, checkpoint_id: str | None = None) -> Path:
        names = (job_id,) if checkpoint_id is None else (job_id, "checkpoints", checkpoint_id)
        if not all(isinstance(name, str) and SAFE_NAME.fullmatch(name) for name in names):
            raise HttpError(404, "There is no job or checkpoint of that name.", NO_SUCH_JOB)
        return self._jobs.joinpath(*names)

    def save_job(self, record: dict[str, Any]) -> None:
        _write_record(self._folder(record["job_id"]) / "job.json", record)

    def jobs(self) -> list[dict[str, Any]]:
        return list(_readable_records(self._jobs.glob("*/job.json")))

    def log(self, job_id: str, line: str) -> None:
        """A line that finds no room is lost, and the job goes on."""
        path = self._folder(job_id) / "log.txt"
        with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{timestamp()} {' '.join(line.split())[:4000]}\n")

    def tail_log(self, job_id: str, offset: int, max_lines: int) -> dict[str, Any]:
        lines: list[bytes] = []
        end = 0
        with suppress(FileNotFoundError), (self._folder(job_id) / "log.txt").open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(min(offset, end))
            for line in file.read(MAX_LOG_BYTES).splitlines(keepends=True)[: min(max_lines, MAX_LOG_ENTRIES)]:
                lines += [line] if line.endswith(b"\n") else []
        offset = min(offset, end) + sum(map(len, lines))
        entries = [{"_raw": line.decode(errors="replace").rstrip("\n")} for line in lines]
        return {"entries": entries, "next_cursor": str(offset), "eof": offset == end}

    def checkpoint_files(self, job_id: str, checkpoint_id: str) -> Path:
        return self._folder(job_id, checkpoint_id) / "files"

    def add_checkpoint(self, job_id: str, record: dict[str, Any]) -> None:
        """Written after the files, so that a checkpoint is listed only once it is whole."""
        _write_record(self._folder(job_id, record["checkpoint_id"]) / "checkpoint.json", record)

    def _record_file(self, job_id: str, checkpoint_id: str) -> Path:
        file = self._folder(job_id, checkpoint_id) / "checkpoint.json"
        if not file.exists():
            raise HttpError(404, f"Job {job_id} has no checkpoint {checkpoint_id}.")
        return file

    def checkpoint(self, job_id: str, checkpoint_id: str) -> dict[str, Any]:
        return _read_record(self._record_file(job_id, checkpoint_id))

    def checkpoints(self, job_id: str) -> list[dict[str, Any]]:
        records = _readable_records(self._folder(job_id).glob("checkpoints/*/checkpoint.json"))
        return sorted(records, key=lambda record: record["created_at"])

    def delete_checkpoint(self, job_id: str, checkpoint_id: str) -> None:
        self._record_file(job_id, checkpoint_id).unlink()
        self.remove_files(job_id, checkpoint_id)

    def remove_files(self, job_id: str, checkpoint_id: str) -> None:
        shutil.rmtree(self._folder(job_id, checkpoint_id), ignore_errors=True)

    def sign(self, path: str, expires: int) -> str:
        return hmac.new(self._signing_key, f"{expires} {path}".encode(), hashlib.sha256).hexdigest()

    def signed_file(self, path: str, expires: int, signature: str) -> Path:
        """`path` is JOB/CHECKPOINT/FILE. Only paths that `:export` listed have a signature."""
        expected = self.sign(path, expires)
        if expires < time.time() or not hmac.compare_digest(signature.encode(), expected.encode()):
            raise HttpError(403, "The link is wrong or has expired. Export the checkpoint again.")
        job_id, checkpoint_id, name = path.split("/", 2)
        self.checkpoint(job_id, checkpoint_id)
        return self.checkpoint_files(job_id, checkpoint_id) / name
