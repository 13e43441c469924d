"""Runs in both environments, each time against the framework that is installed."""

import ast
import importlib.util
import inspect
import subprocess
import sys

import pytest

from tests.compat import upstream
from tests.compat.private_uses import inherited_names, own_names, private_uses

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


@pytest.fixture(scope="module")
def uses_by_module():
    trees = {module: ast.parse(inspect.getsource(module)) for module in upstream.modules(FRAMEWORK)}
    own = own_names(tree for module, tree in trees.items() if not module.__name__.endswith(".upstream"))
    return {
        module.__name__: private_uses(
            tree, upstream.UPSTREAM[FRAMEWORK], own | own_names([tree]), inherited_names(module)
        )
        for module, tree in trees.items()
    }


def test_only_the_upstream_modules_use_the_frameworks_private_side(uses_by_module):
    users = {name: uses for name, uses in uses_by_module.items() if uses}
    packages = (*upstream.PACKAGES[FRAMEWORK], f"{FRAMEWORK}.sft")
    assert users.keys() == {f"arctic_plugins.{each}.upstream" for each in packages}, users


def test_each_private_name_that_they_use_is_pinned(uses_by_module):
    private = {name for uses in uses_by_module.values() for name in uses if name.startswith("_")}
    pinned = {name.rpartition(".")[2] for name in upstream.pins(FRAMEWORK)}
    pythons_own = {
        "__class__",
        "__code__",
        "__globals__",
        "__module__",
        "__qualname__",
        "__subclasses__",
        "_getframe",
    }
    assert private - pinned - pythons_own - upstream.UNRELEASED == upstream.PRIVATE_DATA[FRAMEWORK].keys()
    for name, module in upstream.PRIVATE_DATA[FRAMEWORK].items():
        assert name in inspect.getsource(importlib.import_module(module)), f"{module} has lost {name}."


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from verl.a import _b", {"_b"}),
        ("from verl import a\na.b = 1", {"a.b ="}),
        ("from verl import REGISTRY\nREGISTRY['b'] = 1", {"REGISTRY['b'] ="}),
        ("class A:\n def _step(self): ...", {"_step"}),
        ("self._step = self._own + self._unknown", {"_step", "_unknown"}),
        ("self.buffer._own()", {"_own"}),
        ("getattr(a, '_b'), f(__c__=1)", {"_b", "__c__"}),
        ("inspect.currentframe().f_locals", {"currentframe", "f_locals"}),
        ("class A:\n def _own(self): self._own = super().__init__", set()),
    ],
)
def test_each_kind_of_private_use_is_found(source, expected):
    assert private_uses(ast.parse(source), ["verl"], {"_own", "_step"}, {"_step"}) == expected


def test_the_entry_points_import_no_framework():
    entry_points = ["verl.launcher", "skyrl.launcher", "tinker.command", "legacy.client"]
    entry_points += ["verl.register"] if FRAMEWORK == "verl" else []  # which needs Hydra
    lines = [f"import arctic_plugins.{name}" for name in entry_points]
    lines.append("import sys; print(sorted({'verl', 'skyrl', 'torch', 'ray'} & set(sys.modules)))")
    assert subprocess.check_output([sys.executable, "-c", "\n".join(lines)], text=True) == "[]\n"
