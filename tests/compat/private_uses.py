"""Finds where an adapter's source reaches past its framework's public side."""

import ast
import inspect
import re

from tests.compat import upstream

# Python's own, which show nothing private.
PLAIN_DUNDERS = {
    "__file__",
    "__getitem__",
    "__init__",
    "__main__",
    "__mro__",
    "__name__",
    "__reduce__",
    "__traceback__",
}
STACK_INSPECTION = {"currentframe", "f_back", "f_globals", "f_locals", "walk_stack"}


def _is_private(name):
    return bool(re.fullmatch(r"_+[A-Za-z]\w*", name)) and name not in PLAIN_DUNDERS


def inherited_names(module):
    """The private methods and attributes of the framework's classes that the module's classes build on."""
    bases = {base for _, theirs in upstream.classes(module) for base in theirs}
    # By module, because Ray's subclass of an actor has no source of its own.
    sources = {inspect.getsource(inspect.getmodule(base)) for base in bases}
    return {name for source in sources for name in re.findall(r"(?:self\.|def )(_\w+)", source)}


def own_names(trees):
    """What our classes define or assign on `self`."""
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.ClassDef):
            for item in node.body:
                targets = [getattr(item, "target", None), *getattr(item, "targets", ())]
                names |= {getattr(item, "name", None), *(getattr(each, "id", None) for each in targets)}
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_on_self(node):
            names.add(node.attr)
    return names


def _is_on_self(node):
    return getattr(node.value, "id", None) in ("self", "cls")


def _root(node):
    return _root(node.value) if isinstance(node, ast.Attribute | ast.Subscript) else getattr(node, "id", None)


def private_uses(tree, packages, own, inherited):
    """Each private name, look at the stack, and change to a framework's module, class or registry."""
    imported = upstream.imported_names(tree, packages)
    found = {part for name in imported.values() for part in re.split("[.:]", name) if _is_private(part)}
    fragments = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in set(ast.walk(tree)) - fragments:
        is_written = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        # `app.state` is where a Starlette application takes its settings.
        if is_written and _root(node) in imported and ".app.state." not in ast.unparse(node):
            found.add(f"{ast.unparse(node)} =")
        if isinstance(node, ast.Attribute):
            is_ours = _is_on_self(node) and node.attr in own - inherited
            if node.attr in STACK_INSPECTION or (_is_private(node.attr) and not is_ours):
                found.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            found |= set(filter(_is_private, {getattr(item, "name", "") for item in node.body} & inherited))
        elif isinstance(node, ast.keyword | ast.Constant):
            name = node.arg if isinstance(node, ast.keyword) else node.value
            if isinstance(name, str) and _is_private(name):
                found.add(name)
    return found
