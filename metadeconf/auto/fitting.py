"""`fit`: from a user's data to a tested model."""

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from metadeconf.auto.dataset.compounds import KnownResults
from metadeconf.auto.dataset.encoders import encoder_name
from metadeconf.auto.dataset.loading import Dataset, load_dataset, open_data
from metadeconf.auto.dataset.names import joined_list
from metadeconf.auto.dataset.settings import Missing, Settings, listed_values
from metadeconf.auto.evaluation.final_scores import final_test
from metadeconf.auto.evaluation.findings import BLEND, Findings, findings_from
from metadeconf.auto.evaluation.replay import replayed
from metadeconf.auto.evaluation.rivalry import Rivalry
from metadeconf.auto.io.reading import Source
from metadeconf.auto.model import resuming, storage
from metadeconf.auto.model.building import fitted_model
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.origin import Origin
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.results import Results
from metadeconf.auto.searching.kinds import Kinds
from metadeconf.auto.searching.past import kinds_of
from metadeconf.auto.selection.effort import Effort
from metadeconf.auto.selection.label_kinds import (
    check_method,
    fallback_for,
    screened,
    with_kind_of_label,
)
from metadeconf.auto.selection.search import Choice, Search
from metadeconf.base.errors import DamageError, disk_errors, require
from metadeconf.base.files import local_path
from metadeconf.base.machine import less_garbage_collection
from metadeconf.training.workdir import Workdir


def fit(
    data: Source,
    *,
    workdir: str | os.PathLike[str] | None = None,
    target: str | Iterable[str] | None = None,
    task: str | Iterable[str] | None = None,
    shots: int | None = None,
    smiles: str | None = None,
    method: str = "auto",
    steps: int | None = None,
    seed: int = 0,
    objective: str | None = None,
    ignore: str | Iterable[str] = (),
    categorical: str | Iterable[str] = (),
    order: str | None = None,
    group: str | Iterable[str] | None = None,
    minutes: float | None = None,
    ways: int | None = None,
    image_size: int | None = None,
    decimal: str | None = None,
    missing: Missing = None,
    text: str | Iterable[str] = (),
    encoder: str | os.PathLike[str] | None = None,
    likelihood: str | None = None,
    bound: str | None = None,
    weight: str | None = None,
    keep: str | Iterable[str] = (),
    encoding: str | None = None,
    date_format: str | None = None,
    verbose: bool = True,
) -> Results:
    """Fits a model that adapts to a new task, and scores it on tasks that it never saw.

    The model that is returned has then been trained again on all tasks. With a `workdir`, the same
    call again resumes an interrupted fit, mends a damaged one, or returns a finished one's results.

    Args:
        data: A frame of pandas, polars or Arrow; a CSV, TSV, Parquet, xlsx, npz, Stata, SPSS or
            SAS file; or a folder of images per class.
        workdir: Where the model and the results go. Without it, nothing is written.
        target: The column to predict, or several columns of numbers.
        task: The column that names each row's task, or several that do so together. Without it,
            whole classes are held out.
        shots: How many labelled rows a new task will have; per class, without `task`.
        smiles: A column of molecules.
        method: "auto" for a blend of all that suit, or a name such as "prior" or "gp+swap".
        steps: Outer steps for each meta-learner. By default they follow from the data's size.
        seed: Decides the split, the episodes and the initial weights.
        objective: "regression" or "classification", if the target's values would mislead.
        ignore: Columns that are not inputs.
        categorical: Columns whose numbers are codes, not amounts.
        order: A column of numbers or dates. The support set is then a task's earliest rows, and the
            time is an input.
        group: One or more columns. Tasks that share a value there stay in one split.
        minutes: A time limit, which makes the result depend on the machine; none by default.
        ways: Without `task`, the classes in a task; 5 by default.
        image_size: The side to which images are scaled; the encoder's own, or without one 32.
        decimal: "point" or "comma", for a file that leaves its decimal mark in doubt.
        missing: Values that stand for none, such as -999 or "glucose=0", beside the usual marks.
            With it, no such code is guessed. If it is empty, marks such as NA are names too.
        text: Columns of free text, which a pretrained encoder turns into inputs.
        encoder: A model on the Hugging Face hub or in a folder, as `md.models.pretrained` takes it.
            By default it is "facebook/dinov2-small" for images, and
            "sentence-transformers/all-MiniLM-L6-v2" for text. With "none", images are learned from
            scratch.
        likelihood: The kind of a numeric label: "normal", "count", "positive", "proportion",
            "rating", or the name of your own `Likelihood`. By default the data decides.
        bound: A column of =, < and >, which says whose label is only a bound.
        weight: A column that says how much each row counts, beside the others.
        keep: Input columns that must be neither shrunk nor dropped.
        encoding: That of a text file, such as "cp1250", if it is not Unicode and is read wrongly.
        date_format: How dates are written, such as "%d/%m/%y", if they have two readings.
        verbose: Whether to name each method on standard error as it is fitted.

    Returns:
        The `Results`.

    Example:
        >>> from metadeconf import auto
        >>> sensors, support, query = auto.example()
        >>> sensors = sensors[["sensor", "voltage", "concentration"]][:400]
        >>> options = {"task": "sensor", "target": "concentration", "method": "mean"}
        >>> auto.fit(sensors, verbose=False, **options).metric
        'mse'
    """
    settings = Settings(
        target=_name(target)
        if isinstance(target, str) or not isinstance(target, Iterable)
        else _names(target),
        task=_joined(task),
        shots=shots,
        smiles=_name(smiles),
        method=method,
        steps=steps,
        seed=seed,
        objective=objective,
        ignore=_names(ignore),
        categorical=_names(categorical),
        order=_name(order),
        group=_joined(group),
        minutes=minutes,
        ways=ways,
        image_size=image_size,
        decimal=decimal,
        missing=listed_values(missing),
        text=_names(text) or None,
        encoder=encoder_name(encoder),
        likelihood=likelihood,
        bound=_name(bound),
        weight=_name(weight),
        keep=_names(keep) or None,
        encoding=encoding,
        date_format=date_format,
    ).resolved(images=isinstance(data, str | os.PathLike) and local_path(data).is_dir())
    named = None if str(method).lower() in ("auto", BLEND) else Method.named(method)
    folder = None if workdir is None else _free_or_resumable(local_path(workdir), settings)
    table = open_data(data, settings)
    dataset = load_dataset(table, settings)
    check_method(named, dataset)
    say = _say if verbose else lambda _: None
    files = [Path(data).expanduser().resolve()] if isinstance(data, str | os.PathLike) else []
    known = dataset.compounds.known if dataset.compounds else None
    if folder is None:
        return Results(*_fitted(dataset, named, None, say), Origin(files, known))
    digest = resuming.data_digest(table, dataset)
    with (
        disk_errors(folder.path),
        folder.claimed(resuming.earlier_digest(folder, table, dataset) or digest),
    ):
        storage.record_source(folder.path, data)
        with contextlib.suppress(DamageError):
            return _stored_results(folder.path, known)
        folder.record(digest)
        storage.write_fit(
            folder.path, *_fitted(dataset, named, folder.path / storage.CANDIDATES, say)
        )
    return _stored_results(folder.path, known)


