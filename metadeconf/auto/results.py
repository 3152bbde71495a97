"""The entry points for a finished fit: `Results`, `load`, `predict`, `suggest` and `audit`.

`auto/model/__init__.py` gives the path that a query takes from here.
"""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.encoders import encoder_name
from metadeconf.auto.dataset.settings import Missing, listed_values
from metadeconf.auto.evaluation.findings import Findings
from metadeconf.auto.io.reading import Source
from metadeconf.auto.model import storage
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.origin import Origin
from metadeconf.auto.model.predicting import predict_table, score_table
from metadeconf.auto.model.requests import Request
from metadeconf.auto.model.suggesting import SuggestOptions, suggest_table
from metadeconf.auto.report.audit import Audit, audit_of
from metadeconf.auto.report.text import account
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
        held_out: The same `score` and `coverage` over all tasks that were held out at some point,
            each as `mean`, the `low` and `high` ends of its 95% interval, and `tasks`. Its
            `lead` is the share of the `reference`'s loss that the model saves on them, and
            its `doubts` say why the score may be too good.
        unit: What `tasks` counts.
        likelihood: The kind of a numeric label, such as "count"; a comma list for several targets.
        likelihoods: Each target's kind in words, as `descriptions`, and the held-out `log_scores`
            of the kinds that competed.
        unused: The columns that the model does not read, though `--ignore` did not name them.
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

    @property
    def needs_jax(self) -> bool:
        """Tells whether `predict` imports JAX, for an encoder or for a network in the blend."""
        return self._model.needs_jax

    def predict(
        self,
        *,
        support: Source | None = None,
        query: Source,
        out: Folder | None = None,
        decimal: str | None = None,
        missing: Missing = None,
        known: Source | None = None,
        encoder: Folder | None = None,
        bound: str | None = None,
        quantiles: float | Iterable[float] = (),
        explain: bool = False,
        encoding: str | None = None,
        date_format: str | None = None,
        intervals: bool = True,
    ) -> Any:
        """Adapts to new tasks and labels their query rows, as `auto.predict` does."""
        request = Request(
            support,
            query,
            out=out,
            decimal=decimal,
            missing=listed_values(missing),
            known=known,
            encoder=encoder_name(encoder),
            bound=bound,
            encoding=encoding,
            date_format=date_format,
            quantiles=_levels(quantiles),
            explain=explain,
            intervals=intervals,
        )
        return predict_table(self._model, self._origin, request)

    def suggest(
        self,
        *,
        support: Source | None = None,
        candidates: Source,
        count: int = 1,
        goal: str = "max",
        seek: object = None,
        repeats: bool = False,
        out: Folder | None = None,
        decimal: str | None = None,
        missing: Missing = None,
        known: Source | None = None,
        encoder: Folder | None = None,
        bound: str | None = None,
        encoding: str | None = None,
        date_format: str | None = None,
    ) -> Any:
        """Picks the candidates that are most worth measuring next, as `auto.suggest` does."""
        request = Request(
            support,
            candidates,
            out=out,
            decimal=decimal,
            missing=listed_values(missing),
            known=known,
            encoder=encoder_name(encoder),
            bound=bound,
            encoding=encoding,
            date_format=date_format,
        )
        return suggest_table(
            self._model, self._origin, request, SuggestOptions(count, goal, seek, repeats)
        )

    def log_score(
        self, *, support: Source | None = None, query: Source, bound: str | None = None
    ) -> pd.Series:
        """Returns the log probability of each labelled query row's label, after adaptation.

        It is a log density for a continuous label, and NaN for a row without a label. The arguments
        are those of `predict`, and a query's label may be a bound too.
        """
        return score_table(self._model, self._origin, Request(support, query, bound=bound))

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
    support: Source | None = None,
    query: Source,
    out: Folder | None = None,
    decimal: str | None = None,
    missing: Missing = None,
    known: Source | None = None,
    encoder: Folder | None = None,
    bound: str | None = None,
    quantiles: float | Iterable[float] = (),
    explain: bool = False,
    encoding: str | None = None,
    date_format: str | None = None,
    intervals: bool = True,
) -> Any:
    """Adapts a stored fit to new tasks, and predicts their query rows.

    A task with no support rows is predicted without adaptation. That, and all else that was
    assumed, gives a `DataWarning`.

    Args:
        workdir: The folder that `fit` wrote.
        support: Labelled rows of one or more new tasks, in any form that `fit` takes. Leave it out
            for tasks that have no labels yet.
        query: The rows to predict. They need no labels, and no task column if there is one task.
        out: Also write the result to this CSV, TSV, Parquet or xlsx file.
        decimal, encoding, date_format: As in `fit`.
        missing: Further values that stand for none, beside those that `fit` was given.
        known: For molecules, a table of their results in other tasks; by default the file that was
            fitted on. With "none", only their structures are used.
        encoder: A folder that holds the fit's own encoder, if it has moved or the hub is out of
            reach.
        bound: The support set's column of =, < and >, if it is not the one that `fit` was given.
        quantiles: Levels between 0 and 1. Each adds a column such as `quantile_0.9`.
        explain: Whether to add `effect_baseline`, an `effect_NAME` for each input, and
            `effect_support`. They add up to the prediction, or to the predicted class's
            probability.
        intervals: With False, the interval is left out, which saves about a quarter of the time.

    Returns:
        The query's rows and columns in order, with `prediction`, and with `prediction_low` and
        `prediction_high` or a `probability_NAME` for each class. It is a frame of the query's own
        kind, or for a file one of pandas.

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
    return load(workdir).predict(
        support=support,
        query=query,
        out=out,
        decimal=decimal,
        missing=missing,
        known=known,
        encoder=encoder,
        bound=bound,
        quantiles=quantiles,
        explain=explain,
        encoding=encoding,
        date_format=date_format,
        intervals=intervals,
    )


def suggest(
    workdir: Folder,
    *,
    support: Source | None = None,
    candidates: Source,
    count: int = 1,
    goal: str = "max",
    seek: object = None,
    repeats: bool = False,
    out: Folder | None = None,
    decimal: str | None = None,
    missing: Missing = None,
    known: Source | None = None,
    encoder: Folder | None = None,
    bound: str | None = None,
    encoding: str | None = None,
    date_format: str | None = None,
) -> Any:
    """Picks the candidates that are most worth measuring next, for each of their tasks.

    Args:
        workdir: The folder that `fit` wrote.
        support: The rows that have been measured so far, with their labels. It may be empty.
        candidates: The rows to choose from, in any form that `fit` takes. They need no labels, and
            no task column if there is one task.
        count: How many rows to pick for each task. They are picked to complement each other.
        goal: "max" or "min" to find the highest or lowest label, or "learn" to pick the rows whose
            labels would most improve the predictions of the others.
        seek: The class, or the one of several targets, that the goal concerns. By default it is the
            class that stands for yes, such as 1, or the highest or lowest rating.
        repeats: Whether a candidate with the inputs of a measured row may be picked.
        out, decimal, missing, known, encoder, bound, encoding, date_format: As in `predict`.

    Returns:
        Those rows of the candidates under their own index, task by task and the best first, with
        the columns of `predict`. For the highest or lowest number there is also the
        `chance_of_improvement` on the task's best label so far.

    Example:
        >>> from metadeconf import auto
        >>> import tempfile
        >>> sensors, support, query = auto.example()
        >>> sensors = sensors[["sensor", "voltage", "concentration"]][:400]
        >>> options = {"task": "sensor", "target": "concentration", "method": "mixed"}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = auto.fit(sensors, workdir=folder, verbose=False, **options)
        ...     picks = auto.suggest(folder, support=support, candidates=query, count=2)
        >>> picks.groupby("sensor").size().tolist()
        [2, 2, 2]
    """
    return load(workdir).suggest(
        support=support,
        candidates=candidates,
        count=count,
        goal=goal,
        seek=seek,
        repeats=repeats,
        out=out,
        decimal=decimal,
        missing=missing,
        known=known,
        encoder=encoder,
        bound=bound,
        encoding=encoding,
        date_format=date_format,
    )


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
    result = audit_of(findings)
    page = report_page(result, findings)
    try:
        write_json(folder / storage.AUDIT, without_non_finite(result.to_dict()))
        with replacing(folder / storage.REPORT) as draft:
            draft.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder} ({error.strerror}); copy it first.") from error
    return result


def _levels(quantiles: float | Iterable[float]) -> list[float]:
    """Returns `quantiles` as a list of floats, whether it is one number or several."""
    try:
        listed = list(quantiles) if np.iterable(quantiles) else [quantiles]
        return np.ravel(np.array(listed, float)).tolist()
    except (TypeError, ValueError) as error:
        raise InputError(f"quantiles is {quantiles!r}; give numbers between 0 and 1.") from error
