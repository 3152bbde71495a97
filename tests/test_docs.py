"""The docs' examples run, and what the docs refer to exists."""

import inspect
import os
import re
import shutil

import pytest
from helpers import ROOT

import metadeconf as md
from metadeconf import auto, tools

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("experiments/*.md")])
GALLERY = sorted(ROOT.glob("docs/gallery/*.md"))
LONG_PAGES = ("guide.md", "suggest.md")
MODULES = {"": md, "models.": md.models, "data.": md.data, "likelihoods.": md.likelihoods}
MODULES |= {"auto.": auto, "tools.": tools}
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def run_examples(page):
    source = "\n".join(examples(page))
    assert "assert " in source, "An example should show what comes out."
    exec(compile(source, page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if page.name in LONG_PAGES else [])
        for page in PAGES
        if examples(page) and page not in GALLERY
    ],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", GALLERY, ids=lambda page: page.name)
def test_a_gallery_page_runs_and_draws_its_picture(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)
    picture = tmp_path / f"{page.stem}.png"
    assert picture.exists()
    if os.getenv("METADECONF_REDRAW"):
        shutil.copy(picture, page.parent)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_the_commands_that_a_page_shows_exist(page):
    for name in re.findall(
        r"python -m experiments\.([a-z][a-z_.\d]*\w)\b(?!\.)", page.read_text("utf-8")
    ):
        path = ROOT.joinpath("experiments", *name.split("."))
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists()


def test_the_api_page_has_every_public_name_once():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert sorted(re.findall(r"^\.\. auto\w+:: metadeconf\.([\w.]+)", page, re.M)) == sorted(PUBLIC)


@pytest.mark.parametrize(("name", "value"), PUBLIC.items(), ids=PUBLIC)
def test_a_public_docstring_explains_each_argument_and_has_an_example(name, value):
    assert value.__doc__
    if not inspect.isclass(value):
        explained = re.findall(r"^    (\w[\w, ]*):", inspect.getdoc(value), re.MULTILINE)
        assert set(inspect.signature(value).parameters) <= set(", ".join(explained).split(", "))
        assert f"{name}(" in value.__doc__.partition("Example:")[2]
