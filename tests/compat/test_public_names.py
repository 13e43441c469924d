"""The adapters use the core as a third party's would. mypy checks their calls' arguments."""

import ast

import arctic_core
from arctic_core import adapter_kit
from tests.compat.upstream import PLUGINS

NODES = [
    (file.name, node) for file in PLUGINS.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
]


def test_the_adapters_import_only_public_names():
    public = {module.__name__: module.__all__ for module in (arctic_core, adapter_kit)}
    used = {
        (node.module, each.name)
        for _, node in NODES
        if isinstance(node, ast.ImportFrom) and node.module.startswith("arctic_core")
        for each in node.names
    }
    assert [(module, name) for module, name in used if name not in public.get(module, ())] == []
    modules = {each.name for _, node in NODES if isinstance(node, ast.Import) for each in node.names}
    assert [name for name in modules if name.startswith("arctic_core.")] == []


def test_what_the_adapters_take_from_a_client_is_public_and_exists(client):
    """A client that is reached through a framework's untyped object is hidden from mypy."""
    used = {
        (file, node.attr)
        for file, node in NODES
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith((".client", "._client"))
    }
    assert {"fwd_bwd", "generate", "sync_weights"} <= {name for _, name in used}
    assert [(file, name) for file, name in used if name.startswith("_") or not hasattr(client, name)] == []
