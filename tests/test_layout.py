"""Imports point one way."""

import ast
import graphlib

from helpers import ROOT

# A module may import from its own folder, and from those before it.
LAYERS = [
    "base",
    "sources",
    "gp",
    "models",
    "backbones",
    "regularizers",
    "_engine",
    "data",
    "audit",
    "training",
    "_api",
]
LAYERS += ["auto.io", "auto.dataset", "auto.predictors", "auto.searching", "auto.selection"]
LAYERS += ["auto.evaluation", "auto.model", "auto.report"]
LAYERS += ["auto", "cli", "__main__"]
PACKAGE = ROOT / "metadeconf"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("metadeconf"):
            source = node.module.removeprefix("metadeconf").lstrip(".")
            for name in node.names:
                whole = f"{source}.{name.name}".lstrip(".")
                yield whole if whole in MODULES else source


IMPORTS = {name: set(imported_by(path)) for name, path in MODULES.items()}


def layer(module):
    return next(place for place, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}."))


def test_a_folder_imports_only_from_those_before_it():
    pairs = [(module, other) for module, others in IMPORTS.items() for other in others]
    assert len(pairs) > 100
    assert [(module, other) for module, other in pairs if layer(other) > layer(module)] == []


def test_no_imports_form_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(MODULES)
