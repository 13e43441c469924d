"""Printing what a server or a model wrote."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control codes, and the marks that make a terminal reorder a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def as_text(value: object) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), _COLOUR.sub("", str(value)))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Sequence[Mapping[str, Any]], if_empty: str) -> None:
    if not rows:
        print(if_empty)
        return
    lines = [
        [name.upper() for name in rows[0]],
        *([" ".join(as_text(cell).split()) for cell in row.values()] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
