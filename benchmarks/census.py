"""How many example scripts of verl, SkyRL and arctic-platform pass `arctic-rl doctor --config-only`?

It reads the checkouts that it is given, as `launch_scripts.py` describes. Each program gets doctor's check
in a fork of one process, which saves importing its framework each time.
"""

import argparse
import importlib
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import SKYRL_PYTHON, Targets
from launch_scripts import EXAMPLES, Script, scripts

from arctic_core import ArcticError, Launch, plugins
from arctic_core.cli.scripts.rehearsal import OFFLINE

TARGET = 150
ACCEPTED, STALE = "accepted", "keys that the stock framework lacks"
PYTHONS = {"verl": sys.executable, "skyrl": SKYRL_PYTHON}
PRELOADED = {"verl": "verl.trainer.main_ppo", "skyrl": "skyrl.train.entrypoints.main_base"}
# A refusal counts under the first that it matches.
CAUSES = {
    "vision": r"(?i)vision|multimodal|image|video",
    "multi-token prediction": r"mtp",
    "routing replay": r"rout(ing|er)_replay|routed_experts",
    "quantization": r"quantiz|qat|fp8|kv_cache_dtype",
    "external or split servers": r"external_|enable_pd|disaggregation",
    "profiling or simulation": r"profiler|simulate_training",
    "Megatron's expert adapters or biases": r"all of a GPU's experts|expert biases",
    "the framework's own check fails": r"refuses this config|already registered",
    "its own packages are not installed": r"No module named|not installed",
}


def _framework(script: Script) -> str:
    return "skyrl" if "skyrl" in (script.source, *script.name.split("/")) else "verl"


def _refusal(launch: Launch) -> str | None:
    entries = (entry for framework in plugins.frameworks().values() for entry in framework.entry_points)
    if (entry := next((each for each in entries if each.matches(launch)), None)) is None:
        return f"No entry point takes {launch.target}."
    try:
        config = entry.check(launch, True)
        plugins.find_transport(config)(config).check_settings()
    except ArcticError as error:
        return str(error)
    return None


def _stock_rejects(launch: Launch) -> bool:
    """Only where the program is the framework's own, and only for keys that it does not have."""
    try:
        if launch.target.startswith("verl."):
            _compose_in_verl(launch)
        elif launch.target == PRELOADED["skyrl"]:
            from skyrl.train.config import SkyRLTrainConfig

            SkyRLTrainConfig.from_cli_overrides(list(launch.arguments))
    except Exception:
        return True
    return False


def _compose_in_verl(launch: Launch) -> None:
    from hydra import compose, initialize_config_module

    importlib.import_module(launch.target)
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--config-name", default="sft_trainer_engine" if "sft" in launch.target else "ppo_trainer"
    )
    parser.add_argument("--config-path")
    options, overrides = parser.parse_known_args(launch.arguments)
    if launch.target.startswith("verl.trainer."):
        with initialize_config_module("verl.trainer.config", version_base=None):
            compose(options.config_name, overrides)


def _judge(script: Script) -> tuple[str, str]:
    os.chdir(script.folders[0])
    launch = script.launch
    sys.path[:0] = script.folders  # the check adds a script's own folder
    try:
        refusal = _refusal(launch)
    except (Exception, SystemExit) as error:
        refusal = f"The check itself failed: {error!r}"
    if refusal is None:
        return ACCEPTED, ""
    if _stock_rejects(launch):
        return STALE, refusal
    return next((name for name, words in CAUSES.items() if re.search(words, refusal)), "other"), refusal


def _judge_all(file: Path, framework: str) -> None:
    importlib.import_module(PRELOADED[framework])
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        file.write_bytes(pickle.dumps(pool.map(_judge, pickle.loads(file.read_bytes()), chunksize=1)))


def _verdicts(found: list[Script], scratch: Path) -> dict[str, tuple[str, str]]:
    verdicts = {f"{each.source}/{each.name}": (f"left out: {each.left_out}", "") for each in found}
    for framework, python in PYTHONS.items():
        if own := [each for each in found if each.launch and _framework(each) == framework]:
            (file := scratch / framework).with_suffix(".pickle").write_bytes(pickle.dumps(own))
            command = [python, __file__, "--judge", file.with_suffix(".pickle"), framework]
            variables = os.environ | OFFLINE
            if (done := subprocess.run(command, env=variables, capture_output=True, text=True)).returncode:
                sys.exit(done.stderr[-2000:])
            judged = pickle.loads(file.with_suffix(".pickle").read_bytes())
            verdicts |= {f"{each.source}/{each.name}": one for each, one in zip(own, judged, strict=True)}
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for source in EXAMPLES:
        parser.add_argument(f"--{source}", type=Path, metavar="CHECKOUT")
    parser.add_argument("--list", action="store_true", help="each script's verdict too")
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the scripts' names")
    parser.add_argument("--judge", nargs=2, help=argparse.SUPPRESS)
    options, targets = parser.parse_args(), Targets()
    if options.judge:
        return _judge_all(Path(options.judge[0]), options.judge[1])
    if not (checkouts := {name: path for name in EXAMPLES if (path := getattr(options, name))}):
        parser.error("give at least one checkout")
    with tempfile.TemporaryDirectory() as folder:
        found = [each for name, path in checkouts.items() for each in scripts(name, path, Path(folder))]
        verdicts = _verdicts([each for each in found if re.search(options.only, each.name)], Path(folder))
    for name, (verdict, refusal) in verdicts.items() if options.list else ():
        print(f"{name}: {verdict}. {' '.join(refusal.split())[:400]}")
    counts = Counter((verdict, name.partition("/")[0]) for name, (verdict, _) in verdicts.items())
    totals = Counter(verdict for verdict, _ in verdicts.values())
    print(f"{'':40}{''.join(f'{name:>8}' for name in checkouts)}     all")
    for verdict, total in totals.most_common():
        print(f"{verdict:40}{''.join(f'{counts[verdict, name]:8}' for name in checkouts)}{total:8}")
    if len(checkouts) == len(EXAMPLES) and not options.only:
        targets.at_least("scripts accepted", totals[ACCEPTED], TARGET)
    return targets.exit()


if __name__ == "__main__":
    main()
