"""The docs' examples run, and what the docs refer to exists."""

import inspect
import re

import pytest
from helpers import ROOT

from docs import make_api

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "\n".join(examples(page))
    assert "assert " in source, "An example should show what comes out."
    exec(compile(source, page.name, "exec"), {"__name__": __name__})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links_and_flagfiles_exist(page):
    text = page.read_text("utf-8")
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / link if link else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    for name in re.findall(r"experiments/flagfiles/\w+\.cfg", text):
        assert (ROOT / name).exists()


def test_the_reference_is_current_and_has_every_public_name():
    page = make_api.PAGE.read_text("utf-8")
    assert page == make_api.page(), "Run python -m docs.make_api."
    assert sorted(re.findall(r"^### (.*)", page, re.MULTILINE)) == sorted(make_api.public_names())


@pytest.mark.parametrize(("name", "value"), make_api.public_names().items())
def test_a_public_docstring_explains_each_argument_and_has_an_example(name, value):
    assert value.__doc__
    if not inspect.isclass(value):
        explained = re.findall(r"^    (\w[\w, ]*):", inspect.getdoc(value), re.MULTILINE)
        assert set(inspect.signature(value).parameters) <= set(", ".join(explained).split(", "))
        assert f"{name}(" in value.__doc__.partition("Example:")[2]
