"""Finds what the example scripts of a checkout would launch, without launching it.

Each runs in a copy of its folder, with a PATH on which the launchers only record their arguments. That is no
sandbox, so read a new checkout's scripts first.
"""

import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from arctic_core import Launch
from arctic_core.cli.scripts import programs

EXAMPLES = {"verl": "examples", "skyrl": "examples/train", "arctic": "recipes"}
# arctic-platform's SkyRL recipes import this from SkyRL's checkout.
INTEGRATION = "integrations/arctic_rl"
LEFT_OUT = {
    r"ascend_extras|_npu_|(sapo_trainer|sft/gsm8k)/run_qwen3_8b_fsdp": "Ascend only",
    r"thunder_agent|sft/gsm8k/run_mimo_7b_mtp": "does more than launch",
    r"prepare_|restart_multi_ray|retrieval_launch|serve_|run_vllm_server|run_tinker_server": "trains nothing",
    r"generation/run_deepseek|run_generation_gsm8k|run_deepseek_v4_megatron_lite": "trains nothing",
}
RECORDED = ("python", "python3", "uv", "torchrun", "ray", "pip", "wget", "curl", "hf", "git")
HARMLESS = ("awk", "basename", "bash", "cat", "date", "dirname", "env", "wc")
RECORDER = """#!/bin/sh
[ "$1" = -c ] && exit 1  # a probe for an NPU or for CUDA
{ printf '%s\\0' "$PWD:$PYTHONPATH" "${0##*/}" "$@"; printf '\\036'; } >>"$RECORD"
"""
# What some scripts demand of their user.
VARIABLES = {
    **dict.fromkeys(("HDFS_ROOT", "RAY_DATA_HOME", "DATA_ROOT", "ckpts_home", "LORA_ADAPTER_PATH"), "/data"),
    **dict.fromkeys(("KIMI_K2_6_MODEL_PATH", "FLASH_MODEL_PATH"), "/model"),
    "SYNC_DIR": "s3://bucket/sync",
    "EXTERNAL_PROXY_URL": "http://127.0.0.1:9",
    "EXTERNAL_SERVER_URLS": "['http://127.0.0.1:9']",
    "INFER_BACKEND": "vllm",
}
FEWEST_SETTINGS = 8


@dataclass(frozen=True)
class Script:
    source: str
    name: str
    folders: Sequence[str] = ()
    """Where it runs, and then its PYTHONPATH."""
    launch: Launch | None = None
    left_out: str | None = None


def _prepare(scratch: Path) -> None:
    for folder in ("bin", "home/data/merged", f"skyrl/{INTEGRATION}"):
        (scratch / folder).mkdir(parents=True)
    for name in ("train", "val", "validation", "merged/train", "merged/test"):
        (scratch / f"home/data/{name}.parquet").touch()
    for name in HARMLESS:
        (scratch / "bin" / name).symlink_to(shutil.which(name))
    stubs = dict.fromkeys(RECORDED, RECORDER) | {"mkdir": "#!/bin/sh\n", "tee": "#!/bin/sh\ncat\n"}
    for name, text in stubs.items():
        (scratch / "bin" / name).write_text(text)
        (scratch / "bin" / name).chmod(0o755)


def _longest_call(script: Path, root: Path, scratch: Path, needs: Sequence[str] = ()) -> list[str]:
    home, calls, text = scratch / "home", scratch / "calls", script.read_text()
    calls.write_bytes(b"")
    given = {name: VARIABLES[name] for name in needs} | {"SKYRL_HOME": scratch / "skyrl"}
    given |= {"HOME": home, "USER": "user", "PATH": scratch / "bin", "RECORD": calls}
    if "train.parquet" in text and "download_data.py" in text:  # these stop unless the data is there
        given["DATA_DIR"] = home / "data"
    positional = ["8", home / "out"] if "<nproc_per_node> <save_path>" in text else []
    command = [scratch / "bin/bash", script, *positional]
    done = subprocess.run(command, cwd=root, env=given, input=b"", capture_output=True, timeout=20)
    if done.returncode and not needs and (needs := [name for name in VARIABLES if name in text]):
        return _longest_call(script, root, scratch, needs)
    return max((call.split("\0")[:-1] for call in calls.read_text().split("\036")), key=len)


def _launch(call: list[str]) -> Launch | None:
    if call[0] == "ray":  # `ray job submit ... -- COMMAND`, whose command a user would run directly
        call = call[call.index("--") + 1 :]
    if call[0] == "uv":
        call = programs.uv_run(call[1:])[1]
    launch = programs.python_program(call[1:] if programs.PYTHON.fullmatch(call[0]) else call)
    return launch and programs.without_torchrun(launch)


def scripts(source: str, checkout: Path, scratch: Path) -> Iterator[Script]:
    if not (scratch / "bin").exists():
        _prepare(scratch)
    root = scratch / source
    examples = shutil.copytree(checkout / EXAMPLES[source], root / EXAMPLES[source])
    if (checkout / INTEGRATION).is_dir():
        shutil.copytree(checkout / INTEGRATION, root / INTEGRATION, dirs_exist_ok=True)
    for file in sorted(examples.rglob("*.sh")):
        script = Script(source, str(file.relative_to(examples)))
        if why := next((why for names, why in LEFT_OUT.items() if re.search(names, script.name)), None):
            yield replace(script, left_out=why)
        elif " ".join(call := _longest_call(file, root, scratch)).count("=") < FEWEST_SETTINGS:
            yield replace(script, left_out="the script fails")
        else:
            yield replace(script, folders=list(filter(None, call[0].split(":"))), launch=_launch(call[1:]))
