"""What a row of data means: a conversation, an answer, and columns for the reward."""

import ast
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from arctic_core import ConfigError
from arctic_plugins.tasks.math_answers import final_answer, is_maths
from arctic_plugins.tasks.pictures import (
    IMAGE_COLUMNS,
    OTHER_MEDIA_COLUMNS,
    Picture,
    as_parts,
    placed,
    read_cell,
)
from arctic_plugins.tasks.rewards import Reward
from arctic_plugins.tasks.tables import PROMPT_COLUMNS, SemicolonRow

REASONING_INSTRUCTION = "Work out the problem briefly, and end your reply with the answer as a number."
KNOWN_COLUMNS = (*PROMPT_COLUMNS, "answer", "system", *IMAGE_COLUMNS)
# The column in which each framework's own files keep the answer.
OWN_FORMATS = {
    "reward_model": "verl's own format: give it as data.train_files, with data.custom_cls.path=null",
    "reward_spec": "SkyRL's own format: give it as data.train_data, with its own environment.env_class",
}

Message = dict[str, Any]
Row = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    messages: list[Message]
    answer: Any
    """Text, unless it was written as a list or an object. None if the row has none."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, as far as the reward takes them."""
    where: str = field(default="A problem", compare=False)
    images: list[Picture] = field(default_factory=list, repr=False)

    @property
    def chat(self) -> list[Message]:
        """`messages` with the images among their parts."""
        return as_parts(self.messages, self.images)

    @property
    def question(self) -> str:
        return next(str(each["content"]) for each in reversed(self.messages) if each["role"] == "user")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))  # as pandas writes a gap


def to_problems(
    source: str,
    numbered_rows: Mapping[int, Any],
    reward: Reward | None,
    instruction: str | None,
    note: Callable[[str], None],
    *,
    is_scored_elsewhere: bool = False,
    folder: Path = Path(),
) -> list[Problem]:
    """`is_scored_elsewhere` is for a scorer of the framework's, which gets every column.

    The paths of images start from `folder`.
    """
    rows = {
        (where := f"Row {number} of {source}"): _named(where, row) for number, row in numbered_rows.items()
    }
    pictures = {where: _take_pictures(where, row, folder) for where, row in rows.items()}
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    answers = {where: _answer(row.get("answer")) for where, row in rows.items()}
    others = [name for name in names if name not in (*PROMPT_COLUMNS, "answer")]
    if set(PROMPT_COLUMNS) <= set(names):
        others.append("question")
    conversations = {where: _conversation(where, row) for where, row in rows.items()}

    used = others
    if reward:
        used = _columns_for(reward, source, rows, others, note)
    elif is_scored_elsewhere and not all(
        isinstance(a, str) and is_maths(final_answer(a)) for a in answers.values()
    ):
        if "answer" in names or OWN_FORMATS.keys() & names:
            _require("answer", "verl's reward function", rows)
        else:
            note(f"{source} has no column 'answer', so ground_truth is None. Its columns are in extra_info.")
    else:
        _require("answer", "the default reward", rows)
        if isinstance(next(iter(numbered_rows.values())), SemicolonRow):
            answers = _with_decimal_points(answers)
        answers = {where: _maths(where, answer) for where, answer in answers.items()}
        used = others if is_scored_elsewhere else []
        if instruction is None:
            conversations = {
                where: _with_system(each, REASONING_INSTRUCTION) for where, each in conversations.items()
            }
    if unused := [name for name in others if name not in (*used, *KNOWN_COLUMNS)]:
        note(
            f"Nothing uses these columns of {source}: {_listed(unused)}. A task.reward can take them by name."
        )
    if instruction and (num_own := sum(map(_has_system, conversations.values()))):
        note(f"In {num_own} of the rows of {source}, their own system message replaces task.instruction.")

    as_text: set[str] = set()
    problems = []
    for where, row in rows.items():
        messages = _as_json(_with_system(conversations[where], instruction), where, "prompt", as_text)
        messages, images = placed(where, messages, pictures[where])
        answer = _as_json(answers[where], where, "answer", as_text)
        columns = {name: _as_json(row[name], where, name, as_text) for name in used if name in row}
        problems.append(Problem(messages, answer, columns, where, images))
    if as_text:
        note(f"The dates and decimals of {source} become text in: {_listed(sorted(as_text))}.")
    return problems


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _named(where: str, row: Any) -> Row:
    """The columns that we know may have any case."""
    if not isinstance(row, dict):
        raise ConfigError(f"{where} must be an object with a 'prompt', and is {row!r:.60}.")
    names = [name.lower() if name.lower() in KNOWN_COLUMNS else name for name in map(str.strip, row)]
    if len(set(names)) < len(names):
        raise ConfigError(f"{where} names a column twice: {_listed(list(row))}.")
    return dict(zip(names, row.values(), strict=True))


