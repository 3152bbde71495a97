"""Runs `predict` and `log_score`: from a request to the output table and its warnings.

`predict_table` is the entry point. `requests.py` parses the tables, `new_tasks.py` runs the model,
and this module turns the predictive distributions into columns.
"""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.labels import class_values
from metadeconf.auto.dataset.typed_cells import with_numbers
from metadeconf.auto.io.frames import is_frame, rows_of, with_columns
from metadeconf.auto.io.reading import CLASS
from metadeconf.auto.io.writing import keeps_types, writer_for
from metadeconf.auto.model.explaining import effects
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.new_tasks import Batch, Columns
from metadeconf.auto.model.origin import Origin
from metadeconf.auto.model.requests import ParsedRequest, Request, read_request, task_columns
from metadeconf.auto.predictors.base import END_LEVELS
from metadeconf.base.errors import require
from metadeconf.base.files import local_path
from metadeconf.base.phrases import counted, listed
from metadeconf.gp.likelihoods.several import parts_of

# Keys of intermediate columns: the predicted mean, a query row's distance from the training range
# and its input that is furthest out, and whether a support label is an outlier (wild) or its whole
# task is (strange).
_MEAN, _EXCESS, _FURTHEST, _WILD, _STRANGE = "mean", "excess", "furthest", "wild", "strange"

Writer = Callable[[pd.DataFrame], None]


class DataWarning(UserWarning):
    """Says that something in the data was left out, filled in or assumed."""


def predict_table(model: FittedModel, origin: Origin, request: Request) -> Any:
    """Parses a request, predicts its query rows, and returns them with the prediction columns."""
    _quantile_levels(model, request)  # A wrong level is refused before the tables are read.
    write = output_writer(request, origin)
    return build_output(read_request(model, origin, request, scored=False), request, write)


def build_output(
    parsed: ParsedRequest,
    request: Request,
    write: Writer | None,
    rows: np.ndarray | None = None,
    extra_columns: Callable[[Batch], Columns] = lambda _: {},
) -> Any:
    """Predicts the query rows, adds the prediction columns to them, warns, and writes the result.

    Args:
        parsed: The request's tables, from `read_request`.
        request: Says which columns are wanted. A query that is a frame gets a frame of its kind.
        write: Writes the result to a file, if one is wanted.
        rows: The query rows to return, in order; by default all.
        extra_columns: Computes more columns for a batch, each `[tasks, rows]`.
    """
    model, query_table, query = parsed.new_tasks.model, parsed.query, request.query
    levels = _quantile_levels(model, request)

    def requested_columns(batch: Batch) -> Columns:
        """Returns the interval's ends, any other quantiles and effects, and the extra columns."""
        parts = effects(model, batch) if request.explain else {}
        quantiles = {name: batch.distribution.quantile(level) for name, level in levels.items()}
        shaped = {name: quantile.reshape(batch.mean.shape) for name, quantile in quantiles.items()}
        return (
            shaped | {f"effect_{name}": part for name, part in parts.items()} | extra_columns(batch)
        )

    predicted = _predicted_columns(parsed, requested_columns)
    # Only the extra columns lack an axis of targets or classes.
    extras = {name: predicted.pop(name) for name in list(predicted) if predicted[name].ndim == 1}
    added = (_class_columns if model.targets[0].classes else _numeric_columns)(
        parsed, predicted
    ) | extras
    clashes = [name for name in added if name in query_table.frame]
    require(
        not clashes, f"{query_table.name} already has {listed(clashes)}; rename or remove them."
    )
    if query_table.folder and (query_table.frame[CLASS] == "").all():
        del query_table.frame[CLASS]
    result = pd.concat(
        [query_table.frame, pd.DataFrame(added, index=query_table.frame.index)], axis=1
    )
    kept = slice(None) if rows is None else rows
    _warn(parsed)
    if write:
        typed = keeps_types(Path(request.out or "")) and not is_frame(query)
        numbers = with_numbers(query_table, model.schema, task_columns(model)) if typed else {}
        write(result.assign(**numbers).iloc[kept])
    if not is_frame(query):
        return result.iloc[kept]
    return with_columns(
        query if rows is None else rows_of(query, rows), result.iloc[kept][list(added)]
    )


