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

# These need JAX or scikit-learn, which are slow to import, and of no use for a prediction.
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
    if name not in _LATER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATER[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *globals()})
