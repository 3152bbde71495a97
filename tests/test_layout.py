"""Imports point one way, and names say which thing they mean."""

import ast
import collections
import graphlib
import importlib.util

import pytest
from helpers import ROOT

# A module may import from its own folder, and from those before it.
LAYERS = ["base", "sources", "gp", "models", "backbones", "regularizers", "_engine", "data"]
LAYERS += ["audit", "training", "_api"]
LAYERS += ["auto.io", "auto.dataset", "auto.predictors", "auto.searching", "auto.selection"]
LAYERS += ["auto.evaluation", "auto.model", "auto.report", "auto", "cli", "__main__"]


def modules_of(package):
    """Maps the full name of each module in a package to its file."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / package).rglob("*.py")
    }


MODULES = modules_of("metadeconf")


def imported_by(source, package):
    """Returns the library's modules that some source code imports, in any form or place."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                wholes = (f"{module}.{alias.name}" for alias in node.names)
                names += [whole if whole in MODULES else module for whole in wholes]
            case ast.Call(args=[ast.Constant(str(name))]) if "import" in ast.unparse(node.func):
                names.append(name)
    # The package itself hands out the names of `_api`.
    return {
        "metadeconf._api" if name == "metadeconf" else name for name in names if name in MODULES
    }


def imports_of(modules):
    return {
        name: imported_by(path.read_text("utf-8"), ".".join(path.relative_to(ROOT).parent.parts))
        for name, path in modules.items()
    }


IMPORTS = imports_of({name: path for name, path in MODULES.items() if name != "metadeconf"})
PAIRS = [(module, other) for module, others in IMPORTS.items() for other in others]


def is_in(module, folder):
    return f"{module}.".startswith(f"metadeconf.{folder}.")


def layer(module):
    return next(place for place, folder in enumerate(LAYERS) if is_in(module, folder))


@pytest.mark.parametrize(
    "source",
    [
        "import metadeconf.gp.prior",
        "import os, metadeconf.gp.prior as prior",
        "from metadeconf.gp import prior",
        "from metadeconf.gp.prior import anything",
        "from ..gp import prior",
        "def late():\n    from ..gp.prior import anything",
        "importlib.import_module('metadeconf.gp.prior')",
    ],
)
def test_each_form_of_import_is_seen(source):
    assert imported_by(source, "metadeconf.base") == {"metadeconf.gp.prior"}


def test_a_folder_imports_only_from_those_before_it():
    assert len(PAIRS) > 100
    assert [(module, other) for module, other in PAIRS if layer(other) > layer(module)] == []


def test_only_the_library_imports_its_engine():
    users = {module for module, other in PAIRS if is_in(other, "_engine")}
    assert "metadeconf._api" in users
    assert [module for module in users if layer(module) > LAYERS.index("_api")] == []


def test_no_imports_form_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(IMPORTS)


def test_no_two_classes_share_a_name():
    counts = collections.Counter(
        node.name
        for path in MODULES.values()
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    # `auto` has its own form of these two, in NumPy, so that it can predict without JAX.
    assert {name for name, count in counts.items() if count > 1} == {"Episodes", "Rows"}
