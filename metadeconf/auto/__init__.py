"""Fits, audits and predicts on your own tables and images. `docs/own-data.md` is the manual."""

import importlib
from typing import Any

from metadeconf.auto.example import example
from metadeconf.auto.fitting import fit
from metadeconf.auto.model.predicting import DataWarning
from metadeconf.auto.report.audit import Audit
from metadeconf.auto.results import Results, audit, load, predict

_ESTIMATORS = ("FewShotClassifier", "FewShotRegressor")
__all__ = [
    "Audit",
    "DataWarning",
    "FewShotClassifier",
    "FewShotRegressor",
    "Results",
    "audit",
    "example",
    "fit",
    "load",
    "predict",
]


def __getattr__(name: str) -> Any:
    """The estimators are imported when first used, since scikit-learn is slow to import."""
    if name not in _ESTIMATORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("metadeconf.auto.estimators"), name)
