"""`predict`: adapts a fitted model to each new task, and labels its query rows."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.labels import class_values, read_classes
from metadeconf.auto.folder import fitted_folder, recorded_sources
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.pictures import CLASS
from metadeconf.auto.io.reading import Source, open_table
from metadeconf.auto.io.table import Table, counted, listed
from metadeconf.auto.io.writing import writer_for
from metadeconf.auto.predictors.base import Prediction
from metadeconf.auto.selection.model import Model
from metadeconf.auto.selection.new_tasks import match_tasks, predict_rows
from metadeconf.errors import require
from metadeconf.training.workdir import MODEL


class DataWarning(UserWarning):
    """Something in the data was left out, filled in or assumed."""


def predict(
    workdir: str | os.PathLike[str],
    *,
    support: Source,
    query: Source,
    out: str | os.PathLike[str] | None = None,
    decimal: str | None = None,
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
    """
    folder = fitted_folder(workdir)
    write = None if out is None else _writer(Path(out).expanduser(), folder, support, query)
    model = Model.load(folder / MODEL)
    inputs = [*model.schema.places, *filter(None, [model.task_column])]
    known = open_table(support, "The support set", [*inputs, model.target.name], decimal)
    asked = open_table(query, "The query set", inputs, decimal)
    known.habits = asked.habits = model.schema.habits
    require(len(asked), f"{asked.name} has no rows to predict.")
    added = _new_columns(model, known, asked)
    clashes = [name for name in added if name in asked.frame]
    require(not clashes, f"{asked.name} already has {listed(clashes)}; rename or remove them.")
    if asked.folder and (asked.frame[CLASS] == "").all():
        del asked.frame[CLASS]
    result = pd.concat([asked.frame, pd.DataFrame(added, index=asked.frame.index)], axis=1)
    if isinstance(query, pd.DataFrame):
        result.columns = [*query.columns, *added]
    for note in dict.fromkeys([*known.notes, *asked.notes]):
        warnings.warn(note, DataWarning, stacklevel=2)
    if write:
        write(result.rename(columns=str))
    return result


def _writer(out: Path, folder: Path, *sources: Source) -> Any:
    paths = [Path(some).expanduser() for some in sources if isinstance(some, str | os.PathLike)]
    for path in (*paths, *recorded_sources(folder)):
        require(
            not (out.exists() and path.exists() and out.samefile(path)),
            f"Writing {out} would overwrite the input {path}; choose another --out.",
        )
    return writer_for(out)


def _new_columns(model: Model, known: Table, asked: Table) -> dict[str, Any]:
    if model.task_column is None:
        model = _with_new_classes(model, known)
    target = model.target
    labels, labelled = target.read(known)
    (support, usable), (query, answerable) = map(model.schema.read, (known, asked))
    owners, askers, names = match_tasks(model.task_column, known, asked)
    owners, askers = np.where(labelled & usable, owners, -1), np.where(answerable, askers, -1)
    sizes = np.bincount(owners[owners >= 0], minlength=len(names))
    wanted = np.unique(askers[askers >= 0])
    if len(wanted):
        check_limit(f"A task of {known.name}", "support rows", sizes[wanted].max())
    if unsupported := [names[task] for task in wanted if not sizes[task]]:
        asked.notes.append(
            f"{counted(len(unsupported), 'task')} with no support rows, predicted without "
            f"adaptation: {listed(unsupported)}."
        )
    if target.classes:
        held = pd.Series(labels).groupby(owners).nunique()
        lacking = [task for task in wanted if held.get(task, 0) < len(target.classes)]
        if lacking:
            asked.notes.append(
                f"{counted(len(lacking), 'task')} without a support row of every class, where a "
                f"missing class may never be predicted: {listed([names[t] for t in lacking])}."
            )
    made = predict_rows(model, support, labels, owners, query, askers)
    failed = (askers >= 0) & ~np.isfinite(made.values).all(-1)
    asked.count(asked.frame.iloc[:, 0], failed, "with no prediction, since adaptation diverged")
    return _classes(model, known, made) if target.classes else _numbers(model, made)


def _with_new_classes(model: Model, known: Table) -> Model:
    _, classes = read_classes(known, known.cells(model.target.name))
    require(
        len(classes) > 1,
        f"{known.name} needs examples of two classes or more; for images, a subfolder for each.",
    )
    check_limit(known.name, "classes", len(classes))
    predictor = model.predictor
    if len(classes) > (model.target.ways or 0):
        predictor = predictor.with_ways(len(classes))
    target = dataclasses.replace(model.target, classes=classes)
    return dataclasses.replace(model, predictor=predictor, target=target)


def _numbers(model: Model, made: Prediction) -> dict[str, Any]:
    columns = {"prediction": made.values[:, 0]}
    if made.bounds is not None:
        columns |= {"prediction_low": made.bounds[:, 0], "prediction_high": made.bounds[:, 1]}
    return {name: model.target.in_units(values) for name, values in columns.items()}


def _classes(model: Model, known: Table, made: Prediction) -> dict[str, Any]:
    names = model.target.classes or []
    # A model of five ways may be asked about three classes.
    chances = made.values[:, : len(names)].astype(float)
    chances /= chances.sum(1, keepdims=True)
    winners = pd.Series(class_values(names, known.cells(model.target.name))[chances.argmax(1)])
    columns = {f"probability_{name}": some for name, some in zip(names, chances.T, strict=True)}
    return {"prediction": winners.where(np.isfinite(chances).all(1)).to_numpy(), **columns}
