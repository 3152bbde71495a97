"""Encodes dates and the `--order` column, both as absolute times and relative to a support set."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.missing import declared_missing
from metadeconf.auto.dataset.notation import Amounts, Notation
from metadeconf.auto.io.dates import as_days
from metadeconf.auto.io.table import Table
from metadeconf.base.codec import Stored

# A query's unknown time is replaced by these quantiles of the training rows' times from their
# task's origin. They are the midpoints of five equally likely intervals.
_HORIZONS = (0.1, 0.3, 0.5, 0.7, 0.9)


@dataclasses.dataclass(frozen=True)
class TimeColumn(Stored):
    """Describes an input column of times: dates, or the `--order` column.

    It gives two inputs: the standardised time, and the time since the task's origin. If it
    `has_gaps` in training, a third flags a missing time.

    The origin is the support set's latest time if the column `orders` the rows, and otherwise its
    mean time. The fields from `within` to `horizons` are in units of the standardised time.

    Attributes:
        within: The standard deviation within a task, which scales the time since the origin.
        earliest, latest: The period of the training rows.
        latest_start: The last time at which a support set began in training.
        origin, span, horizons: A typical task's origin, the time that its support rows cover, and
            quantiles of the time from the origin to its other rows. They stand in for unknown
            times.
    """

    name: str
    dates: bool
    orders: bool
    center: float
    spread: float
    has_gaps: bool
    within: float
    earliest: float
    latest: float
    latest_start: float
    origin: float = 0.0
    span: float = 0.0
    horizons: Sequence[float] = ()
    notation: Notation = dataclasses.field(default_factory=Notation)

    @property
    def width(self) -> int:
        return 2 + self.has_gaps

    def read(self, table: Table) -> np.ndarray:
        """Returns a table's stored times, which are all unknown if it lacks the column."""
        if not table.has(self.name):
            table.notes.append(
                f"{table.name} has no column {self.name!r}, so its times are unknown."
            )
            return self.encoded(np.full(len(table), np.nan))
        cells = table.cells(self.name)
        values = (read_days if self.dates else self.notation.read)(table, cells).values
        kind = "date" if self.dates else "number"
        table.count(cells, np.isnan(values), f"with no {kind}, whose time is taken as unknown")
        return self.encoded(values)

    def encoded(self, values: np.ndarray) -> np.ndarray:
        """Returns the stored form: the standardised time in float32 or NaN, and its rounding error.

        Without the second, rows that are seconds apart in a table of many years would look
        simultaneous. A flag for a missing time follows if the column `has_gaps`.
        """
        scaled = (values - self.center) / self.spread
        coarse = scaled.astype(np.float32)
        parts = [coarse, np.nan_to_num(scaled - coarse), np.isnan(values)]
        return np.stack(parts[: self.width], axis=1, dtype=np.float32)

    def shown(self, stored: np.ndarray) -> list[Any]:
        """Converts stored values back to numbers or dates, for a plot."""
        values = rounded(stored, self.center, self.spread)
        return (
            [str(day.date()) for day in pd.to_datetime(values, unit="D")] if self.dates else values
        )

    def inputs(self, stored: Any, support: Any, mask: Any) -> Any:
        """Maps stored `[tasks, rows, 2]` to the two inputs, given the stored support rows."""
        xp = stored.__array_namespace__()
        known = mask & ~xp.isnan(support[..., 0])
        dated = known.any(1, keepdims=True)
        last = xp.where(known, support[..., 0], -np.inf).max(1, keepdims=True)
        anchor = xp.where(dated, last, self.origin)
        offsets = xp.where(known, support[..., 0] - anchor + support[..., 1], 0)
        if self.orders:
            origin = xp.where(known | ~dated, offsets, -np.inf).max(1, keepdims=True)
        else:
            origin = offsets.sum(1, keepdims=True) / xp.maximum(known.sum(1, keepdims=True), 1)
        since = xp.nan_to_num(stored[..., 0] - anchor + stored[..., 1] - origin)
        return xp.stack([anchor + origin + since, since / self.within], axis=-1)

    def guesses(
        self, support: np.ndarray, owners: np.ndarray, query: np.ndarray, askers: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Imputes unknown times: one guess for the support, and equally likely ones for the query.

        `owners` has each support row's task, and `askers` each query row's. If the column orders
        the rows, support rows without a time are taken to be in order. If none of a task's support
        rows then has a time, its queries' times count as unknown too, since they do not say how far
        ahead the queries are.
        """
        by_task = pd.Series(support).groupby(owners)
        latest = by_task.max() if self.orders else by_task.mean()
        origins = latest.fillna(self.origin)
        later = by_task.cumcount(ascending=False) / np.maximum(by_task.transform("size") - 1, 1)
        in_order = origins[owners].to_numpy() - self.span * later
        filled = np.where(np.isnan(support) & self.orders, in_order, support)
        unknown = np.isnan(query) | (self.orders & np.isin(askers, latest.index[latest.isna()]))
        starts = origins.reindex(askers, fill_value=self.origin).to_numpy()
        horizons = self.horizons if unknown.any() else [0]
        return filled, [np.where(unknown, starts + ahead, query) for ahead in horizons]


def rounded(scaled: np.ndarray, center: float, spread: float) -> list[float]:
    """Undoes a standardisation, and keeps about two digits of the spread."""
    digits = 1 - int(np.floor(np.log10(spread)))
    return np.round(scaled.astype(float) * spread + center, digits).tolist()


def read_days(table: Table, cells: pd.Series) -> Amounts:
    """Parses dates as days, with NaN for the cells that `--missing` lists."""
    values, words = as_days(table, cells)
    declared = declared_missing(table, cells)
    return Amounts.exact(np.where(declared, np.nan, values), words & ~declared)


def time_column(
    name: str, dates: bool, values: np.ndarray, owners: np.ndarray, shots: int | None
) -> TimeColumn:
    """Builds a `TimeColumn` from the training rows' times and tasks.

    `shots` is given if the column orders the rows.
    """
    center, spread = float(np.nanmean(values)), float(np.nanstd(values))
    times = pd.Series((values - center) / spread)
    by_task = times.groupby(owners)
    within = float(np.sqrt(np.nan_to_num(by_task.var().mean()))) or 1.0
    period = map(float, (times.min(), times.max(), (by_task.min() if shots else times).max()))
    gaps = bool(times.isna().any())
    column = TimeColumn(name, dates, shots is not None, center, spread, gaps, within, *period)  # type: ignore[arg-type]
    if shots is None:
        apart = (times - by_task.transform("mean")).quantile(_HORIZONS)
        return dataclasses.replace(column, horizons=apart.tolist())
    early = by_task.rank(method="first") <= shots
    support = times.where(early).groupby(owners)
    ahead = (times - support.transform("max"))[~early]
    shares = 1 / (by_task.transform("size")[~early] - shots)
    return dataclasses.replace(
        column,
        origin=float(support.max().median()),
        span=float((support.max() - support.min()).median()),
        horizons=np.quantile(ahead, _HORIZONS, weights=shares, method="inverted_cdf").tolist(),
    )
