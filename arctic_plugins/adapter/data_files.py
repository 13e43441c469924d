"""Looks for images, video and audio in a data file of a framework's own format, before any job starts."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from arctic_core import ConfigError, UnsupportedError
from arctic_plugins.adapter import images, remote_backend

ROWS_AT_ONCE = 64


def can_be_read(file: str) -> bool:
    return file.endswith((".parquet", ".jsonl")) and Path(file).expanduser().is_file()


def refuse_medium(medium: str, sign: str) -> None:
    remote_backend.refuse([f"{medium}, as {sign} shows (use text and images)"])


def has_images(file: str, prompt_column: str, columns: Mapping[str, str] = {}) -> bool:
    """`columns` names that of each medium. It reads as far as the first image, and refuses other media."""
    for row in _rows(Path(file).expanduser(), prompt_column, list(columns.values())):
        media = [medium for medium, name in columns.items() if row.get(name)]
        for medium in sorted(set(media) - {"image"}):
            refuse_medium(medium, f"the column {columns[medium]!r} of {file}")
        try:
            if images.has_images(row.get(prompt_column)) or media:
                return True
        except UnsupportedError as error:
            raise ConfigError(f"{file}: {error}") from error
    return False


def _rows(path: Path, prompt_column: str, others: list[str]) -> Iterator[dict[str, Any]]:
    from pyarrow import parquet

    with suppress(ValueError):  # the framework reports a file that it cannot read
        if path.suffix == ".jsonl":
            with path.open("rb") as lines:
                rows = (json.loads(line) for line in lines if line.strip())
                yield from (row for row in rows if isinstance(row, dict))
            return
        with parquet.ParquetFile(path) as table:
            types = {field.name: str(field.type) for field in table.schema_arrow}
            has_parts = "content: list" in types.get(prompt_column, "").replace("large_", "")
            if names := [name for name in (*others, *[prompt_column] * has_parts) if name in types]:
                for batch in table.iter_batches(ROWS_AT_ONCE, columns=names):
                    yield from batch.to_pylist()
