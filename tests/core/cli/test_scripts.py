"""`run -- COMMAND` and `doctor -- COMMAND`, on a framework that a plugin adds."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from arctic_core import Launch
from arctic_core.cli import main
from arctic_core.cli.scripts import programs

PLUGIN = """
import sys
from pathlib import Path
from arctic_core import ArcticRLClientConfig, ConfigError, EntryPoint, Framework, hookimpl
from arctic_core.adapter_kit import read_overrides

def command(launch):
    if "bad=1" in launch.arguments:
        raise ConfigError("bad=1 cannot be honoured.")
    return [*launch.command, f"taken={launch.num_processes}"]

def check(launch, config_only):
    command(launch)
    return ArcticRLClientConfig(model_name=f"only-{config_only}", **read_overrides(launch.arguments))

@hookimpl
def arctic_rl_frameworks():
    entry = EntryPoint(lambda launch: launch.target in ("toy", "toy.py"), command, check, ["fresh=1"])
    return [Framework("toy", Path(), None, starts_ray=False, entry_points=[entry])]
"""
TRAINING = """
import json, os, sys, time
from arctic_core.adapter_kit import StepReport
StepReport(step=1, total_steps=1, reward=0.25).publish({})
with open("trained.tmp", "w") as file:
    json.dump({"arguments": sys.argv[1:], "secret": os.environ.get("SECRET"), "pid": os.getpid()}, file)
os.rename("trained.tmp", "trained.json")
time.sleep(60 * ("wait=1" in sys.argv))
"""
SCRIPT = """
python -c 'print(6 * 7)' > probed
python prepare.py
{} "$@" 2>&1 | tee log
touch finished
"""


@pytest.fixture(autouse=True)
def toy(tmp_path, monkeypatch):
    (info := tmp_path / "site/toy_plugin-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[arctic_rl]\ntoy = toy_plugin\n")
    (info.parent / "toy_plugin.py").write_text(PLUGIN)
    (tmp_path / "toy.py").write_text(TRAINING)
    (tmp_path / "prepare.py").write_text("open('prepared', 'w').close()")
    (tmp_path / "my.env").write_text("# a key\nexport SECRET='a b'\n")
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


def script(launch="python3 -m toy"):
    Path("go.sh").write_text(SCRIPT.format(launch))
    return ["--", "bash", "go.sh"]


def trained():
    return json.loads(Path("trained.json").read_text())


@pytest.mark.parametrize(
    ("launch", "taken", "secret"),
    [
        (f"{sys.executable} -u -W ignore toy.py", None, None),
        ("PYTHONPATH=$KEPT python -m toy", None, None),
        ("uv run --isolated --extra fsdp --env-file my.env -m toy", None, "a b"),
        ("uv run --frozen torchrun --standalone --nnodes=2 --nproc_per_node 4 -m toy", 8, None),
    ],
)
def test_a_scripts_training_program_is_taken_over(launch, taken, secret, monkeypatch, capsys):
    monkeypatch.setenv("KEPT", os.environ["PYTHONPATH"])
    assert main(["run", "--fresh", "--run-dir", "out", *script(launch), "x=$a b", "--"]) == 0
    assert trained()["arguments"] == ["x=$a b", "--", "fresh=1", f"taken={taken}"]
    assert trained()["secret"] == secret
    assert Path("probed").read_text() == "42\n"
    assert Path("prepared").exists()
    assert Path("finished").exists()
    assert "0.250" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ("python -m toy bad=1", "bad=1 cannot be honoured"),
        ("python prepare.py", "started no training program"),
        ("torchrun --nnodes 2 --node_rank=1 toy.py", "node 0 alone"),
    ],
)
def test_a_refusal_fails_the_run_though_the_script_hides_it(launch, message, capsys):
    assert main(["run", *script(launch)]) == 2
    assert message in capsys.readouterr().err
    assert not Path("trained.json").exists()


def test_doctor_checks_the_training_program_and_runs_no_other(capsys):
    settings = ["backend=cortex", "training_gpus=8", "sampling_gpus=4", "sampling_tp_size=2"]
    assert main(["doctor", "--config-only", *script(), *settings]) == 0
    assert (
        "only-True on cortex; workers: 2 sampling of 2 GPUs each, 8 training; Cortex bills 12 GPUs"
        in capsys.readouterr().out
    )
    assert Path("probed").exists()
    assert not any(Path(name).exists() for name in ("prepared", "trained.json", "finished"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["bad=1"], "bad=1 cannot be honoured"),
        (["backend=cortex", "offload_optimizer=true"], "no setting for offload_optimizer"),
        (["backend=cortex", "cortex.training_config.sp_size=2"], "must divide 1 GPUs"),
    ],
)
def test_doctor_refuses_settings_without_the_backend(settings, message, capsys):
    assert main(["doctor", "--config-only", "--", "python", "-m", "toy", *settings]) == 1
    assert message in capsys.readouterr().out


def test_a_dry_run_prints_the_command_that_would_train(capsys):
    assert main(["run", "--dry-run", *script(), "a=1"]) == 0
    assert capsys.readouterr().out.replace("\\", "").split()[1:] == ["-m", "toy", "a=1", "taken=None"]
    assert not Path("prepared").exists()


def test_terminating_the_launcher_ends_the_training_under_a_shell():
    launcher = [sys.executable, "-c", "from arctic_core.cli import main; main()", "run", *script(), "wait=1"]
    with subprocess.Popen(launcher, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("trained.json").exists():
            time.sleep(0.05)
        training = psutil.Process(trained()["pid"])
        process.send_signal(signal.SIGTERM)
    assert psutil.wait_procs([training], timeout=20)[1] == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-um a.b x", Launch("a.b", True, ["x"])),
        ("-X dev -ma.b -c", Launch("a.b", True, ["-c"])),
        ("-Wignore a.py -m b", Launch("a.py", False, ["-m", "b"])),
        ("-uc pass a.py", None),
        ("- a.py", None),
        ("--version", None),
    ],
)
def test_pythons_own_options_are_passed_over(arguments, expected):
    assert programs.python_program(arguments.split()) == expected
