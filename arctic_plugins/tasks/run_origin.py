"""Describes a run's data and reward, so that a resume can tell whether they have changed."""

import ast
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from arctic_core import Fact
from arctic_plugins.tasks.rewards import DEFAULT_FUNCTION

# It holds the path of the reward's file, which may move.
REWARD_COLUMN = "arctic_reward"
NUM_SAMPLED_EXAMPLES = 4096
PACKAGE = Path(__file__).resolve().parents[1]


def _digest(pieces: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(repr(piece).encode())
    return digest.hexdigest()[:16]


def _without_reward(row: Any) -> Any:
    if not isinstance(row, dict):
        return row
    return {key: _without_reward(value) for key, value in row.items() if key != REWARD_COLUMN}


def data_fact(dataset: Any, sources: Iterable[str], *, is_random: bool = False) -> Fact:
    """By its rows, so that a file may be moved or saved again. By its names where they are not repeatable."""
    names = [Path(str(source)).name for source in sources]
    table: Any = None if is_random else getattr(dataset, "dataframe", None)
    if hasattr(table, "with_format"):  # a `datasets.Dataset`, which would decode each row's images
        table = (row for batch in table.with_format("arrow").iter(1024) for row in batch.to_pylist())
    elif not isinstance(table, Sequence):
        table = [names, len(dataset)]
    digest = _digest(map(_without_reward, table))
    return Fact(f"{len(dataset)} prompts from {', '.join(names)}", digest)


def examples_fact(count: int, sources: Iterable[str], example: Callable[[int], object] | None) -> Fact:
    """By evenly spread examples, since a supervised data set may be too large to read at each launch."""
    names = [Path(str(source)).name for source in sources]
    chosen = map(example, range(0, count, 1 + count // NUM_SAMPLED_EXAMPLES)) if example else names
    return Fact(f"{count} examples from {', '.join(names)}", _digest([count, *chosen]))


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            yield from filter(None, [package, *(f"{package}.{alias.name}" for alias in node.names)])


def _code(file: Path) -> list[str]:
    """The file and those beside it that it imports, without their comments and layout."""
    files, texts = [file.resolve()], []
    for each in files:
        tree = ast.parse(each.read_bytes(), each)
        texts.append(ast.unparse(tree))
        for name in _imported(tree):
            module = Path(each.parent, *name.split("."))
            beside = (module.with_name(f"{module.name}.py"), module / "__init__.py")
            files += [found for found in beside if found.is_file() and found not in files]
    return texts


def code_fact(file: str | None, name: str) -> Fact:
    """Code that is not a file of the user's counts by its name, so that an upgrade does not stop a resume."""
    path = Path(str(file).removeprefix("file://")).expanduser()
    if not (file and path.is_file()) or PACKAGE in path.resolve().parents or "site-packages" in path.parts:
        return Fact(name, _digest([name]))
    return Fact(f"{name} in {path.name}", _digest([name, _code(path)]))


def task_reward_fact(reward: str | None) -> Fact:
    file, _, name = (reward or "").partition(".py:")
    return code_fact(file + ".py" * bool(name), name or (DEFAULT_FUNCTION if reward else "the default"))


def combined(facts: Iterable[Fact], settings: object = None) -> Fact:
    labels, digests = zip(*facts, strict=True)
    return Fact(" and ".join(labels), _digest([digests, settings]))
