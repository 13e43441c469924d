"""Finds the Python program in a command line of `python`, `torchrun` or `uv run`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from arctic_core.errors import ConfigError
from arctic_core.plugins import Launch

PYTHON = re.compile(r"python(3(\.\d+)?)?")
PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X", "--check-hash-based-pycs")
TORCHRUN_MODULES = ("torch.distributed.run", "torch.distributed.launch")
# All other options of these two take a value.
TORCHRUN_FLAGS = ("-m", "--module", "--standalone", "--no-python", "--run-path", "--use-env")
UV_FLAGS = re.compile(
    r"-[qvnUsm]+|--(no-(?!(extra|group|.*-package)$).*|all-.*|only-dev|dev|exact|isolated|active|locked|frozen"
    r"|module|script|upgrade|reinstall|refresh|offline|quiet|verbose|native-tls|system-certs|managed-python"
    r"|compile-bytecode|preview)"
)

Options = list[tuple[str, str]]


def _split(words: Sequence[str], is_flag: re.Pattern[str] | Collection[str]) -> tuple[Options, list[str]]:
    """The leading options, and the rest."""
    options, rest = [], list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name, equals, value = word.partition("=")
        name = name.replace("_", "-")
        alone = is_flag.fullmatch(name) if isinstance(is_flag, re.Pattern) else name in is_flag
        options.append((name, value if equals or alone or not rest else rest.pop(0)))
    return options, rest


def python_program(arguments: Sequence[str]) -> Launch | None:
    """None for `-c`, standard input and the like."""
    words = iter(arguments)
    for word in words:
        if word in PYTHON_OPTIONS_WITH_VALUES:
            next(words, None)
        elif not word.startswith("-"):
            return Launch(word, False, list(words))
        elif word == "-" or re.match(r"-[a-bd-ln-zA-VYZ]*c", word):
            break
        elif (found := re.fullmatch(r"-[a-ln-zA-VYZ]*m(.*)", word)) and (name := found[1] or next(words, "")):
            return Launch(name, True, list(words))
    return None


def is_script(launch: Launch, name: str) -> bool:
    return not launch.is_module and Path(launch.target).name == name


def without_torchrun(launch: Launch) -> Launch:
    if not (is_script(launch, "torchrun") or (launch.is_module and launch.target in TORCHRUN_MODULES)):
        return launch
    listed, rest = _split(launch.arguments, TORCHRUN_FLAGS)
    options = dict(listed)
    if not rest or "--no-python" in options:
        return launch
    per_node, nodes = options.get("--nproc-per-node", "1"), options.get("--nnodes", "1").split(":")[-1]
    if per_node in ("auto", "gpu"):
        import torch

        per_node = str(max(1, torch.cuda.device_count()))
    if not (per_node.isdecimal() and nodes.isdecimal()):
        raise ConfigError(f"torchrun needs numbers, not --nproc-per-node={per_node} --nnodes={nodes}.")
    if (rank := options.get("--node-rank", "0")) != "0":
        raise ConfigError(
            f"This is torchrun's node {rank}. Run the command on node 0 alone, and join the others to its "
            "Ray cluster."
        )
    found = Launch(rest[0], bool({"-m", "--module"} & options.keys()), rest[1:])
    return replace(found, num_processes=int(per_node) * int(nodes))


def uv_run(arguments: Sequence[str]) -> tuple[Options, list[str]] | None:
    """The options of `uv run`, and the command that it would start. None for uv's other commands."""
    before, rest = _split(arguments, UV_FLAGS)
    if rest[:1] != ["run"]:
        return None
    options, command = _split(rest[1:], UV_FLAGS)
    if not command:
        return None
    names = {name for name, _ in options}
    if names & {"-m", "--module"}:
        command = ["python", "-m", *command]
    elif names & {"-s", "--script"} or command[0].endswith(".py"):
        command = ["python", *command]
    return before + options, command
