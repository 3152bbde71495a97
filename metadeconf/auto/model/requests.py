"""Parses the support and query tables of a request into arrays, as the training table was parsed.

`read_request` is the entry point. Bad input raises an error here. Whatever is assumed or left out
becomes a note on its `Table`, and later a warning.
"""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metadeconf.auto.dataset.batches import rows_by_task
from metadeconf.auto.dataset.compounds import Compounds, with_row_numbers
from metadeconf.auto.dataset.episodes import Answers
from metadeconf.auto.dataset.label_marks import read_weights, with_marks
from metadeconf.auto.dataset.labels import read_classes, read_labels
from metadeconf.auto.dataset.names import split_list
from metadeconf.auto.dataset.pictures import image_paths, pool_splits
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.dataset.task_names import match_tasks
from metadeconf.auto.dataset.totals import summary_rows
from metadeconf.auto.io.frames import is_frame
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.reading import Dialect, Source, open_table
from metadeconf.auto.io.table import Table
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.new_tasks import NewTasks
from metadeconf.auto.model.origin import Origin, known_results
from metadeconf.auto.predictors.preparation import RatingReader
from metadeconf.auto.predictors.profiles import with_compounds
from metadeconf.base.codec import replace_all
from metadeconf.base.errors import require
from metadeconf.base.phrases import counted, listed
from metadeconf.sources.images import common_whites


class Request(NamedTuple):
    """Holds the arguments of `auto.predict`. For `suggest`, `suggests` is set.

    The `query` then holds the candidates.
    """

    support: Source | None
    query: Source
    out: str | os.PathLike[str] | None = None
    decimal: str | None = None
    missing: list[str] | None = None
    known: Source | None = None
    encoder: str | None = None
    bound: str | None = None
    quantiles: Sequence[float] = ()
    explain: bool = False
    encoding: str | None = None
    date_format: str | None = None
    intervals: bool = True
    suggests: bool = False

    def dialect(self, schema: Schema) -> Dialect:
        """Returns the options for parsing the tables: the request's, added to those of the fit."""
        missing = (
            schema.missing if self.missing is None else [*(schema.missing or ()), *self.missing]
        )
        date_format = self.date_format or schema.date_format
        return Dialect(self.decimal, self.encoding, date_format, missing, schema.habits)


class ParsedRequest(NamedTuple):
    """Holds a request's tables, and their rows as arrays that the model can read.

    Attributes:
        support, query: The opened tables. They collect the notes that become warnings.
        new_tasks: The rows of both as arrays, with the model that is to predict them.
        names: Each task's name, by its number.
    """

    support: Table
    query: Table
    new_tasks: NewTasks
    names: list[str]


def task_columns(model: FittedModel) -> list[str]:
    """Lists the names that the model's task columns could have.

    The stored name is either one column's, or a comma list of several.
    """
    return [model.task_column, *split_list(model.task_column)] if model.task_column else []


