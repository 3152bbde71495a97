"""A finished fit, with what can be done with it: predict, audit and save."""

import dataclasses
import os
from pathlib import Path

import pandas as pd

from metadeconf.auto import storage
from metadeconf.auto.dataset.settings import Missing, listed_values
from metadeconf.auto.io.reading import Source
from metadeconf.auto.predicting import predict_table
from metadeconf.auto.report.audit import Audit, audit_of
from metadeconf.auto.report.text import account
from metadeconf.auto.selection.findings import Findings
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.base.errors import InputError
from metadeconf.data.files import (
    local_path,
    replacing,
    require_free,
    without_non_finite,
    write_json,
)

Folder = str | os.PathLike[str]


class Results(Findings):
    """What `fit` returns. Print it for the account that `metadeconf fit` gives.

    `docs/own-data.md` describes its fields.
    """

    def __init__(self, findings: Findings, model: FittedModel, sources: list[Path] | None) -> None:
        """`sources` are the files that were fitted on, or None if they are not known."""
        fields = dataclasses.fields(findings)
        super().__init__(**{field.name: getattr(findings, field.name) for field in fields})
        self._model, self._sources = model, sources

    def predict(
        self,
        *,
        support: Source,
        query: Source,
        out: Folder | None = None,
        decimal: str | None = None,
        missing: Missing = None,
    ) -> pd.DataFrame:
        """Adapts to new tasks and labels their query rows, as `auto.predict` does."""
        return predict_table(
            self._model, support, query, out, decimal, listed_values(missing), self._sources
        )

    def audit(self) -> Audit:
        """Tells whether the model has memorised its training tasks. It writes no file."""
        return audit_of(self)

    def save(self, folder: Folder) -> None:
        """Stores the fit in a new or empty folder, for `auto.load`, `predict` and `audit`."""
        path = local_path(folder).absolute()
        require_free(path)
        try:
            with replacing(path) as draft:
                storage.write_fit(draft, self, self._model)
                for source in self._sources or ():
                    storage.record_source(draft, source)
        except OSError as error:
            raise InputError(f"Cannot write to {path} ({error.strerror}).") from error

    def __str__(self) -> str:
        return account(self)

    def __repr__(self) -> str:
        return f"<Results of {self.method}, with a test {self.metric} of {self.test}>"


def load(folder: Folder) -> Results:
    """Opens a work directory, or a folder that `Results.save` wrote. It runs no code from it."""
    path = local_path(folder)
    findings = storage.stored_findings(path)
    return Results(findings, storage.stored_model(path), storage.recorded_sources(path))


def predict(
    workdir: Folder,
    *,
    support: Source,
    query: Source,
    out: Folder | None = None,
    decimal: str | None = None,
    missing: Missing = None,
) -> pd.DataFrame:
    """Returns the query's rows and columns, in order, with predictions added.

    The columns added are `prediction`, and `prediction_low` and `prediction_high` or a
    `probability_NAME` for each class. A task with no support rows is predicted without adaptation.
    That, and all else that was assumed, raises a `DataWarning`.

    Args:
        workdir: As `fit` left it.
        support: Labelled rows of one or more new tasks, in any form that `fit` takes.
        query: The rows to predict. They need no labels, and no task column if there is one task.
        out: Also write the result to this CSV, TSV, Parquet or xlsx file.
        decimal: As in `fit`.
        missing: Further values that stand for none, beside those that `fit` was given.
    """
    results = load(workdir)
    return predict_table(
        results._model, support, query, out, decimal, listed_values(missing), results._sources
    )


def audit(workdir: Folder) -> Audit:
    """Tells whether the model that `fit` left in `workdir` has memorised its training tasks.

    It writes `audit.json` and `report.html` there. It does not need the data.
    """
    from metadeconf.auto.report.page import report_page  # Slow to import, and predict has no need.

    folder = local_path(workdir)
    findings = storage.stored_findings(folder)
    found = audit_of(findings)
    page = report_page(found, findings)
    try:
        write_json(folder / storage.AUDIT, without_non_finite(found.to_dict()))
        with replacing(folder / storage.REPORT) as draft:
            draft.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder} ({error.strerror}); copy it first.") from error
    return found
