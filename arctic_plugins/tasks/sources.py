"""Where a recipe's problems come from."""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from itertools import combinations_with_replacement, islice
from pathlib import Path
from typing import Any

from arctic_core import ConfigError, LossError
from arctic_core.adapter_kit import suggest
from arctic_plugins.adapter.dotted_keys import unescape
from arctic_plugins.adapter.notices import notify
from arctic_plugins.tasks import shapes
from arctic_plugins.tasks.files import SUFFIXES, read_rows, without_padding
from arctic_plugins.tasks.problems import Problem, is_blank, to_problems
from arctic_plugins.tasks.rewards import find_reward

ARITHMETIC = "arithmetic"
ARITHMETIC_INSTRUCTION = "Reply with only the number."
NUM_HELD_OUT_PAIRS = 12
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 256


@dataclass(frozen=True)
class Task:
    """A recipe's `task` block."""

    train: str | None = None
    test: str | None = None
    reward: str | None = None
    instruction: str | None = None
    is_scored_elsewhere: bool = False
    """By a function that the framework's own keys name. This is no key of the block."""

    @classmethod
    def of(cls, block: Mapping[str, Any] | None) -> "Task":
        known = [field.name for field in fields(cls) if field.default is None]
        values: dict[str, Any] = {}
        for key, value in (block or {}).items():
            if key not in known:
                raise ConfigError(f"The task block has no key {key!r}. {suggest(key, known)}")
            if not isinstance(value, str | None):
                raise ConfigError(f"task.{key}={value} must be one piece of text. Put it in quotes.")
            values[key] = value and unescape(value)
        if values.get("reward"):  # rewards are computed in other processes, which may start elsewhere
            values["reward"] = str(Path(values["reward"]).expanduser().absolute())
            find_reward(values["reward"])
        return cls(**values)


def arithmetic(split: str, instruction: str | None = None) -> list[Problem]:
    """Sums of two digits. A held-out pair appears in `train` in neither order."""
    pairs = list(combinations_with_replacement(range(1, 10), 2))
    random.Random(0).shuffle(pairs)
    splits = {"test": pairs[:NUM_HELD_OUT_PAIRS], "train": pairs[NUM_HELD_OUT_PAIRS:]}
    if split not in splits:
        raise ConfigError(
            f"The arithmetic task has no split {split!r}. Use arithmetic:train or arithmetic:test."
        )
    ordered = [pair for a, b in splits[split] for pair in sorted({(a, b), (b, a)})]
    rows = dict(enumerate(({"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in ordered), 1))
    instruction = ARITHMETIC_INSTRUCTION if instruction is None else instruction
    return to_problems(f"{ARITHMETIC}:{split}", rows, None, instruction, notify)


def load_problems(source: str, task: Task = Task()) -> list[Problem]:
    """From `arithmetic:SPLIT`, `shapes:SPLIT`, `task:SPLIT`, a file, or the hub's `OWNER/NAME:SPLIT`.

    Any of them may end in `[:N]`, for the first N problems.
    """
    return _load(source, task, notify)


def load_sources(sources: str | Sequence[str], task: Task) -> list[Problem]:
    """What a run trains or evaluates on. The reward is tried once, so that it fails before a job starts."""
    sources = [sources] if isinstance(sources, str) else sources
    problems = [problem for source in sources for problem in load_problems(source, task)]
    if task.reward and problems:
        first = deepcopy(problems[0])
        reply = first.answer if isinstance(first.answer, str) else first.question
        try:
            find_reward(task.reward)(reply, first.answer, first.question, first.columns)
        except LossError as error:
            raise ConfigError(str(error)) from error
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"{first.where}: task.reward={task.reward} fails on the trial reply {reply!r:.60} with "
                f"{type(error).__name__}: {error}"
            ) from error
    return problems


def _load(source: str, task: Task, note: Callable[[str], None]) -> list[Problem]:
    limit = None
    if sliced := re.fullmatch(r"(.*)\[(-?\d*:-?\d*%?)\]", source):
        if not re.fullmatch(r":0*[1-9]\d{0,15}", sliced[2]):
            raise ConfigError(f"{source} can only end in [:N], for its first N rows, with N at least 1.")
        source, limit = sliced[1], int(sliced[2][1:])
    name, *selectors = source.split(":")
    if name == ARITHMETIC:
        return arithmetic(":".join(selectors), task.instruction)[:limit]
    if name == shapes.SHAPES:
        drawn = dict(enumerate(shapes.rows(":".join(selectors))[:limit], 1))
        return to_problems(source, drawn, None, task.instruction or "", note)
    if source in ("task:train", "task:test"):
        return _own_split(task, selectors[0], note)[:limit]
    path = Path(source).expanduser()
    is_file = not selectors or path.suffix.lower() in SUFFIXES
    rows = enumerate(read_rows(path, note) if is_file else _read_hub(name, selectors), 1)
    filled = ((number, row) for number, row in rows if not _is_blank_row(row))
    if not (numbered := dict(islice(filled, limit))):
        raise ConfigError(f"{source} holds no problems.")
    reward = find_reward(task.reward) if task.reward else None
    options: dict[str, Any] = {"is_scored_elsewhere": task.is_scored_elsewhere}
    options["folder"] = path.parent if is_file else Path()
    return to_problems(source, numbered, reward, task.instruction, note, **options)


def _is_blank_row(row: Any) -> bool:
    return all(map(is_blank, row.values() if isinstance(row, dict) else [row]))


def _own_split(task: Task, split: str, note: Callable[[str], None]) -> list[Problem]:
    if not task.train or task.train.startswith("task:") or (task.test or "").startswith("task:"):
        raise ConfigError("Name your file of prompts, as in task.train=problems.csv.")
    if task.test:
        return _load(task.train if split == "train" else task.test, task, note)
    note = note if split == "train" else lambda _: None  # one file, so say each thing once
    problems = _load(task.train, task, note)
    # Rows that ask the same stay together, or the held-out reward would be of what was trained on.
    asked = [
        (
            tuple(each["content"] for each in reversed(problem.messages) if each["role"] == "user"),
            tuple(problem.images),
        )
        for problem in problems
    ]
    if len(distinct := sorted(set(asked))) == 1:
        raise ConfigError(f"{task.train} has only one prompt, so none can be held out. Give a task.test.")
    count = max(1, min(MAX_HELD_OUT, round(HELD_OUT_SHARE * len(distinct))))
    held_out = set(random.Random(0).sample(distinct, count))
    num_held_out = sum(each in held_out for each in asked)
    note(f"Held out {num_held_out} of the {len(problems)} rows of {task.train}, as there is no task.test.")
    return [
        problem
        for problem, each in zip(problems, asked, strict=True)
        if (each in held_out) == (split == "test")
    ]


def _read_hub(name: str, selectors: list[str]) -> Iterable[dict[str, Any]]:
    import datasets

    try:
        return map(without_padding, datasets.load_dataset(name, *selectors[:-1], split=selectors[-1]))
    except Exception as error:
        raise ConfigError(
            f"Cannot load the data set {name!r} from the hub: {error} "
            "To use your own copy, name its files instead."
        ) from error
