"""Fits, audits and predicts on your own tables and images. `docs/own-data.md` is the manual."""

import importlib
from typing import TYPE_CHECKING, Any

from metadeconf.auto.example import example
from metadeconf.auto.model.predicting import DataWarning
from metadeconf.auto.report.audit import Audit
from metadeconf.auto.results import Results, audit, load, predict, suggest

if TYPE_CHECKING:
    from metadeconf.auto.estimators import FewShotClassifier, FewShotRegressor
    from metadeconf.auto.fitting import fit

# These are imported on first use, from these modules. They need JAX or scikit-learn, which are slow
# to import and which most predictions do without.
_LATER = {"fit": "fitting", "FewShotClassifier": "estimators", "FewShotRegressor": "estimators"}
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
    "suggest",
]


def __getattr__(name: str) -> Any:
    """Imports `fit` or an estimator when it is first used."""
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATER[name]}"), name)


def __dir__() -> list[str]:
    """Lists the module's names, with those that are not imported yet."""
    return sorted({*__all__, *globals()})
