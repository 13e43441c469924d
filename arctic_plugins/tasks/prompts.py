"""What both frameworks' data sets do with problems: see that the model gets each prompt whole."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from arctic_core import ConfigError
from arctic_plugins.adapter.notices import notify
from arctic_plugins.tasks.problems import Message, Problem

logger = logging.getLogger(__name__)

TOKENIZER_BATCH = 1024
Render = Callable[[list[Message]], str]


class Rows(Sequence[dict[str, Any]]):
    """In place of a `datasets.Dataset`, which gives a column one type and each message all others' fields.

    Each look-up gives a new copy, because the frameworks change the rows that they get.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._rows = list(map(json.dumps, rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return json.loads(self._rows[index])


def prompt_lengths(problems: Sequence[Problem], render: Render, tokenizer: Any) -> list[int]:
    """In tokens. Refuses a prompt that the chat template fails on, or shows only in part."""
    checked: set[tuple[str, str, bool]] = set()
    lengths: list[int] = []
    for start in range(0, len(problems), TOKENIZER_BATCH):
        texts = [_rendered(each, render, checked) for each in problems[start : start + TOKENIZER_BATCH]]
        lengths += map(len, tokenizer(texts, add_special_tokens=False)["input_ids"])
    return lengths


def describe_long(problems: Sequence[Problem], lengths: Sequence[int], limit: int, key: str) -> str | None:
    long = [(problem, length) for problem, length in zip(problems, lengths, strict=True) if length > limit]
    if not long:
        return None
    return (
        f"{len(long)} of {len(problems)} prompts are over {key}={limit}. {long[0][0].where} is the "
        f"first, and the longest has {max(length for _, length in long)} tokens."
    )


def _rendered(problem: Problem, render: Render, checked: set[tuple[str, str, bool]]) -> str:
    try:
        text = render(problem.messages)
        text.encode()
    except Exception as error:
        raise ConfigError(f"{problem.where} does not suit the model's chat template: {error}") from error
    for place, message in enumerate(problem.messages):
        for name, value in message.items():
            # A template may show a system message only at the start.
            if name == "role" or not value or (kind := (message["role"], name, place == 0)) in checked:
                continue
            checked.add(kind)
            if _is_shown(problem.messages, place, name, render, text):
                continue
            fault = f"The model's chat template leaves out the {name!r} of a message from {message['role']!r}"
            if name in ("content", "tool_calls"):
                raise ConfigError(f"{problem.where}: {fault}. Change the row, or use another template.")
            notify(logger, f"{problem.where}: {fault}.")
    return text


def _is_shown(messages: list[Message], place: int, name: str, render: Render, text: str) -> bool:
    changed = {key: value for key, value in messages[place].items() if key != name}
    changed["content"] = f"{messages[place]['content']}?" if name == "content" else changed.get("content")
    try:
        return render([*messages[:place], changed, *messages[place + 1 :]]) != text
    except Exception:  # then it looks at the field
        return True