def read_request(
    model: FittedModel, origin: Origin, request: Request, scored: bool
) -> ParsedRequest:
    """Opens both tables, matches their tasks, and encodes their inputs and labels.

    The query's labels are read only if it is to be `scored`. The result holds a copy of the model,
    extended to any new classes, ratings, image scales and molecules in the request.
    """
    model = dataclasses.replace(model, schema=model.schema.with_encoder(request.encoder))
    support_table, query_table = _open_tables(model, request)
    if model.schema.reads_images:
        model = _with_image_scales(model, support_table, query_table)
    query_frame, dialect = query_table.frame, request.dialect(model.schema)
    results = known_results(model, origin, request.known, dialect, query_table.notes)
    model = (_with_new_ratings if model.task_column else _with_new_classes)(model, support_table)
    support_tasks, query_tasks, names = match_tasks(model.task_column, support_table, query_table)
    answers, has_label = _read_answers(model, support_table, support_tasks, request.bound)
    if not model.targets[0].classes:
        has_label &= ~summary_rows(support_table, support_tasks, answers.y[:, 0])
    blank = Answers(np.zeros((len(query_table), *answers.y.shape[1:]), answers.y.dtype))
    query_answers, has_query_label = (
        _read_answers(model, query_table, query_tasks, request.bound, False)
        if scored
        else (blank, True)
    )
    query, answerable = model.schema.read(query_table)
    support, usable = model.schema.read(support_table) if len(support_table) else (query[:0], True)
    # Reading adds a column for each entry of a list, which the output should not have.
    query_table.frame = query_frame
    stored = np.concatenate([query, support])
    tasks = np.r_[
        np.where(answerable & has_query_label, query_tasks, -1),
        np.where(has_label & usable, support_tasks, -1),
    ]
    if results:
        tables = [query_table, support_table] if len(support_table) else [query_table]
        compounds = Compounds.of(tables, str(model.schema.smiles), results, names, tasks)
        compounds = _without_own_results(
            compounds, tasks, model.targets[0].on_scale(answers.y), query_table
        )
        model = with_compounds(model, compounds)
    stored = with_row_numbers(stored) if model.schema.known else stored
    new_tasks = NewTasks(model, stored, query_answers.followed_by(answers), tasks, len(query_table))
    _check_sizes(new_tasks, support_table, query_table, names, request.suggests)
    return ParsedRequest(support_table, query_table, new_tasks, names)


def _open_tables(model: FittedModel, request: Request) -> tuple[Table, Table]:
    """Opens the support table and the query table. An absent support set becomes an empty table."""
    schema, labels = model.schema, [target.name for target in model.targets]
    inputs = [*schema.places, *schema.lists, *task_columns(model)]
    role, purpose = (
        ("The table of candidates", "choose from")
        if request.suggests
        else ("The query set", "predict")
    )
    query_table = open_table(request.query, role, inputs, request.dialect(schema))
    require(len(query_table), f"{query_table.name} has no rows to {purpose}.")
    support = request.support
    if support is None or (is_frame(support) and not support.shape[1]):
        require(
            model.task_column, "Give a support set, which says what the new task's classes are."
        )
        support = query_table.frame[:0].assign(
            **{name: np.nan for name in labels if not query_table.has(name)}
        )
    support_table = open_table(
        support, "The support set", [*inputs, *labels], request.dialect(schema)
    )
    require(
        request.bound is None or support_table.has(request.bound) or query_table.has(request.bound),
        f"Neither table has the column {request.bound!r}, which --bound names.",
    )
    return support_table, query_table


def _read_answers(
    model: FittedModel,
    table: Table,
    row_tasks: np.ndarray,
    bound: str | None,
    is_support: bool = True,
) -> tuple[Answers, np.ndarray]:
    """Reads a table's labels with any bounds and weights, and marks the rows that have a label.

    Only a support set has weights, and rows with a weight of 0 count as unlabelled.
    """
    y, sides, has_label = read_labels(model.targets, table, row_tasks >= 0)
    used, bound = has_label & (row_tasks >= 0), bound or model.columns.get("bound")
    weight = model.columns.get("weight") if is_support else None
    for role, meaning in {
        "bound": "its labels are taken as exact",
        "weight": "its rows weigh the same",
    }.items():
        if (
            role in model.columns
            and is_support
            and used.any()
            and not table.has(model.columns[role])
        ):
            table.notes.append(f"{table.name} has no column {model.columns[role]!r}, so {meaning}.")
    sides = with_marks(table, bound if bound and table.has(bound) else None, sides, used)
    require(
        sides is None or model.guard or not is_support,
        f"{table.name} has labels that are only bounds, of which this fit has no model; fit again "
        "with the default method, or leave those rows out.",
    )
    if not (weight and table.has(weight)):
        return Answers(y, sides), has_label
    weights = read_weights(table, weight, used) / model.usual_weight
    return Answers(y, sides, weights), has_label & (weights > 0)


