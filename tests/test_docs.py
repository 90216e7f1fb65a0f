"""Every code example in the README, the docs and the docstrings runs, and prints what it shows."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import masked_layers as ml

ROOT = Path(__file__).parents[1]
PAGES = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
DOWNLOADS = "# downloads"
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


def doctests():
    names = {"torch": torch} | {name: getattr(ml, name) for name in ml.__all__}
    for found in pkgutil.walk_packages(ml.__path__, "masked_layers."):
        if ".triton." in found.name:  # which has no examples, and needs Triton
            continue
        tests = doctest.DocTestFinder().find(importlib.import_module(found.name), globs=names)
        yield from (test for test in tests if test.examples)


@pytest.mark.parametrize("test", list(doctests()), ids=lambda test: test.name)
def test_docstring(test):
    assert not doctest.DocTestRunner(verbose=False).run(test).failed


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES.args[1] if "```python" in page.read_text(encoding="utf-8")],
    ids=lambda page: page.name,
)
def test_examples_on_a_page(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code, shown in EXAMPLE.findall(page.read_text(encoding="utf-8")):
        if DOWNLOADS in code:  # test_hub.py runs it
            continue
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or doctest.OutputChecker().check_output(
            shown, printed, doctest.ELLIPSIS
        ), printed


@PAGES
def test_links_configs_and_make_targets_exist(page):
    text, makefile = (file.read_text(encoding="utf-8") for file in (page, ROOT / "Makefile"))
    files = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    files += [ROOT / config for config in re.findall(r"configs/\w+\.yaml", text)]
    assert [file for file in files if not file.exists()] == []
    targets = re.findall(r"(?:^|`)make ([a-z0-9-]+)", text, re.MULTILINE)
    assert [target for target in targets if f"\n{target}:" not in makefile] == []
