"""The manual's examples run, and what it points to exists."""

import doctest
import importlib
import re
import shlex

import pytest
from support import TESTS

import torchprune_ds as tds
from torchprune_ds.cli import main

PAGES = [TESTS.parent / "README.md", *sorted((TESTS.parent / "docs").glob("*.md"))]
TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", TEXTS[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path, monkeypatch):
    code = "\n".join(blocks(page, "python"))
    for module in re.findall(r"^import (\w+)", code, re.MULTILINE):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    exec(compile(code, page.name, "exec"), {"__name__": "example"})


def test_command_line_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (commands,) = blocks(TESTS.parent / "docs/cli.md", "sh")
    assert [main(shlex.split(line)[1:]) for line in commands.splitlines()] == [0, 0, 0]


@pytest.mark.parametrize(
    "name",
    [
        "patterns.selection",
        "model.summary",
        "compression.api",
        "deploy.shrinking",
        "interop.prune",
        "interop.search",
        "optim.optimizer",
        "scoring",
        "testing",
    ],
)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(f"torchprune_ds.{name}"))
    assert result.attempted and not result.failed


def test_links_and_named_tests_exist():
    suite = "".join(path.read_text(encoding="utf-8") for path in TESTS.rglob("test_*.py"))
    for page, text in TEXTS.items():
        for name in re.findall(r"`(test_\w+)`", text):
            assert f"def {name}(" in suite, name
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), target
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in TEXTS[path].lower().replace("-", " ")


def test_the_reference_names_everything_public():
    reference = TEXTS[TESTS.parent / "docs/api.md"]
    assert [
        name
        for name in tds.__all__ + tds.methods.__all__
        if not re.search(rf"[`.]{name}\b", reference)
    ] == []
