"""No test can be left out of `make test` unseen."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.environments import ENDS, FRAMEWORKS

ROOT = Path(__file__).parents[2]
FILES = {
    "test_mixed.py": """import pytest
def test_plain(): pass
@pytest.mark.parametrize("case", [pytest.param(1, marks=pytest.mark.ends), 2])
def test_cases(case): pass
@pytest.mark.newest
def test_newest(): pass
@pytest.mark.skyrl
def test_inner_import(): import skyrl
""",
    "test_both.py": """import pytest
pytestmark = [pytest.mark.verl, pytest.mark.skyrl]
def test_both(): pass
""",
    "folder/conftest.py": "import pytest\npytestmark = pytest.mark.skyrl",
    "folder/test_top.py": "import pytest, skyrl\n@pytest.mark.parametrize('n', [1])\ndef test_top(n): pass",
    ".skyrl/skyrl.py": "",
    ".verl/verl.py": "",
}


@pytest.fixture
def suite(tmp_path):
    """Runs a small suite as `make` does, in environments that each have one empty framework or none."""
    for name in (*FRAMEWORKS, *ENDS):
        folder = tmp_path / f".{name}"
        (program := folder / "bin" / "pytest").parent.mkdir(parents=True)
        command = f'"{sys.executable}" -SP -m pytest -v --no-header -p tests.support.environments "$@"'
        program.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}:{folder}:$PYTHONPATH" exec {command}\n')
        program.chmod(0o755)
    # Without the installed packages, since a framework is among them.
    (libraries := tmp_path / "libraries").mkdir()
    for name in ("_pytest", "iniconfig", "packaging", "pluggy", "py.py", "pygments", "pytest"):
        (libraries / name).symlink_to(Path(pytest.__file__).parents[1] / name)
    (tmp_path / "pytest.ini").write_text("[pytest]\nnorecursedirs = libraries")

    def run(environments, *options, **more_files):
        for name, text in (FILES | {f"{name}.py": text for name, text in more_files.items()}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        folders = [each if "=" in each else f"{each}=.{each}" for each in environments.split()]
        done = subprocess.run(
            [ROOT / ".ci" / "pytest-in", *folders, "--", *options],
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], "PYTHONPATH": str(libraries)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, set(re.findall(r"::test_(\S+) PASSED", done.stdout)), done.stdout

    return run


@pytest.mark.parametrize(
    ("environment", "expected", "num_deselected"),
    [
        ("verl", {"plain", "cases[1]", "cases[2]", "newest", "both"}, 2),
        ("skyrl", {"inner_import", "both", "top[1]"}, 4),
        ("oldest", {"cases[1]"}, 6),
        ("newest", {"cases[1]", "newest"}, 5),
    ],
)
def test_an_environment_runs_its_share_and_counts_the_rest(environment, expected, num_deselected, suite):
    status, passed, output = suite(environment)
    assert (status, passed) == (0, expected), output
    assert f"{num_deselected} deselected" in output


def test_a_selection_needs_a_test_in_only_one_environment(suite):
    assert suite("verl skyrl", "folder/test_top.py::test_top[1]")[:2] == (0, {"top[1]"})
    assert suite("verl skyrl", "-k", "plain")[:2] == (0, {"plain"})
    assert suite("verl skyrl", "-k", "typo")[:2] == (pytest.ExitCode.NO_TESTS_COLLECTED, set())


@pytest.mark.parametrize(
    ("environment", "source", "message"),
    [
        ("skyrl=.verl", "", "skyrl is not installed"),
        ("verl", "import skyrl", "No module named 'skyrl'"),
        ("verl", "import pytest\npytest.importorskip('absent')", "could not import 'absent'"),
        ("verl", "import pytest\ndef test_it(): pytest.importorskip('absent')", "could not import 'absent'"),
        ("verl", "from pytest import mark\n@mark.skyrl\ndef test_it(): pass", "Write pytest.mark.skyrl"),
    ],
)
def test_a_test_that_would_run_nowhere_fails(environment, source, message, suite):
    status, _, output = suite(environment, test_new=source)
    assert status != 0
    assert message in output


def test_make_runs_every_environment():
    commands = re.findall(r"^(test|test-ends):.*\n\t(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = {target: set(re.findall(r"(\w+)=", command)) for target, command in commands}
    assert named == {"test": FRAMEWORKS.keys(), "test-ends": ENDS.keys()}
