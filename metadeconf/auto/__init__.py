"""Fits, audits and predicts on your own tables and images. `docs/own-data.md` is the manual."""

from metadeconf.auto.auditing import Audit, audit
from metadeconf.auto.example import example
from metadeconf.auto.fitting import fit
from metadeconf.auto.predicting import DataWarning, predict
from metadeconf.auto.selection.results import Results

__all__ = ["Audit", "DataWarning", "Results", "audit", "example", "fit", "predict"]
