"""A recipe's nested settings as the dotted keys that both frameworks take."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

from arctic_core import ConfigError


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        # "+" marks a key that the framework's config lacks, and Hydra wants it before the whole path.
        name = str(key).lstrip("+")
        path = f"++{prefix.lstrip('+')}{name}" if name != key else prefix + name
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{path}.")
        else:
            yield path, value


def recipe_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, with the task's text kept from OmegaConf."""
    values, seen = {}, set()
    for key, value in flatten(settings):
        if key.lstrip("+") in seen:
            raise ConfigError(f"The recipe sets {key.lstrip('+')} twice. Keep one.")
        seen.add(key.lstrip("+"))
        values[key] = _escape(value, settings) if _is_task_key(key) and isinstance(value, str) else value
    return values


def with_task_text(
    settings: Mapping[str, Any], overrides: Sequence[str], spell: Callable[[str], str]
) -> list[str]:
    """The overrides, where a task's value is plain text, which `spell` puts in the framework's syntax."""
    spelt = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if equals and _is_task_key(key) and text != "null":
            if quoted := re.fullmatch(r"""(["'])((?:(?!\1)[^\\]|\\.)*)\1""", text, re.DOTALL):
                text = quoted[2].replace(f"\\{quoted[1]}", quoted[1])
            override = f"{key}={spell(_escape(text, settings))}"
        spelt.append(override)
    return spelt


def check_task_is_used(arguments: Sequence[str], train_key: str, test_key: str, loader_key: str) -> None:
    """Other keys of a framework's command line can leave the task block without effect."""
    chosen = {key.lstrip("+"): text for key, _, text in (each.partition("=") for each in arguments)}
    task = {key for key, text in chosen.items() if _is_task_key(key) and text not in ("null", '""')}
    if task and chosen.get(loader_key) == "null":
        raise ConfigError(f"{min(task)} would have no effect, as {loader_key}=null. Leave one out.")
    sources = f"{chosen.get(train_key)} {chosen.get(test_key)}"
    for split, key in (("train", train_key), ("test", test_key)):
        is_read = re.search(rf"task[:.]{split}", sources) or chosen.get(key) in ("[]", "null")
        if f"task.{split}" in task and not is_read:
            raise ConfigError(
                f"task.{split} would not be read, as {key} does not name task:{split}. Name it there, or "
                "start from a `custom` recipe."
            )


def unescape(text: str) -> str:
    return re.sub(r"(?<=\$)%(?:7B|25)", lambda found: unquote(found[0]), text)


def _escape(text: str, settings: Mapping[str, Any]) -> str:
    """`${` is text, unless it starts `${oc.env:NAME}` or the name of another setting.

    OmegaConf's own backslash would not do, as verl resolves its config more than once.
    """
    blocks = "|".join(re.escape(str(key).lstrip("+").partition(".")[0]) for key in ("oc", *settings))
    return re.sub(rf"(?<=\$)(?:\{{(?!(?:{blocks})\.\w)|%(?=7B|25))", lambda found: quote(found[0]), text)


def _is_task_key(key: str) -> bool:
    return key.lstrip("+").startswith("task.")
