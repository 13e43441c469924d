"""Puts our classes in front of a user's subclasses of SkyRL's, so that both take effect."""

from collections.abc import Collection, Iterable
from typing import Any

from arctic_plugins.adapter import remote_backend


def users_overrides(classes: Iterable[type], ours: type, names: Collection[str]) -> list[str]:
    """Which of these methods the classes define, apart from `ours` and its bases."""
    own = [kind for kind in classes if kind not in ours.__mro__]
    return [f"{kind.__name__}.{name}" for kind in own for name in names if name in vars(kind)]


def mix_in(ours: type, instance: Any, replaced: Collection[str] = ()) -> None:
    """`ours` passes each call on to the instance's own class, but for the methods that it has `replaced`.

    A user's hook returns a finished object of a class that it names itself, so the class changes afterwards.
    """
    theirs = type(instance)
    if not issubclass(theirs, ours):
        hidden = users_overrides(theirs.__mro__, ours, replaced)
        remote_backend.refuse([f"{method} (remove it: the backend does that work)" for method in hidden])
        instance.__class__ = ours if issubclass(ours, theirs) else type(theirs.__name__, (ours, theirs), {})
