"""A finished fit, with what can be done with it: predict, audit and save."""

import dataclasses
import os

import pandas as pd

from metadeconf.auto import storage
from metadeconf.auto.dataset.encoders import encoder_name
from metadeconf.auto.dataset.settings import Missing, listed_values
from metadeconf.auto.io.reading import Source
from metadeconf.auto.predicting import Request, predict_table
from metadeconf.auto.report.audit import Audit, audit_of
from metadeconf.auto.report.text import account
from metadeconf.auto.selection.findings import Findings
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.auto.selection.origin import Origin
from metadeconf.base.errors import InputError
from metadeconf.base.files import (
    local_path,
    replacing,
    require_free,
    without_non_finite,
    write_json,
)

Folder = str | os.PathLike[str]


class Results(Findings):
    """Holds a fitted model and its scores. Print it for the account that `metadeconf fit` gives.

    `results.json` has the same fields.

    Attributes:
        method: "blend", or the named method.
        weights: The weight of each method in it.
        metric: "mse" in the target's units, or "accuracy". For several targets it is "scaled mse",
            in which each is divided by its variance.
        test: The test score, as `mean`, `ci95` and `tasks`.
        coverage: The share of test labels inside the intervals, in the same form.
        unit: What `tasks` counts.
        targets: Each numeric target's `test` and `coverage`.
        scores: For classes, `log_loss`, `base_rate_log_loss`, `brier`, `auc` and any
            `expected_value_mse`.
        candidates: Each method's `validation`, `test`, `behind`, `steps`, `chosen_step` and
            `history`, and for classes its `log_loss` and `auc`.
        passed: Why other methods were left out.
        reference: The reference method that validated best.
        conclusion: The comparison with it, in words.
        data: The data, in words.
        notes: All that was left out or assumed.
        splits: Each split's task names.
        identifying, audits, sample, plots: What the audit and its page show.
    """

    def __init__(self, findings: Findings, model: FittedModel, origin: Origin) -> None:
        fields = dataclasses.fields(findings)
        super().__init__(**{field.name: getattr(findings, field.name) for field in fields})
        self._model, self._origin = model, origin

    def predict(
        self,
        *,
        support: Source,
        query: Source,
        out: Folder | None = None,
        decimal: str | None = None,
        missing: Missing = None,
        known: Source | None = None,
        encoder: Folder | None = None,
    ) -> pd.DataFrame:
        """Adapts to new tasks and labels their query rows, as `auto.predict` does."""
        options = (out, decimal, listed_values(missing), known, encoder_name(encoder))
        return predict_table(self._model, self._origin, Request(support, query, *options))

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
                for source in self._origin.files or ():
                    storage.record_source(draft, source)
        except OSError as error:
            raise InputError(f"Cannot write to {path} ({error.strerror}).") from error

    def __str__(self) -> str:
        return account(self)

    def __repr__(self) -> str:
        return f"<Results of {self.method}, with a test {self.metric} of {self.test}>"


def load(folder: Folder) -> Results:
    """Opens a stored fit. It runs no code from the files.

    Args:
        folder: A work directory, or a folder that `Results.save` wrote.

    Returns:
        The `Results`.

    Example:
        >>> from metadeconf import auto
        >>> import tempfile
        >>> sensors, support, query = auto.example()
        >>> sensors = sensors[["sensor", "voltage", "concentration"]][:400]
        >>> options = {"task": "sensor", "target": "concentration", "method": "mean"}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = auto.fit(sensors, workdir=folder, verbose=False, **options)
        ...     auto.load(folder).method
        'mean'
    """
    path = local_path(folder)
    findings = storage.stored_findings(path)
    return Results(findings, storage.stored_model(path), Origin(storage.recorded_sources(path)))


def predict(
    workdir: Folder,
    *,
    support: Source,
    query: Source,
    out: Folder | None = None,
    decimal: str | None = None,
    missing: Missing = None,
    known: Source | None = None,
    encoder: Folder | None = None,
) -> pd.DataFrame:
    """Adapts a stored fit to new tasks, and predicts their query rows.

    A task with no support rows is predicted without adaptation. That, and all else that was
    assumed, gives a `DataWarning`.

    Args:
        workdir: The folder that `fit` wrote.
        support: Labelled rows of one or more new tasks, in any form that `fit` takes.
        query: The rows to predict. They need no labels, and no task column if there is one task.
        out: Also write the result to this CSV, TSV, Parquet or xlsx file.
        decimal: As in `fit`.
        missing: Further values that stand for none, beside those that `fit` was given.
        known: For molecules, a table of their results in other tasks; by default the file that was
            fitted on. With "none", only their structures are used.
        encoder: A folder that holds the fit's own encoder, if it has moved or the hub is out of
            reach.

    Returns:
        The query's rows and columns in order, with `prediction`, and with `prediction_low` and
        `prediction_high` or a `probability_NAME` for each class.

    Example:
        >>> from metadeconf import auto
        >>> import tempfile
        >>> sensors, support, query = auto.example()
        >>> sensors = sensors[["sensor", "voltage", "concentration"]][:400]
        >>> options = {"task": "sensor", "target": "concentration", "method": "mean"}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = auto.fit(sensors, workdir=folder, verbose=False, **options)
        ...     auto.predict(folder, support=support, query=query).prediction.shape
        (90,)
    """
    options = (out, decimal, listed_values(missing), known, encoder_name(encoder))
    results = load(workdir)
    return predict_table(results._model, results._origin, Request(support, query, *options))


def audit(workdir: Folder) -> Audit:
    """Tells whether the model that `fit` left in `workdir` has memorised its training tasks.

    It writes `audit.json` and `report.html` there. It does not need the data.

    Args:
        workdir: The folder that `fit` wrote.

    Returns:
        An `Audit`.

    Example:
        >>> from metadeconf import auto
        >>> import tempfile
        >>> sensors, support, query = auto.example()
        >>> sensors = sensors[["sensor", "voltage", "concentration"]][:400]
        >>> options = {"task": "sensor", "target": "concentration", "method": "mean"}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = auto.fit(sensors, workdir=folder, verbose=False, **options)
        ...     auto.audit(folder).method
        'mean'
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
