"""Runs in both environments, each time against the framework that is installed."""

import importlib.util

import pytest

from tests.compat import upstream

pytestmark = [pytest.mark.verl, pytest.mark.skyrl]

FRAMEWORK = "skyrl" if importlib.util.find_spec("skyrl") else "verl"
REMEDY = f"Check the adapter against each, then run `python -m tests.compat.upstream {FRAMEWORK}`."


def test_the_framework_has_each_name_and_signature_that_the_adapter_relies_on():
    assert not (changes := upstream.changes(FRAMEWORK)), "\n".join([*changes, REMEDY])
    assert "missing" not in upstream.pins(FRAMEWORK).values()


def test_the_pins_cover_all_that_the_adapter_imports_or_overrides():
    assert upstream.relied_on(FRAMEWORK) == upstream.pins(FRAMEWORK).keys(), REMEDY


def test_a_changed_signature_is_named(monkeypatch):
    name = upstream.INDIRECT[FRAMEWORK][0]
    owner, _, method = name.rpartition(".")
    monkeypatch.setattr(upstream._resolve(owner), method, lambda renamed: None)
    assert upstream.changes(FRAMEWORK) == [
        f"{name} was {upstream.pins(FRAMEWORK)[name]}, and is now (renamed)"
    ]
