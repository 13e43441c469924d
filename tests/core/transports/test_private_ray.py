"""A Ray that we start leaves its owner's environment alone, and asks no cloud where it runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from arctic_core import BackendError, Framework, hookimpl, register_plugin
from arctic_core.cli import main
from arctic_core.transports.ray import cluster
from tests.support.environment import unchanged_environment

# As the user's `sitecustomize`, this runs in each of Ray's Python processes, and refuses what would go out.
OBSERVER = """
import os, sys

def note(*words):
    with open(os.environ["OBSERVED"], "a") as file:
        print(*words, file=file)

def observe(event, arguments):
    if event == "open" and str(arguments[0]).endswith("ray_bootstrap_config.yaml") and arguments[1] == "r":
        note("read", arguments[0], os.path.exists(arguments[0]))
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host and host not in ("127.0.0.1", "::1", "::ffff:127.0.0.1", "localhost", os.uname().nodename):
        note("refused", host)
        raise OSError("refused by the test")

sys.addaudithook(observe)
import tests.support.site.sitecustomize  # which this file hides
"""
REPORT = """
def report():
    import psutil
    from tests.support.processes import wait_until
    worker = ray.get(ray.remote(lambda: dict(os.environ)).remote())
    wait_until(lambda: os.path.exists(os.environ["OBSERVED"]))
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    with open(sys.argv[1], "w") as file:
        json.dump({
            "homes": [os.environ["HOME"], worker["HOME"]],
            "huge_pages": worker.get("THP_MEM_ALLOC_ENABLE"),
            "cpus": ray.cluster_resources()["CPU"],
            "listening": sorted({each.removeprefix("::ffff:") for each in listening}),
            "found_by_others": ray._private.utils.read_ray_address(),
        }, file)
"""
CLIENT = f"""
import json, os, sys, ray
from arctic_core.transports.ray.cluster import ray_connection
from tests.support.environment import unchanged_environment
{REPORT}
# Ray itself points `breakpoint()` at its debugger in every driver.
with unchanged_environment(but="PYTHONBREAKPOINT"), ray_connection():
    report()
"""
DRIVER = f"""
import json, os, sys, ray
{REPORT}
ray.init(num_cpus=1, include_dashboard=False)
report()
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Takes the tests' own switches away, except the scratch home that stops metadata requests."""
    (tmp_path / "sitecustomize.py").write_text(OBSERVER)
    for name in [name for name in os.environ if name.startswith(("RAY_", "THP_")) and name != "RAY_TMPDIR"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("OBSERVED", str(tmp_path / "observed"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])]))

    def check():
        found = json.loads((tmp_path / "report").read_text())
        assert found["homes"] == [os.environ["HOME"]] * 2
        assert (found["huge_pages"], found["listening"], found["found_by_others"]) == (
            "1",
            ["127.0.0.1"],
            None,
        )
        (observed,) = set((tmp_path / "observed").read_text().splitlines())
        verb, file, exists = observed.split()
        assert (verb, exists) == ("read", "True")
        assert Path(file).parent.name.startswith("arctic-ray-")
        assert not Path(file).parent.exists()
        return found

    return check


def test_a_clients_ray_changes_nothing_in_the_clients_process(check, tmp_path):
    subprocess.run([sys.executable, "-c", CLIENT, tmp_path / "report"], check=True, timeout=120)
    check()


def test_a_frameworks_driver_has_the_real_home_and_the_ray_it_asks_for(check, tmp_path, request):
    class Plugin:
        @hookimpl
        def arctic_rl_frameworks(self):
            command = [sys.executable, "-c", DRIVER, str(tmp_path / "report")]
            return [Framework("driver", tmp_path, lambda *_: command)]

    (tmp_path / "recipe.yaml").write_text("framework: driver\n")
    request.addfinalizer(register_plugin(Plugin()))
    with unchanged_environment():
        assert main(["run", "--run-dir", str(tmp_path / "run"), str(tmp_path / "recipe.yaml")]) == 0
    assert check()["cpus"] == 1


def test_a_ray_that_cannot_start_says_why(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise OSError('no room')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(BackendError, match=r"(?s)private Ray.*no room"), cluster._private_ray():
        pass


def test_importing_the_engine_changes_nothing(monkeypatch):
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    # The second comparison is of what a child process inherits.
    program = """
import os, subprocess, torch
before = dict(os.environ), subprocess.check_output("env")
import arctic_core.engine
assert before == (dict(os.environ), subprocess.check_output("env"))
assert torch.empty(1 << 22).data_ptr() % 4096 == 0 or os.uname().sysname != "Linux", "no huge pages"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