def score_table(model: FittedModel, origin: Origin, request: Request) -> pd.Series:
    """Returns the log probability of each query row's labels, or NaN where it has none."""
    parsed = read_request(model, origin, request, scored=True)

    def log_scores(batch: Batch) -> Columns:
        labels = batch.rows.query.labels
        known = ~np.isnan(labels.values)
        scores = batch.distribution.log_prob(labels._replace(values=np.nan_to_num(labels.values)))
        return {"score": np.where(known, scores, 0).reshape(*batch.rows.query.x.shape, -1).sum(-1)}

    scores = _predicted_columns(parsed, log_scores)["score"]
    _warn(parsed)
    return pd.Series(scores, parsed.query.frame.index, name="log_score")


def _quantile_levels(model: FittedModel, request: Request) -> dict[str, float]:
    """Checks the requested quantiles, and returns each level by name, with the interval's ends."""
    require(
        not (request.quantiles and model.targets[0].ways),
        "Quantiles are for numbers; for ratings, fit with --objective=regression.",
    )
    for level in request.quantiles:
        require(0 < level < 1, f"A quantile is {level:g}; give numbers between 0 and 1.")
    wanted = model.gives_intervals and request.intervals
    ends = dict(zip(("low", "high"), END_LEVELS, strict=True)) if wanted else {}
    return ends | {f"quantile_{level:.10g}": level for level in request.quantiles}


def output_writer(request: Request, origin: Origin) -> Writer | None:
    """Returns the writer for any `request.out`, after checking that it is not an input file."""
    if request.out is None:
        return None
    out, fitted_on = local_path(request.out), origin.files
    sources = (request.support, request.query, request.known)
    require(
        fitted_on is not None or not out.exists(),
        f"{out} exists, and the fit's source.json is damaged, so it could be the file that was "
        "fitted on; choose another --out.",
    )
    paths = [
        Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)
    ]
    for path in (*paths, *(fitted_on or ())):
        require(
            not (out.exists() and path.exists() and out.samefile(path)),
            f"Writing {out} would overwrite the input {path}; choose another --out.",
        )
    return writer_for(out)


def _predicted_columns(parsed: ParsedRequest, columns_of: Callable[[Batch], Columns]) -> Columns:
    """Runs the model, and returns each query row's mean and the columns from `columns_of`.

    It also leaves notes on the two tables, which become warnings: about outlying support labels,
    unusual tasks, adaptation that diverged, and inputs far outside the training range.
    """
    (support_table, query_table, new_tasks, names), model = parsed, parsed.new_tasks.model

    def with_checks(batch: Batch) -> tuple[Columns, Columns]:
        support, query = {}, {_MEAN: batch.mean} | columns_of(batch)
        if model.extrapolation and model.extrapolation.inputs:
            excess = model.extrapolation.excess(batch.inputs)
            query[_EXCESS] = np.linalg.norm(excess, axis=-1)
            query[_FURTHEST] = np.take(model.extrapolation.inputs, excess.argmax(-1))
        if model.guard and batch.predictor is model.predictor and batch.rows.support.mask.any():
            wild, strange = model.guard.outliers(batch.inputs)
            support = {_WILD: wild, _STRANGE: np.broadcast_to(strange[:, None], wild.shape[:2])}
        return support, query

    columns, support = new_tasks.collect(with_checks), slice(new_tasks.queries, None)
    strange = columns.pop(_STRANGE, np.zeros(len(new_tasks.owners))) == 1
    wild = columns.pop(_WILD, np.zeros(new_tasks.answers.y.shape)) == 1
    for place, target in enumerate(model.targets if model.guard else ()):
        if support_table.has(target.name):
            doubted = "whose label is far from what the task's other rows say, and is doubted"
            support_table.count(
                support_table.cells(target.name), (wild[:, place] & ~strange)[support], doubted
            )
    unusual = {
        "whose labels are on another scale than any in training, perhaps in another unit, so that "
        "the model is less sure": strange,
        f"with a label outside the range of {_likelihood_names(model)}, predicted by a model of "
        "any number": new_tasks.out_of_range,
    }
    for what, marked in unusual.items():
        if tasks := [names[task] for task in np.unique(new_tasks.owners[marked])]:
            support_table.notes.append(
                f"{support_table.name}: {counted(len(tasks), 'task')} {what}: {listed(tasks)}."
            )
    columns = {name: values[: new_tasks.queries] for name, values in columns.items()}
    diverged = (new_tasks.owners[: new_tasks.queries] >= 0) & ~np.isfinite(columns[_MEAN]).all(-1)
    query_table.count(None, diverged, "with no prediction, since adaptation diverged")
    if _EXCESS in columns:
        _note_far_inputs(parsed, columns.pop(_EXCESS), columns.pop(_FURTHEST))
    return columns


