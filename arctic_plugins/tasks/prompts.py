"""What both frameworks' data sets do with problems: see that the model gets each prompt whole."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from arctic_core import ConfigError, InputError, Processor
from arctic_plugins.adapter.notices import notify
from arctic_plugins.tasks.pictures import as_parts
from arctic_plugins.tasks.problems import Message, Problem

DATA_SOURCE = "problems"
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


def check_prompts(
    problems: Sequence[Problem], tokenizer: Any, render: Render, limit: int, key: str
) -> tuple[list[bool], str | None]:
    """Which prompts fit in the `limit` that `key` sets, and a description of the rest.

    Refuses a prompt that the chat template fails on, or shows only in part.
    """
    checked: set[tuple[str, str, bool]] = set()
    lengths: list[int] = []
    for start in range(0, len(problems), TOKENIZER_BATCH):
        texts = [_rendered(each, render, checked) for each in problems[start : start + TOKENIZER_BATCH]]
        lengths += map(len, tokenizer(texts, add_special_tokens=False)["input_ids"])
    return _which_fit(problems, lengths, limit, key)


def check_chats(
    problems: Sequence[Problem], processor: Processor, options: Mapping[str, Any], limit: int, key: str
) -> tuple[list[bool], str | None]:
    """As `check_prompts`, for problems of which some have images. `options` are for the chat template."""
    render, lengths = renderer(processor.own, options), []
    checked: set[tuple[str, str, bool]] = set()
    for problem in problems:
        _rendered(problem, lambda messages: render(as_parts(messages)), checked)
        try:
            lengths.append(len(processor.chat(problem.chat, **options)))
        except InputError as error:
            raise ConfigError(f"{problem.where}: {error}") from error
    return _which_fit(problems, lengths, limit, key)


def _which_fit(
    problems: Sequence[Problem], lengths: list[int], limit: int, key: str
) -> tuple[list[bool], str | None]:
    fits = [length <= limit for length in lengths]
    if all(fits):
        return fits, None
    return fits, (
        f"{fits.count(False)} of {len(problems)} prompts are over {key}={limit}. "
        f"{problems[fits.index(False)].where} is the first, and the longest has {max(lengths)} tokens."
    )


def renderer(template: Any, options: Mapping[str, Any]) -> Render:
    """`template` is a tokenizer or a processor."""
    options = {**options, "add_generation_prompt": True, "tokenize": False}
    return lambda messages: str(template.apply_chat_template(messages, **options))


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
            notify(f"{problem.where}: {fault}.")
    return text


def _is_shown(messages: list[Message], place: int, name: str, render: Render, text: str) -> bool:
    changed = {key: value for key, value in messages[place].items() if key != name}
    changed["content"] = f"{messages[place]['content']}?" if name == "content" else changed.get("content")
    try:
        return render([*messages[:place], changed, *messages[place + 1 :]]) != text
    except Exception:  # then it looks at the field
        return True
