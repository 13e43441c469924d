"""A pytest plugin that deals the tests out to the project's environments, by their markers.

A test runs in each environment whose marker it has. One that has no framework's marker also runs in verl's. A
`pytestmark` in a folder's `conftest.py` marks the whole folder.
"""

import ast
import importlib.util

import pytest

# Each framework has an environment and a marker of its own, under the name that it is imported by.
FRAMEWORKS = {
    "verl": "needs verl, and runs in its environment",
    "skyrl": "needs SkyRL, and runs in its environment",
}
MAIN = "verl"
ENDS = {"oldest": {"ends"}, "newest": {"ends", "newest"}}
MARKERS = FRAMEWORKS | {
    "ends": "also runs on the oldest and on the newest libraries that we support",
    "newest": "also runs on the newest libraries",
}


def pytest_addoption(parser):
    parser.addoption(
        "--environment",
        choices=[*FRAMEWORKS, *ENDS],
        help="Run this environment's share of the tests. Without it, all run whose framework is installed.",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    environment = config.getoption("environment")
    if environment in FRAMEWORKS and not importlib.util.find_spec(environment):
        raise pytest.UsageError(f"{environment} is not installed here. `make test` builds its environment.")


def runs_here(config, markers):
    environment, frameworks = config.getoption("environment"), markers & FRAMEWORKS.keys()
    if environment is None:
        return not frameworks or any(map(importlib.util.find_spec, frameworks))
    if environment in ENDS:
        return bool(markers & ENDS[environment])
    return environment in (frameworks or {MAIN})


def markers_of(node):
    return {marker.name for marker in node.iter_markers()} & MARKERS.keys()


def written_in(tree):
    """Markers are read from the source, since a file that imports its framework loads only beside it."""
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr in MARKERS)
    return {node.attr for node in names if ast.unparse(node.value) == "pytest.mark"}


def on_whole_file(tree):
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    marks = [node for node in assignments if ast.unparse(node.targets[0]) == "pytestmark"]
    return set().union(*map(written_in, marks))


def pytest_collectstart(collector):
    if isinstance(collector, pytest.Directory) and (conftest := collector.path / "conftest.py").exists():
        for name in on_whole_file(ast.parse(conftest.read_bytes())):
            collector.add_marker(name)


class UnloadedTest(pytest.Item):
    def runtest(self):
        raise AssertionError("A test of another environment must be deselected.")


class UnloadedFile(pytest.File):
    """Stands for a file with no test for this environment, so that its tests are counted as deselected."""

    def collect(self):
        functions = (node for node in self.stash[SOURCE].body if isinstance(node, ast.FunctionDef))
        names = [node.name for node in functions if node.name.startswith("test")]
        # Whether a case on the command line exists is for the environment that loads the file to say.
        asked = (argument.partition("::") for argument in self.config.args)
        names += [name for file, _, name in asked if name and file.endswith(self.path.name)]
        return [UnloadedTest.from_parent(self, name=name) for name in dict.fromkeys(names)]


SOURCE = pytest.StashKey[ast.Module]()
VISIBLE_MARKERS = pytest.StashKey[set]()


def pytest_pycollect_makemodule(module_path, parent):
    try:
        tree = ast.parse(module_path.read_bytes())
    except SyntaxError:
        tree = None
    on_all = markers_of(parent) | (on_whole_file(tree) if tree else set())
    on_some = on_all | (written_in(tree) if tree else set())
    # pytest reports a file that does not parse when it loads it.
    is_loaded = not tree or runs_here(parent.config, on_all) or runs_here(parent.config, on_some)
    file = (pytest.Module if is_loaded else UnloadedFile).from_parent(parent, path=module_path)
    file.stash[SOURCE], file.stash[VISIBLE_MARKERS] = tree, on_some
    return file


def pytest_collection_modifyitems(config, items):
    selected, deselected = [], []
    for item in items:
        if hidden := markers_of(item) - item.getparent(pytest.File).stash[VISIBLE_MARKERS]:
            raise pytest.UsageError(
                f"Other environments would miss {item.nodeid}. Write pytest.mark.{min(hidden)} in its file."
            )
        runs = not isinstance(item, UnloadedTest) and runs_here(config, markers_of(item))
        (selected if runs else deselected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def refuse_import_skip(config, report):
    """A framework's environment has all that its tests need, so `importorskip` would hide a fault there."""
    is_skip = report.skipped and isinstance(report.longrepr, tuple)
    if is_skip and config.getoption("environment") in FRAMEWORKS and "could not import" in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", report.longrepr[2].removeprefix("Skipped: ")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_import_skip(collector.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return refuse_import_skip(item.config, (yield))
