"""The rivals for tables that state their kind of label, which predict a mean and a 95% interval.

Each rival is told the kind of label and the further groupings. Its settings are chosen on known
tasks that are held out as the new ones are, separately for the mean and for the interval.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from experiments.datasets.grouped_tables import END_LEVELS, Forecast, GroupedTable
from experiments.real_tables.rivals import chronos_series, support_trees
from experiments.real_tables.rivals.encoding import encoded
from experiments.real_tables.rivals.random_effects import Latent, boosted, linear

# The boosters are tuned over this small grid of depths, learning rates and rounds. Like the grids
# below, it is a rule of thumb.
_DEPTHS, _GPBOOST_RATES, _ROUNDS = (2, 5), (0.01, 0.1), (30, 120)
# An extreme quantile needs larger leaves than LightGBM's default, which is the first of these.
_LEAF_ROWS = (20, 300)
# Chronos-2's mean is tried with each of these shares clipped from both tails.
_CLIPPED_TAILS = (0.01, 0.025, 0.05, 0.1, 0.25)
# The quantiles of counts are simulated from this many draws, which leaves 50 beyond each end.
_DRAWS = 2000
# Amounts are normal on the scale of log(y + shift).
_SHIFTS = {"positive": 0.0, "nonnegative": 1.0}


def mixed_model(table: GroupedTable) -> Forecast:
    """A linear model with random intercepts, and a random slope if held-out rows favour one."""

    def forecast(split: GroupedTable, slope: bool) -> Forecast:
        return _with_random_effects(split, linear, slope)

    return tuned(table, forecast, [(False,)] if table.order is None else [(False,), (True,)])


def gpboost_trees(table: GroupedTable) -> Forecast:
    """Boosted trees with random intercepts."""

    def forecast(split: GroupedTable, depth: int, rate: float, rounds: int) -> Forecast:
        model = functools.partial(boosted, depth=depth, rate=rate, rounds=rounds)
        return _with_random_effects(split, model, slope=False)

    return tuned(table, forecast, list(itertools.product(_DEPTHS, _GPBOOST_RATES, _ROUNDS)))


def lightgbm_trees(table: GroupedTable) -> Forecast:
    """Boosted trees on a row's inputs and on summaries of its task's support rows."""
    relative = [False, True] if table.shots else [False]
    settings = itertools.product(_DEPTHS, _ROUNDS, _LEAF_ROWS, [False, True], relative)
    return tuned(table, support_trees.forecast, list(settings))


def chronos_2(table: GroupedTable) -> Forecast | None:
    """A pretrained forecaster that continues each new task's series."""
    if table.order is None or not table.shots:
        return None
    curves = functools.cache(chronos_series.quantile_curves)

    def forecast(split: GroupedTable, tail: float) -> Forecast:
        return chronos_series.clipped_forecast(curves(split), tail)

    return tuned(table, forecast, [(tail,) for tail in _CLIPPED_TAILS])


# A rival returns None for a table that it cannot predict.
FORECAST_RIVALS: dict[str, Callable[[GroupedTable], Forecast | None]] = {
    "mixed model": mixed_model,
    "GPBoost": gpboost_trees,
    "LightGBM": lightgbm_trees,
    "Chronos-2": chronos_2,
}


def tuned(
    table: GroupedTable,
    forecast: Callable[..., Forecast],
    settings: Sequence[tuple[Any, ...]],
) -> Forecast:
    """Predicts the means and the intervals, each with the setting that validation favours.

    A setting holds the arguments that `forecast` takes after the table.
    """
    if len(settings) == 1:
        return forecast(table, *settings[0])
    split = table.for_validation()
    trials = {setting: forecast(split, *setting) for setting in settings}
    for_mean = min(settings, key=lambda setting: split.error(trials[setting].mean))
    for_ends = min(settings, key=lambda setting: split.interval_score(*trials[setting].ends))
    final = {setting: forecast(table, *setting) for setting in {for_mean, for_ends}}
    return Forecast(final[for_mean].mean, *final[for_ends].ends)


def count_forecast(latent: Latent) -> Forecast:
    """The mean of negative binomial counts whose rate is log-normal, and simulated quantiles."""
    assert latent.shape is not None
    random = np.random.default_rng(0)
    size = (_DRAWS, len(latent.mean))
    rates = random.lognormal(latent.mean, np.sqrt(latent.variance), size)
    draws = random.poisson(rates * random.gamma(latent.shape, 1 / latent.shape, size))
    ends = np.quantile(draws, END_LEVELS, axis=0, method="inverted_cdf")
    return Forecast(np.exp(latent.mean + latent.variance / 2), *ends)


def normal_forecast(mean: np.ndarray, variance: np.ndarray, shift: float | None) -> Forecast:
    """The forecast of a label that is normal, or whose log(y + shift) is if there is a `shift`."""
    ends = mean + np.outer(stats.norm.ppf(END_LEVELS), np.sqrt(variance))
    if shift is None:
        return Forecast(mean, *ends)
    return Forecast(*np.maximum(np.exp([mean + variance / 2, *ends]) - shift, 0))


def _with_random_effects(
    table: GroupedTable, model: Callable[..., Latent], slope: bool
) -> Forecast:
    """Fits `model` on the scale that suits the kind of label, and forecasts the query rows."""
    known, asked = (rows if slope else rows._replace(order=None) for rows in encoded(table))
    if table.kind == "count":
        return count_forecast(model(known, asked, counts=True))
    shift = _SHIFTS.get(str(table.kind))
    if shift is not None:
        known = known._replace(y=np.log(known.y + shift))
    known, center, spread = known.standardised()
    latent = model(known, asked)
    return normal_forecast(center + spread * latent.mean, spread**2 * latent.variance, shift)
