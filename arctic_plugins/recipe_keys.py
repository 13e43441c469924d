"""A recipe's nested settings as the dotted keys that both frameworks take."""

from collections.abc import Iterator, Mapping
from typing import Any


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        # "+" marks a key that the framework's config lacks, and Hydra wants it before the whole path.
        name = str(key).lstrip("+")
        path = f"++{prefix.lstrip('+')}{name}" if name != key else prefix + name
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{path}.")
        else:
            yield path, value
