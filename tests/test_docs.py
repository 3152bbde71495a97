"""The docs' examples run, and what the docs refer to exists."""

import re

import pytest
from helpers import ROOT

import metadeconf as md

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(examples(page))
    assert "assert " in source, "An example should show what comes out."
    exec(compile(source, page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flagfiles_exist(page):
    text = page.read_text("utf-8")
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    flagfiles = [ROOT / name for name in re.findall(r"experiments/flagfiles/\w+\.cfg", text)]
    assert [path for path in links + flagfiles if not path.exists()] == []


def test_every_public_name_is_in_the_reference():
    text = "".join(
        (ROOT / "docs" / page).read_text("utf-8")
        for page in ("api.md", "methods.md", "architecture.md")
    )
    names = [*md.__all__, *md.models.__all__, *md.data.__all__]
    assert [name for name in names if not re.search(rf"`(\w+\.)*{name}\b", text)] == []