def _stored_results(path: Path, known: KnownResults | None) -> Results:
    """Loads the fit in `path`, and keeps the molecules' `known` results in memory with it."""
    origin = Origin(storage.recorded_sources(path), known)
    return Results(storage.stored_findings(path), storage.stored_model(path), origin)


def _fitted(
    dataset: Dataset, named: Method | None, folder: Path | None, say: Callable[[str], None]
) -> tuple[Findings, FittedModel]:
    """Selects a model by cross-validation, tests it, and trains it again on all tasks.

    `named` is the method that the user asked for, if any. Trained candidates are kept in any
    `folder`, so that an interrupted fit can resume.
    """
    # The folds fill the cores, and the threads of NumPy's BLAS would only spin beside them.
    with threadpool_limits(1), less_garbage_collection():
        dataset = with_kind_of_label(dataset, named)
        search = Search(Effort.of(dataset, named is not None), folder, say)
        screening = screened(dataset, named)
        choice = search.choose(named, screening)
        say("Scoring on the test tasks.")
        rivalry = Rivalry.of(search, choice, named)
        # These run concurrently, since the audit often waits for one program to compile.
        findings, (final, fallback), (kinds, replay) = search.validation.workers.side_by_side(
            lambda: final_test(search, rivalry, named, screening.log_scores),
            lambda: search.refit(rivalry.choice, fallback_for(rivalry.choice, dataset)),
            lambda: (None, {}) if named else _kinds_and_replay(dataset, rivalry.choice),
        )
        model = fitted_model(dataset, final, fallback, findings.coverage is not None)
        model = dataclasses.replace(model, kinds=kinds)
        findings = dataclasses.replace(findings, plots=findings.plots | {"search": replay})
        # The round trip makes the results the same with and without a work directory.
        return findings_from(findings.to_dict()), model


def _kinds_and_replay(dataset: Dataset, choice: Choice) -> tuple[Kinds | None, dict[str, Any]]:
    """Returns the prior for `suggest`, if the tasks are searches, and the regrets of a replay.

    The prior is learned from all tasks. The replay uses another, which has seen no test task.
    """
    known = dataset.tasks.folds >= 0
    kinds = kinds_of(dataset, np.ones_like(known))
    return kinds, replayed(dataset, choice, kinds and kinds_of(dataset, known))


def _free_or_resumable(path: Path, settings: Settings) -> Workdir:
    """Returns the work directory, and refuses a new one in which a user's file would be lost."""
    plain = {
        name: value.item() if hasattr(value, "item") else value
        for name, value in dataclasses.asdict(settings).items()
    }
    folder = Workdir(path, {"experiment": "metadeconf fit", **plain})
    for name in () if folder.manifest.exists() else storage.OWN_NAMES:
        require(
            not (path / name).exists(),
            f"{path} holds {name}, which would be overwritten; choose another --workdir.",
        )
    return folder


def _name(column: object) -> str | None:
    """Returns a column's name as text, or None."""
    return None if column is None else str(column)


def _joined(columns: object) -> str | None:
    """Returns one or several columns' names as a comma list, or None."""
    return joined_list(_names(columns)) if isinstance(columns, Iterable) else _name(columns)


def _names(columns: str | Iterable[str]) -> list[str]:
    """Returns one or several columns' names as a list of text."""
    return [columns] if isinstance(columns, str) else list(map(str, columns))


def _say(text: str) -> None:
    """Prints a line of progress in one write, so that the lines of threads do not interleave."""
    print(f"{text}\n", end="", file=sys.stderr, flush=True)
