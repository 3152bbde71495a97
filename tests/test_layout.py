"""Imports point one way, and names say which thing they mean."""

import ast
import collections
import graphlib
import importlib.util
import subprocess
import sys

import pytest
from helpers import ROOT

# A module may import from its own folder, and from those before it.
LAYERS = ["base", "sources", "tools", "gp", "models", "backbones", "regularizers", "_engine"]
LAYERS += ["data", "audit", "training", "_api"]
LAYERS += ["auto.io", "auto.dataset", "auto.predictors", "auto.searching", "auto.selection"]
LAYERS += ["auto.evaluation", "auto.model", "auto.report", "auto", "cli", "__main__"]

PUBLIC = ["tools", "data", "models", "auto", "gp.likelihoods"]
# The experiments use exported names, except for these modules.
INNER_MODULES_IN_EXPERIMENTS = {
    # The measuring commands time or check one stage of the library.
    "_engine.speed.compiling": "checks the compiler's options on a device",
    "_engine.speed.devices": "gives all contenders the same precision and placement",
    "_engine.speed.unrolling": "times bursts of steps as long as those of `train`",
    "training.stepper": "times the compiled training loop alone",
    "models.hub.decoders": "times GPT-2 with random weights",
    "models.hub.transformer": "gives that model its sizes",
    "auto.dataset.loading": "times the loading of a table alone",
    "auto.dataset.settings": "holds that loading's settings, and the default encoders",
    "sources.molecules": "gives the rivals the count fingerprints that `fit` uses",
    # `experiments.encoders` scores a fit's predictor and a baseline on the same encoded tasks.
    "auto.model.storage": "opens the fit's predictor",
    "auto.io.reading": "reads the test classes",
    "auto.dataset.episodes": "holds the tasks",
    "auto.dataset.batches": "encodes them",
    "auto.predictors.base": "names the type of both predictors",
    "auto.predictors.prototypes": "is the baseline",
    # The harness runs the stages of `train` and of the audit itself, to act between them.
    "training.loop": "redraws the first weights, and tracks test scores",
    "training.workdir": "ties a run's folder to its flags",
    "training.hosts": "connects the hosts before they compile",
    "training.compilation_cache": "shares the cache of the `metadeconf` command",
    "_engine.first_state": "refuses an unfit method before any data is fetched",
    "base.signature": "describes the rows for that check",
    "audit.single_model": "keeps the audit's score of each task",
    "audit.measuring": "indexes those scores",
    "audit.advice": "leaves out a cure that the tasks already have",
    "audit.plots": "draws a run's curves and its audit",
    "regularizers.dropgrad": "lists the choices of a flag",
    "regularizers.taml": "lists the choices of a flag",
    "base.objectives": "reports the signed correlation behind the metric r2",
    # Data sets are read and written by the same rules as a user's files.
    "base.files": "checks paths, lists files and reads versioned manifests",
    "sources.images": "decodes and resizes images",
    "auto.io.delimited": "reads CSV files",
    "auto.io.table": "names a bad cell in an error",
    "auto.io.text": "reads cells as text",
    "auto.io.numbers": "reads cells as numbers",
    "auto.io.writing": "writes the table that `fit` is given",
}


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


def test_the_experiments_import_only_the_listed_inner_modules():
    imported = set().union(*imports_of(modules_of("experiments")).values())
    inner = {module.removeprefix("metadeconf.") for module in imported} - {"_api", *PUBLIC}
    assert inner == set(INNER_MODULES_IN_EXPERIMENTS)


def test_the_experiments_take_only_exported_names_from_public_modules():
    modules = ["metadeconf", *(f"metadeconf.{name}" for name in PUBLIC)]
    exported = {module: {*importlib.import_module(module).__all__} for module in modules}
    exported["metadeconf"].add("auto")
    aliases = {"md": "metadeconf", "auto": "metadeconf.auto"}
    aliases |= {f"md.{module.rpartition('.')[2]}": module for module in modules[1:]}
    used = set()
    for path in modules_of("experiments").values():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module in exported:
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in aliases:
                used.add((aliases[ast.unparse(node.value)], node.attr))
    assert {("metadeconf.tools", "require"), ("metadeconf.data", "Sampler")} <= used
    assert [(module, name) for module, name in used if name not in exported[module]] == []


def test_the_tools_and_the_errors_load_without_jax():
    program = """
import sys
from metadeconf import DivergenceError, InputError, tools
assert "jax" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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
