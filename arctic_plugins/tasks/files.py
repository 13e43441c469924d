"""The rows of a user's data file."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from arctic_core import ConfigError
from arctic_plugins.tasks.tables import read_table

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def read_rows(path: Path, note: Callable[[str], None]) -> list[Any]:
    try:
        match path.suffix.lower():
            case ".parquet":
                from pyarrow import parquet

                table = parquet.read_table(path)
                _unique([(name, None) for name in table.column_names])
                return [without_padding(row) for row in table.to_pylist()]
            case ".json":
                if not isinstance(rows := json.loads(path.read_bytes(), object_pairs_hook=_unique), list):
                    raise ValueError("it must hold a list of objects")
                return rows
            case ".jsonl":
                with path.open(encoding="utf-8-sig") as lines:
                    return [_json_line(number, line) for number, line in enumerate(lines, 1) if line.strip()]
            case ".csv" | ".tsv":
                return read_table(path, note)
    except UnicodeError as error:
        raise ConfigError(
            f"Cannot read the data file {path}, which must be saved as UTF-8: {error}"
        ) from error
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read the data file {path}: {error}") from error
    raise ConfigError(f"The data file {path} must end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}.")


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each message the fields of all the others, as None, which a chat template would show."""

    def trimmed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: trimmed(item) for key, item in value.items() if item is not None or key == "content"}
        return list(map(trimmed, value)) if isinstance(value, list) else value

    return {
        key: trimmed(value) if key.lower() in ("prompt", "question") else value for key, value in row.items()
    }


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"it has {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return found


def _json_line(number: int, line: str) -> Any:
    try:
        return json.loads(line, object_pairs_hook=_unique)
    except ValueError as error:
        raise ValueError(f"line {number} is not one JSON object ({error})") from error
