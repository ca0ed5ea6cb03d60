"""The manual's code runs, its links lead somewhere, and it names everything that is public."""

import asyncio
import inspect
import re
import sys
import types
from pathlib import Path

import pytest

import asyncstreams
from asyncstreams import Topology
from asyncstreams._config.settings import FIELDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INDEX = ROOT / "docs" / "README.md"
TUTORIAL = ROOT / "docs" / "tutorial.md"  # Its code is several files, which tests/cli/test_tutorial.py runs.


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != TUTORIAL], ids=name_of)
def test_the_code_of_a_page_runs(page, monkeypatch):
    module = types.ModuleType(f"docs_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), vars(module))
    for name, found in list(vars(module).items()):
        if isinstance(found, Topology) and found._graph.nodes:
            assert found._compile({}, {})[0].stages
        elif name.startswith("test_") and inspect.isawaitable(result := found()):
            asyncio.run(result)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_page_setting_and_public_name_is_listed():
    index, settings, api = ((ROOT / "docs" / name).read_text() for name in ("README.md", "settings.md", "api.md"))
    assert [page.name for page in PAGES[1:] if page != INDEX and f"]({page.name})" not in index] == []
    assert [name for name in FIELDS if f"`{name}`" not in settings] == []
    assert [name for name in asyncstreams.__all__ if not re.search(rf"`[^`]*\b{name}\b", api)] == []
