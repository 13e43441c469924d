"""The rows of a CSV or TSV file."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

MAX_CELL_CHARACTERS, MAX_HEADER_CHARACTERS = 1 << 24, 1 << 12
DELIMITERS = ",;\t|"
PROMPT_COLUMNS = ("prompt", "question")


class SemicolonRow(dict[str, str]):
    """From a file with semicolons, which spreadsheets save where numbers have a decimal comma."""


def read_table(path: Path, note: Callable[[str], None]) -> list[dict[str, str]]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    # Universal newlines, so that a line break in a cell is the same from any system.
    lines = list(io.StringIO(path.read_text(encoding="utf-8-sig")))
    start = next((n for n, line in enumerate(lines) if not re.fullmatch(r'(sep=.)?[\s,;|"]*', line)), None)
    if start is None:
        return []
    first_line = lines[start][:MAX_HEADER_CHARACTERS]
    delimiter = _delimiter(first_line, "\t" if path.suffix.lower() == ".tsv" else ",")
    # Where the header has spaces after its delimiters, those of the rows are not indentation either.
    is_spaced = any(cell.startswith(" ") for cell in next(csv.reader([first_line], delimiter=delimiter))[1:])
    records = _records(lines, start, delimiter, is_spaced)
    header = [name.strip() for name in next(records)[2]]
    named = [name.lower() for name in header if name]
    if len(set(named)) < len(named):
        raise ValueError(f"its first line names a column twice: {header}")

    rows, padded, merged = [], [], []
    for number, own_lines, cells in records:
        if any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"line {number} has more cells than the first. Quote any cell with a {delimiter!r}"
            )
        look_like_rows = all(each.count(delimiter) == len(header) - 1 for each in own_lines)
        if len(own_lines) > 1 and len(header) > 1 and look_like_rows:
            merged.append(number)
        raw = "".join(own_lines)
        trimmed = [_unpadded(cell, raw) for cell in cells]
        if len(header) > 1 and trimmed == header:
            raise ValueError(f"line {number} repeats the header. Remove it")
        padded += [number] * (trimmed != cells)
        pairs = enumerate(zip(header, trimmed, strict=False), 1)
        row = {name or f"column {place}": cell for place, (name, cell) in pairs if name or cell.strip()}
        rows.append(SemicolonRow(row) if delimiter == ";" else row)
    if rows and re.fullmatch(r"(?i)(grand )?totals?:?", next(filter(None, rows[-1].values()), "")):
        raise ValueError("its last row is a total. Remove it, or move it up if it is a problem")
    if merged:
        doubt = f"the quote on line {merged[0]} makes one cell of several lines that each look like a row"
        if delimiter == "\t":  # many programs write these files with no quoting at all
            raise ValueError(f"{doubt}. Save it as .csv or .jsonl, where a quote has only one meaning")
        note(f"In {path}, {doubt}. If they are rows, put that cell in quotes and double its own.")
    if padded:
        note(f"Left out the spaces around cells of {path}, first on line {padded[0]}. Quotes keep them.")
    return rows


def _delimiter(header: str, usual: str) -> str:
    """Only the header is sniffed, and only if need be, as prompts are full of commas and semicolons."""

    def names_a_prompt(delimiter: str) -> bool:
        names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        return any(name.strip().lower() in PROMPT_COLUMNS for name in names)

    if names_a_prompt(usual):
        return usual
    try:
        sniffed = csv.Sniffer().sniff(header, DELIMITERS.replace(usual, "")).delimiter
    except csv.Error:
        sniffed = usual
    if not names_a_prompt(sniffed):
        raise ValueError(
            f"its first line, {header.strip()!r:.200}, must name the columns, "
            "with 'prompt' or 'question' among them"
        )
    return sniffed


def _records(
    lines: list[str], start: int, delimiter: str, is_spaced: bool
) -> Iterator[tuple[int, list[str], list[str]]]:
    """The line number, lines and cells of each row that is not blank."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    first = start
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield first + 1, lines[first : start + reader.line_num], cells
            first = start + reader.line_num
    except csv.Error as error:
        raise ValueError(f"the row on line {first + 1} has a quote out of place ({error})") from error


def _unpadded(cell: str, raw_row: str) -> str:
    """Without quotes, spaces at the end and a single one at the start are padding. More is indentation."""
    trimmed = cell.rstrip(" \xa0")
    trimmed = trimmed[1:] if re.match(r"[ \xa0]\S", trimmed) else trimmed
    return cell if trimmed == cell or '"{}"'.format(cell.replace('"', '""')) in raw_row else trimmed
