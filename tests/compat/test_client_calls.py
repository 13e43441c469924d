"""Each call that the adapters make on the client, so that neither side can change it unseen."""

import ast
import inspect
import re

import pytest

import arctic_core
from arctic_core import ArcticRLClient, adapter_kit
from tests.compat.upstream import PLUGINS

# `_` is a positional argument.
CALLS = {
    "adapter/*.py": {
        "delete_checkpoint(_)",
        "export_hf(_, adapter_only)",
        "fwd_bwd(_, _, _, entropy, scores)",
        "fwd_no_grad(_, _, entropy)",
        "load_checkpoint(_, weights_only)",
        "save_checkpoint(_)",
        "step(_)",
    },
    "verl/*.py": {
        "fwd_bwd(_, _, _)",
        "fwd_no_grad(_, _)",
        "fwd_no_grad(_, _, _, entropy)",
        "generate(_, _)",
        "reconnect_config()",
        "save_checkpoint(_)",
        "sync_weights()",
    },
    "skyrl/*.py": {
        "fwd_no_grad(_, reference_model)",
        "generate(_, _)",
        "save_checkpoint(_)",
        "sync_weights()",
    },
    "tinker/*.py": {
        "delete_checkpoint(_)",
        "export_hf(_, adapter_only)",
        "fwd_bwd(_, _)",
        "fwd_bwd(_, _, scores)",
        "fwd_no_grad(_)",
        "generate(_, _)",
        "load_checkpoint(_)",
        "load_checkpoint(_, weights_only)",
        "save_checkpoint(_)",
        "step(_, optimizer)",
        "sync_weights()",
    },
}


def calls_in(files):
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        is_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        if is_method and re.search(r"(client|_reference|\bolder)$", ast.unparse(node.func.value)):
            yield node.func.attr, ["_"] * len(node.args), [each.arg for each in node.keywords]


@pytest.mark.parametrize("part", CALLS)
def test_the_adapters_make_these_calls_and_the_client_takes_them(part):
    found = set()
    for method, positional, keywords in calls_in(PLUGINS.glob(part)):
        inspect.signature(getattr(ArcticRLClient, method)).bind(
            "self", *positional, **dict.fromkeys(keywords)
        )
        found.add(f"{method}({', '.join([*positional, *keywords])})")
    assert found == CALLS[part]


def test_the_adapters_import_only_public_names():
    imports = [
        node
        for file in PLUGINS.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("arctic_core")
    ]
    public = {module.__name__: module.__all__ for module in (arctic_core, adapter_kit)}
    used = {(node.module, each.name) for node in imports for each in node.names}
    assert [(module, name) for module, name in used if name not in public.get(module, ())] == []
