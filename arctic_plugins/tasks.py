"""Where a recipe's problems come from. No framework is involved."""

import json
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

from arctic_core import ConfigError, suggest
from arctic_plugins.problem_files import read_rows
from arctic_plugins.rewards import NUMBER, find_reward
from arctic_plugins.rewards import score as score  # programs based on examples/grpo.py import it here

ARITHMETIC = "arithmetic"
ARITHMETIC_INSTRUCTION = "Reply with only the number."
NUM_HELD_OUT_PAIRS = 12
REASONING_INSTRUCTION = "Work out the problem briefly, and end your reply with the answer as a number."
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 256


@dataclass(frozen=True)
class Task:
    """A recipe's `task` block."""

    train: str | None = None
    test: str | None = None
    reward: str | None = None
    instruction: str | None = None

    @classmethod
    def of(cls, block: Mapping[str, Any] | None) -> "Task":
        known = [field.name for field in fields(cls)]
        for key, value in (block or {}).items():
            if key not in known:
                raise ConfigError(f"The task block has no key {key!r}. {suggest(key, known)}")
            if not isinstance(value, str | None):
                raise ConfigError(f"task.{key}={value} must be one piece of text. Put it in quotes.")
        values = dict(block or {})
        if values.get("reward"):  # rewards are computed in other processes, which may start elsewhere
            values["reward"] = str(Path(values["reward"]).expanduser().absolute())
            find_reward(values["reward"])
        return cls(**values)


@dataclass(frozen=True)
class Problem:
    instruction: str | None
    question: str
    answer: str
    history: tuple[dict[str, str], ...] = ()
    """The messages before the question, where the prompt is a conversation."""

    @property
    def messages(self) -> list[dict[str, str]]:
        has_own = any(message["role"] == "system" for message in self.history)
        system = [{"role": "system", "content": self.instruction}] if self.instruction and not has_own else []
        return [*system, *self.history, {"role": "user", "content": self.question}]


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


def load_problems(source: str, task: Task = Task()) -> list[Problem]:
    """From `arithmetic:SPLIT`, `task:SPLIT`, `OWNER/DATASET[:CONFIG]:SPLIT` on the hub, or a file.

    Any of them may end in `[:N]`, for the first N problems.
    """
    if first := re.fullmatch(r"(.*)\[:(\d+)\]", source):
        return load_problems(first[1], task)[: int(first[2])]
    name, *selectors = source.split(":")
    if name == ARITHMETIC:
        return arithmetic(":".join(selectors))
    if source in ("task:train", "task:test"):
        return _own_split(task, selectors[0])
    path = Path(source).expanduser()
    rows = _read_hub(name, selectors) if selectors and not path.exists() else read_rows(path)
    problems = [_problem(f"Row {number} of {source}", row, task) for number, row in enumerate(rows, 1)]
    if not any(problems):
        raise ConfigError(f"{source} holds no problems.")
    return [problem for problem in problems if problem]


def check_sources(sources: str | Sequence[str], block: Mapping[str, Any] | None) -> None:
    task = Task.of(block)
    for source in [sources] if isinstance(sources, str) else sources:
        load_problems(source, task)


def _own_split(task: Task, split: str) -> list[Problem]:
    if not task.train or task.train.startswith("task:") or (task.test or "").startswith("task:"):
        raise ConfigError("Name your file of prompts, as in task.train=problems.csv.")
    if task.test:
        return load_problems(task.train if split == "train" else task.test, task)
    problems = load_problems(task.train, task)
    questions = sorted({problem.question for problem in problems})
    count = max(1, min(MAX_HELD_OUT, round(HELD_OUT_SHARE * len(questions))))
    held_out = set(random.Random(0).sample(questions, count))
    return [problem for problem in problems if (problem.question in held_out) == (split == "test")]


def _read_hub(name: str, selectors: list[str]) -> list[dict[str, Any]]:
    import datasets

    try:
        return list(datasets.load_dataset(name, *selectors[:-1], split=selectors[-1]))
    except Exception as error:
        raise ConfigError(
            f"Cannot load the data set {name!r} from the hub: {error} To use your own copy, name its files "
            "instead."
        ) from error


def _problem(where: str, row: Any, task: Task) -> Problem | None:
    """None for a blank row."""
    cells = (
        {str(key).strip().lower(): value for key, value in row.items()}
        if isinstance(row, dict)
        else {"": row}
    )
    has_answers = "answer" in cells
    cells = {key: value for key, value in cells.items() if value is not None and str(value).strip()}
    if not cells:
        return None
    prompt, answer = cells.get("question", cells.get("prompt")), cells.get("answer")
    if prompt is None or (answer is None and (has_answers or not task.reward)):
        raise ConfigError(
            f"{where} needs a 'question' and an 'answer'; it has {sorted(cells)}. The first may be called "
            "'prompt'. For a file in the framework's own format, use the framework's own data loader."
        )
    *history, question = _conversation(where, prompt)
    text = (
        answer.strip()
        if isinstance(answer, str)
        else ""
        if answer is None
        else json.dumps(answer, default=str)
    )
    if task.reward:
        return Problem(task.instruction, question["content"], text, tuple(history))
    # GSM8K gives a worked solution, with the answer after "####".
    text = text.rpartition("####")[2].strip()
    if not NUMBER.fullmatch(text):
        raise ConfigError(
            f"{where} has the answer {text[-60:]!r}, which is not a number. Give a task.reward function."
        )
    instruction = REASONING_INSTRUCTION if task.instruction is None else task.instruction
    return Problem(instruction, question["content"], text, tuple(history))


def _conversation(where: str, prompt: Any) -> list[dict[str, str]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt.strip()}]
    is_messages = isinstance(prompt, list) and all(
        isinstance(each, dict) and isinstance(each.get("role"), str) and isinstance(each.get("content"), str)
        for each in prompt
    )
    if not (is_messages and prompt and prompt[-1]["role"] == "user"):
        raise ConfigError(f"{where} has a prompt that is neither text nor messages that end with the user's.")
    return [{"role": each["role"], "content": each["content"]} for each in prompt]