def _check_sizes(
    new_tasks: NewTasks, support_table: Table, query_table: Table, names: list[str], suggests: bool
) -> None:
    """Refuses a support set that is too large, and notes the tasks that have no support rows.

    A search may start without any. So for `suggest` they are noted only if the support set has
    other tasks, which hints at mismatched names.
    """
    model, (query_tasks, support_tasks) = (
        new_tasks.model,
        np.split(new_tasks.owners, [new_tasks.queries]),
    )
    sizes = np.bincount(support_tasks[support_tasks >= 0], minlength=len(names))
    wanted = np.unique(query_tasks[query_tasks >= 0])
    most = sizes[wanted].max(initial=0) * len(model.targets)
    check_limit(f"A task of {support_table.name}", "support rows", most)
    unqueried = [names[task] for task in np.setdiff1d(np.flatnonzero(sizes), wanted)]
    unsupported = [names[task] for task in wanted if not sizes[task]]
    if unsupported and (unqueried or not suggests):
        others = f" The support set has {listed(unqueried)}, which the query lacks." * bool(
            unqueried
        )
        query_table.notes.append(
            f"{counted(len(unsupported), 'task')} with no support rows, predicted without "
            f"adaptation: {listed(unsupported)}.{others}"
        )


def _without_own_results(
    compounds: Compounds, tasks: np.ndarray, labels: np.ndarray, query_table: Table
) -> Compounds:
    """Hides the known results that are a new task's own labels under another task's name.

    They would leak the query's labels, and are recognised because they repeat the support labels.
    `tasks` covers the query rows and then the support rows, and `labels` only the latter.
    """
    known_task, first = compounds.row_tasks.copy(), len(query_table)
    for task, rows in rows_by_task(tasks[first:]).items():
        if (
            known_task[first + rows[0]] < 0
            and (copy := compounds.copy_of(first + rows, labels[rows])) >= 0
        ):
            known_task[tasks == task] = copy
    if copies := compounds.known.tasks[
        np.unique(known_task[known_task != compounds.row_tasks])
    ].tolist():
        query_table.notes.append(
            f"The known results of {listed(copies)} repeat a support set's labels, so they are "
            "taken as that task's own, and not used."
        )
    return dataclasses.replace(compounds, row_tasks=known_task)


def _with_image_scales(model: FittedModel, support_table: Table, query_table: Table) -> FittedModel:
    """Returns the model with a white level for each kind of deep image, such as 16-bit, in use.

    A kind that training lacked gets its level from the support set, or else from the query. Folders
    such as train/ and test/ are also taken out of both tables' class names.
    """
    paths, whites = (
        [image_paths(table) for table in (query_table, support_table)],
        model.schema.whites,
    )
    pool_splits(support_table)
    pool_splits(query_table)
    if whites is None:
        return model
    of_query, of_support = map(common_whites, paths)
    whites = of_query | of_support | whites
    if any(seen[kind] > whites[kind] for seen in (of_query, of_support) for kind in seen):
        query_table.notes.append(
            "Some images are brighter than the model's white, and are clipped."
        )
    return dataclasses.replace(model, schema=dataclasses.replace(model.schema, whites=whites))


def _with_new_ratings(model: FittedModel, support_table: Table) -> FittedModel:
    """Returns the model, extended to any ratings that the support set has and training lacked."""
    targets = [target.with_values_in(support_table) for target in model.targets]
    if not targets[0].values:
        return model
    model = dataclasses.replace(model, targets=targets)
    return replace_all(model, RatingReader, lambda reader: reader.with_ratings(targets[0]))


def _with_new_classes(model: FittedModel, support_table: Table) -> FittedModel:
    """Returns the model with the support set's classes, for a fit that had no task column."""
    (target,) = model.targets
    _, classes = read_classes(support_table, support_table.cells(target.name))
    require(
        len(classes) > 1,
        f"{support_table.name} needs examples of two classes or more; for images, a subfolder "
        "for each.",
    )
    check_limit(support_table.name, "classes", len(classes))
    if len(classes) > (target.ways or 0):
        model = dataclasses.replace(model, predictor=model.predictor.with_ways(len(classes)))
    return dataclasses.replace(model, targets=[dataclasses.replace(target, classes=classes)])
