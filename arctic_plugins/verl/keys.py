"""verl's keys and ours, read without importing verl, and what to say of one that does not exist."""

import difflib
import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from arctic_core import ConfigError
from arctic_plugins.adapter.dotted_keys import flatten
from arctic_plugins.verl import upstream


def verl_folder() -> Path:
    if (folder := upstream.verl_folder()) is None:
        raise ConfigError("verl is not installed. Install arctic-plugins[verl].")
    return folder


@cache
def verl_defaults() -> dict[str, Any]:
    return dict(flatten(yaml.safe_load((verl_folder() / upstream.DEFAULTS_FILE).read_bytes())))


def own_defaults(name: str, prefix: str = "") -> dict[str, Any]:
    file = Path(__file__).parent / "config" / "common" / f"{name}.yaml"
    return dict(flatten(yaml.safe_load(file.read_bytes()), prefix))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def explain(failure: str) -> str:
    if re.search(r"override_grammar|Ambiguous value for argument", failure):
        return f"{failure}\nHydra needs quotes around such a value, as in \"key='my file (1).csv'\"."
    if not (found := re.search(r"Could not override '([^']+)'", failure)):
        return failure
    if found[1].partition(".")[0] == "async_training":
        from arctic_plugins.verl import modes  # which needs OmegaConf

        return f"{found[1]} is for a trainer of verl.experimental. Instead, {modes.EXPERIMENTAL_REMEDY}."
    if re.search(r"\.(megatron|veomni|torchtitan)\.", found[1]):  # the defaults are those of FSDP
        return f"verl has no key {found[1]!r}. Leave it out, or choose its engine with model_engine."
    known = [
        *verl_defaults(),
        *own_defaults("arctic_block", "remote_backend."),
        *own_defaults("arctic_defaults"),
    ]
    close = difflib.get_close_matches(found[1].lower(), known, n=1, cutoff=0.8)
    remedy = f"Did you mean {close[0]!r}?" if close else "To add a key of your own, put + before it."
    return f"verl has no key {found[1]!r}. {remedy}"
