"""Adapts a fitted model to each new task of a table, and labels its query rows."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.batches import rows_by_task
from metadeconf.auto.dataset.compounds import Compounds, KnownResults, numbered
from metadeconf.auto.dataset.labels import Target, class_values, read_classes, read_labels
from metadeconf.auto.dataset.names import split_list
from metadeconf.auto.dataset.pictures import image_paths, pool_splits
from metadeconf.auto.dataset.row_checks import summary_rows
from metadeconf.auto.dataset.task_names import match_tasks
from metadeconf.auto.dataset.typed_cells import with_numbers
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.reading import CLASS, Source, open_table
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.writing import keeps_types, writer_for
from metadeconf.auto.predictors.base import Prediction
from metadeconf.auto.predictors.members import Member
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.auto.selection.new_tasks import Strangeness, predict_rows
from metadeconf.auto.selection.origin import Origin, known_results
from metadeconf.base.errors import require
from metadeconf.base.files import local_path
from metadeconf.base.phrases import counted, listed
from metadeconf.data.images import common_whites


class DataWarning(UserWarning):
    """Says that something in the data was left out, filled in or assumed."""


class Request(NamedTuple):
    """Holds the arguments of `auto.predict`."""

    support: Source
    query: Source
    out: str | os.PathLike[str] | None
    decimal: str | None
    missing: list[str] | None
    known: Source | None
    encoder: str | None


def predict_table(model: FittedModel, origin: Origin, request: Request) -> pd.DataFrame:
    support, query, out, decimal, missing, *_ = request
    sources = (support, query, request.known)
    write = None if out is None else _writer(local_path(out), origin.files, *sources)
    model = dataclasses.replace(model, schema=model.schema.with_encoder(request.encoder))
    schema, task = model.schema, model.task_column
    tasks = [task, *split_list(task)] if task else []
    inputs, labels = [*schema.places, *schema.lists, *tasks], [some.name for some in model.targets]
    labelled = open_table(support, "The support set", [*inputs, *labels], decimal)
    asked = open_table(query, "The query set", inputs, decimal)
    labelled.habits = asked.habits = schema.habits
    labelled.missing = asked.missing = (
        schema.missing if missing is None else [*(schema.missing or ()), *missing]
    )
    require(len(asked), f"{asked.name} has no rows to predict.")
    if schema.reads_images:
        model = _for_images(model, labelled, asked)
    given = asked.frame
    results = known_results(model, origin, request.known, asked)
    added = _new_columns(model, labelled, asked, results)
    asked.frame = given  # Without a column for each entry of its lists.
    clashes = [name for name in added if name in asked.frame]
    require(not clashes, f"{asked.name} already has {listed(clashes)}; rename or remove them.")
    if asked.folder and (asked.frame[CLASS] == "").all():
        del asked.frame[CLASS]
    result = pd.concat([asked.frame, pd.DataFrame(added, index=asked.frame.index)], axis=1)
    for note in dict.fromkeys([*labelled.notes, *asked.notes]):
        warnings.warn(note, DataWarning, stacklevel=3)
    if write:
        typed = keeps_types(Path(out or "")) and not isinstance(query, pd.DataFrame)
        write(result.assign(**with_numbers(asked, schema, tasks)) if typed else result)
    if isinstance(query, pd.DataFrame):
        return pd.concat([query, result[list(added)]], axis=1)
    return result


def _writer(out: Path, fitted_on: list[Path] | None, *sources: Source | None) -> Any:
    require(
        fitted_on is not None or not out.exists(),
        f"{out} exists, and the fit's source.json is damaged, so it could be the file that was "
        "fitted on; choose another --out.",
    )
    paths = [Path(some).expanduser() for some in sources if isinstance(some, str | os.PathLike)]
    for path in (*paths, *(fitted_on or ())):
        require(
            not (out.exists() and path.exists() and out.samefile(path)),
            f"Writing {out} would overwrite the input {path}; choose another --out.",
        )
    return writer_for(out)


def _new_columns(
    model: FittedModel, labelled: Table, asked: Table, results: KnownResults | None
) -> dict[str, Any]:
    model = (
        _with_new_ratings(model, labelled)
        if model.task_column
        else _with_new_classes(model, labelled)
    )
    owners, askers, names = match_tasks(model.task_column, labelled, asked)
    labels, has_label = read_labels(model.targets, labelled, owners >= 0)
    if not model.targets[0].classes:
        has_label &= ~summary_rows(labelled, owners, model.targets[0].in_units(labels[:, 0]))
    (support, usable), (query, answerable) = map(model.schema.read, (labelled, asked))
    if model.schema.known:
        query, support = np.split(numbered(np.concatenate([query, support])), [len(query)])
    owners, askers = np.where(has_label & usable, owners, -1), np.where(answerable, askers, -1)
    if results:
        tasks = np.concatenate([askers, owners])
        compounds = Compounds.of([asked, labelled], str(model.schema.smiles), results, names, tasks)
        compounds = _without_own_results(compounds, tasks, model.targets[0].on_scale(labels), asked)
        model = model.with_members(
            lambda ensemble: [some.with_compounds(compounds) for some in ensemble.members]
        )
    sizes = np.bincount(owners[owners >= 0], minlength=len(names))
    wanted = np.unique(askers[askers >= 0])
    if len(wanted):
        most = sizes[wanted].max() * len(model.targets)
        check_limit(f"A task of {labelled.name}", "support rows", most)
    unasked = [names[task] for task in np.setdiff1d(np.flatnonzero(sizes), wanted)]
    if unsupported := [names[task] for task in wanted if not sizes[task]]:
        asked.notes.append(
            f"{counted(len(unsupported), 'task')} with no support rows, predicted without "
            f"adaptation: {listed(unsupported)}."
            + f" The support set has {listed(unasked)}, which the query lacks."
            * bool(unasked)
        )
    classes = model.targets[0].classes
    if classes and model.task_column and model.blend.ensembles[0].calibration is None:
        held = pd.Series(labels).groupby(owners).nunique()
        if lacking := [names[task] for task in wanted if held.get(task, 0) < len(classes)]:
            asked.notes.append(
                f"{counted(len(lacking), 'task')} without a support row of every class, where a "
                f"fit by an earlier release may never predict the missing one: {listed(lacking)}."
            )
    made, strangeness = predict_rows(model, support, labels, owners, query, askers)
    _note_doubts(asked, askers >= 0, made, strangeness)
    return _classes(model.targets[0], labelled, made) if classes else _numbers(model, made)


def _without_own_results(
    compounds: Compounds, tasks: np.ndarray, labels: np.ndarray, asked: Table
) -> Compounds:
    """A new task may be among the known ones under another name, which would give it away.

    `tasks` has the query's rows first, and `labels` only the support rows.
    """
    own, first = compounds.own.copy(), len(asked)
    for task, rows in rows_by_task(tasks[first:]).items():
        if (
            own[first + rows[0]] < 0
            and (copy := compounds.copy_of(first + rows, labels[rows])) >= 0
        ):
            own[tasks == task] = copy
    if copies := compounds.known.tasks[np.unique(own[own != compounds.own])].tolist():
        asked.notes.append(
            f"The known results of {listed(copies)} repeat a support set's labels, so they are "
            "taken as that task's own, and not used."
        )
    return dataclasses.replace(compounds, own=own)


def _note_doubts(
    asked: Table, used: np.ndarray, made: Prediction, strangeness: Strangeness
) -> None:
    remedy = ", whose interval is widened" if made.bounds is not None else ""
    doubts = {
        "with no prediction, since adaptation diverged": ~np.isfinite(made.values).all(-1),
        "outside the period of the training tasks, predicted by the time since its own task's "
        "support rows": strangeness.undated_share > 0.5,
        f"with an input or a time span far beyond those in training{remedy}": strangeness.excess
        > 1,
    }
    for what, marked in doubts.items():
        asked.count(asked.frame.iloc[:, 0], used & marked, what)


def _for_images(model: FittedModel, labelled: Table, asked: Table) -> FittedModel:
    """A kind of deep image that training lacked gets its scale from the support set."""
    paths, whites = [image_paths(table) for table in (asked, labelled)], model.schema.whites
    pool_splits(labelled)
    pool_splits(asked)
    if whites is None:
        return model
    own, supported = map(common_whites, paths)
    whites = own | supported | whites
    if any(some[kind] > whites[kind] for some in (own, supported) for kind in some):
        asked.notes.append("Some images are brighter than the model's white, and are clipped.")
    return dataclasses.replace(model, schema=dataclasses.replace(model.schema, whites=whites))


def _with_new_ratings(model: FittedModel, labelled: Table) -> FittedModel:
    targets = [target.with_values_in(labelled) for target in model.targets]
    return dataclasses.replace(model, targets=targets).with_members(
        lambda ensemble: [
            Member(some.preparation.with_target(targets[0]), some.predictor)
            for some in ensemble.members
        ]
    )


def _with_new_classes(model: FittedModel, labelled: Table) -> FittedModel:
    (target,) = model.targets
    _, classes = read_classes(labelled, labelled.cells(target.name))
    require(
        len(classes) > 1,
        f"{labelled.name} needs examples of two classes or more; for images, a subfolder for each.",
    )
    check_limit(labelled.name, "classes", len(classes))
    if len(classes) > (target.ways or 0):
        model = model.with_ways(len(classes))
    return dataclasses.replace(model, targets=[dataclasses.replace(target, classes=classes)])


def _numbers(model: FittedModel, made: Prediction) -> dict[str, Any]:
    columns = {}
    for place, target in enumerate(model.targets):
        name = "prediction" if len(model.targets) == 1 else f"prediction_{target.name}"
        columns[name] = target.in_units(made.values[:, place])
        if made.bounds is not None:
            low, high = target.in_units(made.bounds[:, place]).T
            columns |= {f"{name}_low": low, f"{name}_high": high}
    return columns


def _classes(target: Target, labelled: Table, made: Prediction) -> dict[str, Any]:
    names = target.classes or []
    # A model of five ways may be asked about three classes.
    chances = made.values[:, : len(names)].astype(float)
    chances /= chances.sum(1, keepdims=True)
    winners = pd.Series(class_values(names, labelled.cells(target.name))[chances.argmax(1)])
    columns = {f"probability_{name}": some for name, some in zip(names, chances.T, strict=True)}
    if target.values:
        columns["expected_value"] = chances @ target.values[: len(names)]
    return {"prediction": winners.where(np.isfinite(chances).all(1)).to_numpy(), **columns}
