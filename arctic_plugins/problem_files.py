"""The rows of a user's data file."""

import csv
import json
from pathlib import Path
from typing import Any

from arctic_core import ConfigError

MAX_CELL_CHARACTERS = 1 << 24


def read_rows(path: Path) -> list[Any]:
    try:
        match path.suffix.lower():
            case ".parquet":
                from pyarrow import parquet

                return list(parquet.read_table(path).to_pylist())
            case ".json":
                if not isinstance(rows := json.loads(path.read_bytes()), list):
                    raise ValueError("it must hold a list of objects")
                return rows
            case ".jsonl":
                with path.open(encoding="utf-8-sig") as lines:
                    return [_json_line(number, line) for number, line in enumerate(lines, 1) if line.strip()]
            case ".csv" | ".tsv" as suffix:
                return _table(path, "," if suffix == ".csv" else "\t")
    except UnicodeError as error:
        raise ConfigError(
            f"Cannot read the data file {path}, which must be saved as UTF-8: {error}"
        ) from error
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        raise ConfigError(f"Cannot read the data file {path}: {error}") from error
    raise ConfigError(f"The data file {path} must end in .jsonl, .json, .csv, .tsv or .parquet.")


def _json_line(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise ValueError(f"line {number} is not one JSON object ({error})") from error


def _table(path: Path, separator: str) -> list[dict[str, str]]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    # Universal newlines, so that a line break in a cell is the same from any system.
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
        lines = (cells for cells in reader if any(map(str.strip, cells)))
        header, rows = next(lines, []), []
        named = [name.strip().lower() for name in header if name.strip()]
        if len(named) == 1 and named[0] not in ("prompt", "question"):
            raise ValueError(
                f"its first line, {header[0]!r:.80}, must name the columns, with {separator!r} between them"
            )
        if len(set(named)) < len(named):
            raise ValueError(f"its first line names a column twice: {header}")
        for cells in lines:
            if any(map(str.strip, cells[len(header) :])):
                raise ValueError(
                    f"line {reader.line_num} has more cells than the first. Quote any cell with a "
                    f"{separator!r}"
                )
            rows.append(dict(zip(header, cells, strict=False)))
    return rows
