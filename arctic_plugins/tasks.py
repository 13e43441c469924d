"""The bundled tasks: where their problems come from and how replies are scored. No framework is involved."""

import json
import random
import re
from dataclasses import dataclass
from decimal import Decimal
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

from arctic_core import ConfigError

ARITHMETIC = "arithmetic"
ARITHMETIC_INSTRUCTION = "Reply with only the number."
NUM_HELD_OUT_PAIRS = 12
REASONING_INSTRUCTION = "Work out the problem briefly, and end your reply with the answer as a number."

# A minus sign counts only where it cannot be a subtraction or a hyphen.
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


@dataclass(frozen=True)
class Problem:
    instruction: str
    question: str
    answer: str

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.instruction}, {"role": "user", "content": self.question}]


def last_number(text: str) -> Decimal | None:
    found = NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None


def score(reply: str, answer: str) -> float:
    """1 if the reply's last number is the answer, else 0."""
    number = last_number(reply)
    return float(number is not None and number == last_number(answer))


def arithmetic(split: str) -> list[Problem]:
    """Sums of two digits. A held-out pair appears in `train` in neither order."""
    pairs = list(combinations_with_replacement(range(1, 10), 2))
    random.Random(0).shuffle(pairs)
    splits = {"test": pairs[:NUM_HELD_OUT_PAIRS], "train": pairs[NUM_HELD_OUT_PAIRS:]}
    if split not in splits:
        raise ConfigError(
            f"The arithmetic task has no split {split!r}. Use arithmetic:train or arithmetic:test."
        )
    ordered = [pair for a, b in splits[split] for pair in sorted({(a, b), (b, a)})]
    return [Problem(ARITHMETIC_INSTRUCTION, f"What is {a} + {b}?", str(a + b)) for a, b in ordered]


def load_problems(source: str) -> list[Problem]:
    """From `arithmetic:SPLIT`, `OWNER/DATASET[:CONFIG]:SPLIT` on the hub, or a file like GSM8K's.

    Any of them may end in `[:N]`, for the first N problems.
    """
    if first := re.fullmatch(r"(.*)\[:(\d+)\]", source):
        return load_problems(first[1])[: int(first[2])]
    name, *selectors = source.split(":")
    if name == ARITHMETIC:
        return arithmetic(":".join(selectors))
    path = Path(source).expanduser()
    rows = _read_hub(name, selectors) if selectors and not path.exists() else _read_file(path)
    if not rows:
        raise ConfigError(f"{source} holds no problems.")
    return [_problem(source, number, row) for number, row in enumerate(rows, 1)]


def _read_hub(name: str, selectors: list[str]) -> list[dict[str, Any]]:
    import datasets

    try:
        return list(datasets.load_dataset(name, *selectors[:-1], split=selectors[-1]))
    except Exception as error:
        raise ConfigError(
            f"Cannot load the data set {name!r} from the hub: {error} To use your own copy, name its files "
            "instead."
        ) from error


def _read_file(path: Path) -> list[dict[str, Any]]:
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
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the data file {path}: {error}") from error
    raise ConfigError(f"The data file {path} must end in .jsonl, .json or .parquet.")


def _json_line(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise ValueError(f"line {number} is not one JSON object ({error})") from error


def _problem(source: str, number: int, row: Any) -> Problem:
    cells = {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    cells = {key: value for key, value in cells.items() if value is not None and str(value).strip()}
    question, solution = cells.get("question"), cells.get("answer")
    if not isinstance(question, str) or solution is None:
        raise ConfigError(
            f"Row {number} of {source} needs a 'question' and an 'answer'; it has {sorted(cells)}. "
            "For a file in the framework's own format, use the framework's own data loader."
        )
    # GSM8K gives a worked solution, with the answer after "####".
    answer = str(solution).rpartition("####")[2].strip()
    if not NUMBER.fullmatch(answer):
        raise ConfigError(f"Row {number} of {source} has the answer {answer[-60:]!r}, which is not a number.")
    return Problem(REASONING_INSTRUCTION, question.strip(), answer)
