"""Each name that `arctic_core` exports, with its signature, is pinned in `public_api.txt`.

After a change that you meant, run `python -m tests.core.test_public_api` and read the diff.
"""

import enum
import functools
import inspect
from pathlib import Path

import pydantic

import arctic_core

PINS = Path(__file__).with_name("public_api.txt")


def is_ours(value):
    return getattr(value, "__module__", "").startswith("arctic_core")


def signature(function):
    """Without annotations, which mypy checks and which name private modules."""
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def default_of(field):
    if field.is_required():
        return ""
    if field.default_factory:
        return " = <factory>"
    value = field.default
    if isinstance(value, pydantic.BaseModel):
        return f" = {type(value).__name__}()"
    return f" = {sorted(map(str, value)) if isinstance(value, frozenset) else value!r}"


def describe_class(name, kind):
    yield f"class {name}({', '.join(base.__name__ for base in kind.__bases__)})"
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
    elif issubclass(kind, pydantic.BaseModel):
        yield from (f"{name}.{key}{default_of(field)}" for key, field in kind.model_fields.items())
    elif is_ours(kind.__init__) or hasattr(kind, "_fields"):
        yield name + signature(kind)
    members = {
        key: each for base in reversed(kind.__mro__) if is_ours(base) for key, each in vars(base).items()
    }
    for key, member in sorted(members.items()):
        if key.startswith("_"):
            continue
        if inspect.isfunction(function := getattr(member, "__func__", member)):
            yield from describe(f"{name}.{key}", function) if is_ours(function) else ()
        elif isinstance(member, property | functools.cached_property):
            yield f"{name}.{key}"


def describe(name, value):
    if inspect.isclass(value):
        yield from describe_class(name, value)
    elif inspect.isfunction(value):
        yield "async " * inspect.iscoroutinefunction(value) + name + signature(value)
    elif inspect.ismodule(value):
        for key, member in sorted(vars(value).items()):
            if not key.startswith("_") and getattr(member, "__module__", None) == value.__name__:
                yield from describe(f"{name}.{key}", member)
    else:
        yield name


def public_api():
    return [
        line for name in sorted(arctic_core.__all__) for line in describe(name, getattr(arctic_core, name))
    ]


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert public_api() == PINS.read_text().splitlines(), __doc__


def test_every_exported_exception_is_an_arctic_error():
    classes = filter(inspect.isclass, (getattr(arctic_core, name) for name in arctic_core.__all__))
    errors = {kind for kind in classes if issubclass(kind, Exception)}
    assert {kind for kind in errors if not issubclass(kind, arctic_core.ArcticError)} == set()


if __name__ == "__main__":
    PINS.write_text("\n".join([*public_api(), ""]))
