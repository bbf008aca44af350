"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import graphlib
import importlib.util
import re

from support import TESTS

ROOT = TESTS.parent
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "torchprune_ds").rglob("*.py")
}


def imports_of(module):
    """Every import statement counts, also inside a function or under TYPE_CHECKING."""
    path, found = FILES[module], set()
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            found.update(name if name in FILES else base for name in names)
    return found & FILES.keys()


def test_there_is_no_cycle():
    graph = {module: imports_of(module) for module in FILES}
    assert "torchprune_ds.kernels" in graph["torchprune_ds.patterns.entries"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_each_part_imports_only_from_those_listed_before_it():
    table = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    order = re.findall(r"`(\w+)(?:/|\.py)`", " ".join(table))

    def place(module):
        return order.index((*module.split("."), "__init__")[1])

    upward = [(m, other) for m in FILES for other in imports_of(m) if place(other) > place(m)]
    assert not upward