def _take_pictures(where: str, row: Row, folder: Path) -> list[str]:
    """Their sources, which also replace them in the row, for a reward that takes the column."""
    for name, cell in row.items():
        if name.lower() in OTHER_MEDIA_COLUMNS and not is_blank(cell) and cell != []:
            raise ConfigError(
                f"{where} has the column {name!r}, and video and audio are not supported. If it is only for "
                "the reward, rename it."
            )
    sources: list[str] = []
    for name in IMAGE_COLUMNS:
        if not is_blank(cell := row.get(name)):
            sources += (own := read_cell(where, name, cell, folder))
            row[name] = own[0] if len(own) == 1 and name == "image" and not isinstance(cell, list) else own
    return sources


def _require(column: str, user: str, rows: Mapping[str, Row], *, may_be_blank: bool = False) -> None:
    names = list(dict.fromkeys(name for row in rows.values() for name in row))
    if column not in names:
        own_format = [f"The file is in {OWN_FORMATS[name]}." for name in names if name in OWN_FORMATS]
        raise ConfigError(
            f"{next(iter(rows))} has no column {column!r}, which {user} needs; it has {_listed(names)}. "
            + (own_format or ["Rename the one that is meant, or name a task.reward's parameter after it."])[0]
        )
    for where, row in rows.items():
        if column not in row or (is_blank(row[column]) and not may_be_blank):
            raise ConfigError(f"{where} has no {column!r}, which {user} needs.")


def _columns_for(
    reward: Reward, source: str, rows: Mapping[str, Row], others: list[str], note: Callable[[str], None]
) -> list[str]:
    sources = reward.sources(others)
    for parameter, column in sources.items():
        if reward.needs(parameter):
            _require(column or parameter, reward.title, rows, may_be_blank=not reward.is_answer(parameter))
    has_answers = any("answer" in row for row in rows.values())
    if has_answers and not reward.takes_row and "answer" not in sources.values():
        note(f"Nothing uses the column 'answer' of {source}, as {reward.title} does not take it.")
    if reward.takes_row and "reply" in others:
        raise ConfigError(f"The column 'reply' of {source} would hide the model's reply. Rename it.")
    return [name for name in others if reward.takes_row or name in sources.values()]


def _answer(value: Any) -> Any:
    """A single value is text, so that a reward gets the same from JSON as from a CSV file."""
    if is_blank(value):
        return None
    if isinstance(value, float | Decimal):
        return f"{Decimal(str(value)):f}"
    return json.dumps(value) if isinstance(value, int) else value


def _maths(where: str, answer: Any) -> str:
    text = final_answer(answer) if isinstance(answer, str) else str(answer)
    if not (isinstance(answer, str) and is_maths(text)):
        has_comma = re.fullmatch(r"-?[\d.]+,\d+", text)
        remedy = "Write a decimal point, or a space after the comma of a list." if has_comma else ""
        raise ConfigError(
            f"{where} has the answer {text[-60:]!r}, which is not a number or a formula. "
            + (remedy or "Give a task.reward function.")
        )
    return text


