"""Chronos-2 (Ansari et al.), a pretrained forecaster that reads only a new task's own series.

It needs the `peers` extra, and downloads its weights from the Hugging Face Hub.
"""

import functools
from typing import Any

import numpy as np
from scipy import interpolate

from experiments.datasets.grouped_tables import END_LEVELS, Forecast, GroupedTable
from experiments.real_tables.rivals.encoding import all_rows, numeric_inputs

_MODEL = "amazon/chronos-2"
# The most inputs that the model gets as covariates, which is a rule of thumb.
_MOST_INPUTS = 4


class UnavailableError(RuntimeError):
    """The package is not installed, or the weights cannot be downloaded."""


def quantile_curves(table: GroupedTable) -> interpolate.BSpline:
    """Returns each query row's quantile function, which is linear between the model's levels.

    The table needs an order and support rows. A task's rows count as evenly spaced in time.
    """
    pipeline = _pipeline()
    rows = all_rows(table).iloc[len(table.train) :].sort_values(table.order, kind="stable")
    by_task = rows.groupby(table.task)
    varying = [name for name in numeric_inputs(table) if by_task[name].nunique().max() > 1]
    inputs = varying[:_MOST_INPUTS]
    first_query = len(table.train) + len(table.support)
    quantiles = np.empty((len(table.query), len(pipeline.quantiles)))
    # One call forecasts a fixed number of steps, so it takes the tasks of one length.
    for _, same_length in rows.groupby(by_task[table.task].transform("size")):
        series, places = [], []
        for _, task in same_length.groupby(table.task):
            past, future = task[task.index < first_query], task[task.index >= first_query]
            places.append(future.index - first_query)
            series.append(
                {
                    "target": past[table.target].to_numpy(float),
                    "past_covariates": {name: past[name].to_numpy(float) for name in inputs},
                    "future_covariates": {name: future[name].to_numpy(float) for name in inputs},
                }
            )
        forecasts = pipeline.predict(series, prediction_length=len(places[0]))
        quantiles[np.concatenate(places)] = np.concatenate(
            [task[0].numpy().T for task in forecasts]
        )
    if table.never_negative:
        quantiles = np.maximum(quantiles, 0)
    return interpolate.make_interp_spline(pipeline.quantiles, np.sort(quantiles, axis=1).T, k=1)


def clipped_forecast(curves: interpolate.BSpline, tail: float) -> Forecast:
    """Returns the 95% interval, and the mean after clipping the share `tail` on each side.

    On a short series, the outermost quantiles can be hundreds of times too large.
    """
    mean = curves.integrate(tail, 1 - tail) + tail * (curves(tail) + curves(1 - tail))
    return Forecast(mean, *curves(END_LEVELS))


@functools.cache
def _pipeline() -> Any:
    """Loads the pretrained model once, or raises `UnavailableError`."""
    try:
        from chronos import Chronos2Pipeline

        return Chronos2Pipeline.from_pretrained(_MODEL)
    except (ImportError, OSError) as error:
        raise UnavailableError(
            f"{_MODEL} needs the peers extra and the Hugging Face Hub ({error})."
        ) from error