def _note_far_inputs(parsed: ParsedRequest, excess: np.ndarray, furthest: np.ndarray) -> None:
    """Notes the queries that are over a standard deviation out of range, and quotes the first."""
    table, places = parsed.query, parsed.new_tasks.model.schema.places
    if (is_far := excess > 1).any():
        name = next(name for name in places if int(furthest[is_far][0]) in places[name])
        far = "with an input or a time span far beyond those in training, whose interval is widened"
        table.count(table.cells(name) if table.has(name) else None, is_far, far)


def _likelihood_names(model: FittedModel) -> str:
    """Names the model's likelihoods for a message, as in "the count likelihood"."""
    parts = parts_of(model.likelihood) if model.likelihood else ()
    return " or ".join(f"the {part.name} likelihood" for part in parts)


def _warn(parsed: ParsedRequest) -> None:
    """Issues each distinct note on the two tables as a `DataWarning`, at the caller's own line."""
    # The entry points reach this at different depths, so the frames within `auto` are counted.
    frame, stacklevel = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("metadeconf.auto."):
        frame, stacklevel = frame.f_back, stacklevel + 1
    for note in dict.fromkeys([*parsed.support.notes, *parsed.query.notes]):
        warnings.warn(note, DataWarning, stacklevel)


def _numeric_columns(parsed: ParsedRequest, predicted: Columns) -> dict[str, Any]:
    """Names the output columns for numeric targets. With several, each name includes its target."""
    targets = parsed.new_tasks.model.targets
    columns: dict[str, Any] = {}
    for place, target in enumerate(targets):
        suffix = f"_{target.name}" * (len(targets) > 1)
        names = {_MEAN: f"prediction{suffix}"} | {
            end: f"prediction{suffix}_{end}" for end in ("low", "high")
        }
        columns |= {
            names.get(name, name + suffix): values[:, place] for name, values in predicted.items()
        }
    return columns


def _class_columns(parsed: ParsedRequest, predicted: Columns) -> dict[str, Any]:
    """Returns the output columns for classes: the likeliest class, and each one's probability."""
    (target,) = parsed.new_tasks.model.targets
    names = target.classes or []
    # A model of five ways may be asked about three classes.
    probabilities = predicted.pop(_MEAN)[:, : len(names)]
    probabilities /= probabilities.sum(1, keepdims=True)
    labels = class_values(names, parsed.support.cells(target.name))
    winners = pd.Series(labels[probabilities.argmax(1)]).where(np.isfinite(probabilities).all(1))
    columns = {"prediction": winners.to_numpy()}
    columns |= {
        f"probability_{name}": column for name, column in zip(names, probabilities.T, strict=True)
    }
    if target.values:
        columns["expected_value"] = probabilities @ target.values[: len(names)]
    return columns | {name: values[:, 0] for name, values in predicted.items()}