def _with_decimal_points(answers: Mapping[str, Any]) -> dict[str, Any]:
    """`1,200` and `1.200` are read as the column's other numbers show."""
    numbers = {
        where: found[1]
        for where, answer in answers.items()
        if (found := re.fullmatch(r"[^\w.,]*(\d[\d\s]*(?:[.,]\d+)+)(?:[eE][-+]?\d+)?[^\w.,]*", str(answer)))
    }
    unclear = [where for where, text in numbers.items() if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text)]
    marks = set()
    for where in numbers.keys() - unclear:
        *earlier, last = re.findall(r"[.,]", numbers[where])
        marks.add(".,".replace(last, "") if last in earlier else last)
    if unclear and len(marks) != 1:
        raise ConfigError(
            f"{unclear[0]} has the answer {answers[unclear[0]]!r}, and in a file with semicolons that may "
            "be a decimal or thousands. Write it with no separator, or with a fourth decimal."
        )
    with_commas = [
        where for where, text in numbers.items() if marks == {","} or re.fullmatch(r"[^,]*,\d+", text)
    ]
    changed = with_commas if "," in marks else []
    return {**answers, **{where: answers[where].replace(".", "").replace(",", ".") for where in changed}}


def _conversation(where: str, row: Row) -> list[Message]:
    prompts = [_messages(where, row[name]) for name in PROMPT_COLUMNS if not is_blank(row.get(name))]
    if not prompts:
        has = [name for name, value in row.items() if not is_blank(value)]
        raise ConfigError(f"{where} needs a 'prompt' or a 'question', and has only {_listed(has)}.")
    messages, *question = prompts
    if question and not any(
        question[0][-1]["content"].strip() in (each.get("content") or "") for each in messages
    ):
        raise ConfigError(
            f"{where} has a 'question' that its 'prompt' does not contain. Join the two, or rename one."
        )
    if is_blank(system := row.get("system")):
        return messages
    if not isinstance(system, str):
        raise ConfigError(f"{where} has the 'system' {system!r:.60}, which is not text.")
    if _has_system(messages) and {"role": "system", "content": system} not in messages:
        raise ConfigError(
            f"{where} has a 'system' column and another system message in its prompt. Keep one."
        )
    return _with_system(messages, system)


def _messages(where: str, prompt: Any) -> list[Message]:
    if isinstance(prompt, str):
        if not re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", prompt):
            return [{"role": "user", "content": prompt}]
        try:  # a table's cell has JSON, or Python's spelling if pandas wrote it
            prompt = json.loads(prompt) if re.match(r'[\s[{]*"', prompt) else ast.literal_eval(prompt.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise ConfigError(f"{where} has a prompt that starts as messages do, but: {error}") from error
    if not (isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)):
        raise ConfigError(f"{where} has the prompt {prompt!r:.60}, which is neither text nor messages.")
    for message in prompt:
        is_call = message.get("tool_calls") and message.get("content") is None
        has_text = isinstance(message.get("content"), str) or (is_call and message.get("role") == "assistant")
        if not (isinstance(message.get("role"), str) and has_text):
            raise ConfigError(
                f"{where} has the message {message!r:.80}, without text for 'role' and 'content'."
            )
    roles = [each["role"] for each in prompt]
    if "user" not in roles or roles[-1] not in ("user", "tool"):
        raise ConfigError(f"{where} has messages that do not end with the user's or a tool's.")
    return prompt


def _has_system(messages: list[Message]) -> bool:
    return any(each["role"] == "system" for each in messages)


def _with_system(messages: list[Message], instruction: str | None) -> list[Message]:
    if not instruction or _has_system(messages):
        return messages
    return [{"role": "system", "content": instruction}, *messages]


def _as_json(value: Any, where: str, column: str, as_text: set[str]) -> Any:
    """As JSON can hold it, since the frameworks write rows out."""

    def text(item: Any) -> str:
        if not isinstance(item, date | time | timedelta | Decimal | UUID):
            raise ConfigError(
                f"{where} has {type(item).__name__} in {column!r}, which a task cannot carry. Store it as "
                "text, or use the framework's own data loader."
            )
        as_text.add(column)
        return str(item)

    return value if isinstance(value, str | None) else json.loads(json.dumps(value, default=text))
