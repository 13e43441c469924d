"""`arctic-rl doctor`: what would stop a run or make it wrong, and how to mend it."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Literal

from arctic_core import plugins
from arctic_core.api.config import ArcticRLClientConfig
from arctic_core.api.plan import describe_plan
from arctic_core.cli.live_check import LiveCheck, smallest_job
from arctic_core.cli.recipes import load_recipe, read_overrides
from arctic_core.cli.scripts.interception import Task
from arctic_core.cli.scripts.rehearsal import rehearse
from arctic_core.client.create import create_arctic_rl_client
from arctic_core.errors import ArcticError, ConfigError
from arctic_core.futures import spawn
from arctic_core.terminal import as_text, print_json
from arctic_core.transports.onprem import OnPremTransport

DISTRIBUTION = "arctic-plugins"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIVE_REMEDY = "Do not train on this backend until its operator has mended that."


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "skipped", "failed"]
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RECIPE key=value",
        help="as for run, or -- and a command; without either, client settings",
    )
    parser.add_argument(
        "--config-only", action="store_true", help="need no model, data, credentials or hardware"
    )
    parser.add_argument(
        "--live", action="store_true", help="start the smallest job, check its maths, and cancel it"
    )
    parser.add_argument(
        "--training-gpus", type=int, help="for --live (default: the fewest that fit the settings)"
    )
    parser.add_argument("--json", action="store_true", help="for scripts")


def _attempt(check: str, work: Callable[[], str]) -> Finding:
    try:
        return Finding(check, "ok", work())
    except ArcticError as error:
        return Finding(check, "failed", str(error))


def _versions() -> str:
    """Of what is installed among our own requirements. A framework's own adapter checks its extra."""
    from packaging.requirements import Requirement

    found, problems = {"Python": sys.version.split()[0], DISTRIBUTION: metadata.version(DISTRIBUTION)}, []
    for requirement in map(Requirement, metadata.requires(DISTRIBUTION) or ()):
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            continue
        if requirement.name in ("verl", "skyrl", "torch", "transformers", "ray"):
            found[requirement.name] = version
        if not requirement.specifier.contains(version, prereleases=True):
            problems.append(
                f"{requirement.name} is {version}. Install '{requirement.name}{requirement.specifier}'."
            )
    if problems:
        raise ConfigError(" ".join(dict.fromkeys(problems)))
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _no_clash() -> str:
    try:
        version = metadata.version("arctic-platform")
    except metadata.PackageNotFoundError:
        return "not installed"
    raise ConfigError(
        f"arctic-platform {version} is installed, and both it and {DISTRIBUTION} own the arctic_platform "
        f"package. Uninstall both, then install {DISTRIBUTION} again."
    )


def _plugins() -> str:
    listed = plugins.inventory()
    return "; ".join(
        f"{kind}s: {', '.join(row['name'] for row in listed if row['kind'] == kind)}"
        for kind in ("backend", "framework")
    )


def _names_a_recipe(words: list[str]) -> bool:
    return bool(words) and "=" not in words[0]


def _client_config(options: argparse.Namespace) -> ArcticRLClientConfig:
    words, command = options.words, options.after_dashes
    if command is not None and words[:1] != command[:1]:
        raise ConfigError(f"Give either {words[0]!r} or a command after --, and not both.")
    if command is None and options.config_only and _names_a_recipe(words):
        recipe = load_recipe(words[0])
        command = recipe.framework.command(recipe.settings, words[1:])
    if command is not None:
        config = rehearse(command, Task("check_config" if options.config_only else "check")).config
        assert config is not None
        return config
    if not _names_a_recipe(words):
        settings = read_overrides(words)
        if options.live and settings.get("backend") == "cortex" and "model_name" not in settings:
            raise ConfigError("Name a model that your account offers, as in model_name=Qwen/Qwen3-0.6B.")
        return ArcticRLClientConfig(**{"model_name": DEFAULT_MODEL} | settings)
    recipe = load_recipe(words[0])
    if recipe.framework.client_config is None:
        raise ConfigError(f"The {recipe.framework.name} plugin cannot check a recipe. Give client settings.")
    with redirect_stdout(io.StringIO()):  # frameworks print as they are imported
        return recipe.framework.client_config(recipe.settings, words[1:])


def _findings(options: argparse.Namespace) -> Iterator[Finding]:
    yield _attempt("versions", _versions)
    yield _attempt("plugins", _plugins)
    yield _attempt("arctic-platform", _no_clash)
    try:
        config = _client_config(options)
    except ArcticError as error:
        yield Finding("settings", "failed", str(error))
        return
    yield Finding("settings", "ok", describe_plan(config))
    if options.config_only:
        yield _attempt("backend", lambda: _backend_takes(config))
        return
    backend = _attempt("backend", lambda: spawn(plugins.find_transport(config)(config).preflight()).result())
    yield backend
    if obstacle := _obstacle_to_sizing(config, backend):
        yield Finding("memory", "skipped", obstacle)
    else:
        yield _memory(config, for_recipe=_names_a_recipe(options.words))
    if options.live and backend.status == "ok":
        yield from _live_findings(config, options.training_gpus)


def _backend_takes(config: ArcticRLClientConfig) -> str:
    plugins.find_transport(config)(config).check_settings()
    return "it can honour the settings, as far as that shows without it"


def _obstacle_to_sizing(config: ArcticRLClientConfig, backend: Finding) -> str | None:
    if config.backend != "onprem" or config.url:
        return "only the backend knows its devices"
    if not all(map(find_spec, OnPremTransport.required_modules)):
        return f"it needs {DISTRIBUTION}[onprem]"
    return None if backend.status == "ok" else "mend the backend first"


def _memory(config: ArcticRLClientConfig, *, for_recipe: bool) -> Finding:
    from arctic_core.cli.sizing.report import size_run

    try:
        fits, lines = size_run(config, for_recipe=for_recipe)
    except ArcticError as error:
        return Finding("memory", "skipped", str(error))
    return Finding("memory", "ok" if fits else "failed", "\n".join(lines))


def _live_findings(config: ArcticRLClientConfig, training_gpus: int | None) -> Iterator[Finding]:
    try:
        client = create_arctic_rl_client(smallest_job(config, training_gpus))
    except ArcticError as error:
        yield Finding("job", "failed", str(error))
        return
    with client:
        yield Finding("job", "ok", f"started {client.jobs.training}")
        for name, passed, detail in LiveCheck(client).results():
            if passed is False:
                yield Finding(name, "failed", f"{detail.rstrip('.')}. {LIVE_REMEDY}")
            else:
                yield Finding(name, "ok" if passed else "skipped", detail)


def doctor(options: argparse.Namespace) -> int:
    if options.live and options.config_only:
        raise ConfigError("--live starts a job, which --config-only rules out. Give one of them.")
    if options.live:  # transformers draws its loading bars by this, here and in each worker
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    findings = []
    for finding in _findings(options):
        findings.append(finding)
        if not options.json:
            status = finding.status.upper() if finding.status == "failed" else finding.status
            label = f"{status:8}{finding.check:25}"
            print(label + as_text(finding.detail).replace("\n", "\n" + " " * len(label)), flush=True)
    if options.json:
        print_json([asdict(finding) for finding in findings])
    return int(any(finding.status == "failed" for finding in findings))
