"""Input columns of numbers, dates and categories: how each is recognised and encoded."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.encoders import EncodedColumn
from metadeconf.auto.dataset.groupings import Grouping
from metadeconf.auto.dataset.missing import MANY_VALUES
from metadeconf.auto.dataset.names import (
    as_codes,
    as_names,
    has_meaningful_case,
    places_among,
    read_names,
    unnamed,
)
from metadeconf.auto.dataset.notation import Amounts, Notation, infer_notation, ordered_notation
from metadeconf.auto.dataset.times import TimeColumn, read_days, rounded, time_column
from metadeconf.auto.io.dates import holds_dates
from metadeconf.auto.io.limits import check_limit
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, distinct_text, flags
from metadeconf.base.codec import Stored

# These thresholds are rules of thumb.
# At most this many levels of a category, the commonest, are one-hot encoded.
MOST_LEVELS = 256
# A grouping's level gets a one-hot input, beside its effect, if it has this share of the rows.
_COMMON_LEVEL = 0.01
# A new value this many standard deviations from the mean is reported as a possible change of unit.
_FAR = 50
# A long column's scale is estimated from a sample of this many rows.
_SAMPLED = 100_000
# A column with a greater skewness than this also gives its logarithm as an input.
_LONG_TAIL_SKEW = 1.0
# Text whose median length is at least this many words is taken for prose.
_PROSE_WORDS = 4
_PADDED_CODE, _FRACTION = r"0\d+", r"-?\d*[.,]\d+"


@dataclasses.dataclass(frozen=True)
class NumberColumn(Stored):
    """Describes a numeric input column, which is standardised by its `center` and `spread`.

    Its inputs are the value, its logarithm if there is one, and a flag for a missing value if the
    column `has_gaps` in the fitted table.

    Attributes:
        dates: Whether the cells are dates, which are read as days.
        logarithm: For a column with a long tail, the offset that is added before the logarithm is
            taken, and the logarithm's mean and standard deviation. Otherwise it is empty.
        linear_reach: Beyond this many spreads from the centre, values are compressed to a
            logarithmic scale. The default is a rule of thumb.
        grouping: For whole numbers that act as ids, the `Grouping` that gives each an effect.
    """

    name: str
    dates: bool
    center: float
    spread: float
    has_gaps: bool
    logarithm: Sequence[float] = ()
    notation: Notation = dataclasses.field(default_factory=Notation)
    linear_reach: float = dataclasses.field(default=5.0, repr=False)
    grouping: Grouping | None = dataclasses.field(default=None, repr=False)

    @property
    def width(self) -> int:
        return 1 + self.has_gaps + bool(self.logarithm)

    def read(self, table: Table) -> np.ndarray:
        """Returns a new table's stored values. A missing one is NaN, for the model to impute."""
        cells = table.cells(self.name)
        parsed = (read_days if self.dates else self.notation.read)(table, cells)
        far = np.abs(parsed.values - self.center) > _FAR * self.spread
        table.count(cells, far, "with a value far from those in training, perhaps in another unit")
        inputs = self.encoded(table, cells, parsed)
        inputs[np.isnan(parsed.values), 0] = np.nan
        return inputs

    def shown(self, stored: np.ndarray) -> list[float]:
        """Converts stored values back to the column's unit, rounded for a plot."""
        within = np.clip(stored, -self.linear_reach, self.linear_reach)
        scaled = within + np.sign(stored) * np.expm1(np.abs(stored - within))
        return rounded(scaled, self.center, self.spread)

    def encoded(self, table: Table, cells: pd.Series, parsed: Amounts) -> np.ndarray:
        """Turns parsed amounts into `[rows, width]` inputs, with a missing value at the mean."""
        gaps, kind = np.isnan(parsed.values), "date" if self.dates else "number"
        table.count(cells, gaps & ~parsed.words, f"with no {kind}, taken as missing")
        table.count(cells, parsed.words, f"with a word in place of a {kind}, taken as missing")
        table.count(cells, parsed.bounded, "with a bound, taken as its value")
        scaled = [(parsed.values - self.center) / self.spread]
        if self.logarithm:
            floor, center, spread = self.logarithm
            scaled.append((np.log(np.maximum(parsed.values, 0) + floor) - center) / spread)
        return np.stack(
            [_compress_outliers(part, self.linear_reach) for part in scaled]
            + [gaps] * self.has_gaps,
            axis=1,
            dtype=np.float32,
        )


@dataclasses.dataclass(frozen=True)
class CategoryColumn(Stored):
    """Describes a categorical input column, which the model sees one-hot encoded.

    A row stores its index in `levels`, or -1 for any other value.

    Attributes:
        grouping: If given, each level that recurs across tasks also has an effect, and `levels`
            holds only the commonest.
        cased: Whether letter case distinguishes levels. If not, they are in lower case.
        ordered: Whether the levels are ordinal. Each then also sets the inputs of all before it.
    """

    name: str
    levels: list[str]
    grouping: Grouping | None = dataclasses.field(default=None, repr=False)
    cased: bool = dataclasses.field(default=False, repr=False)
    ordered: bool = dataclasses.field(default=False, repr=False)

    @property
    def width(self) -> int:
        return len(self.levels)

    def shown(self, stored: np.ndarray) -> list[str]:
        """Converts stored indices back to the levels' names, for a plot."""
        return [[*self.levels, "any other"][int(code)] for code in stored]

    def read(self, table: Table) -> np.ndarray:
        """Returns each row's index in `levels` as `[rows, 1]`, and notes the unknown ones."""
        cells = table.cells(self.name)
        text = as_names(cells)
        places, distinct = distinct_text(text if self.cased else text.str.lower())
        codes = places_among(distinct, self.levels)[places]
        if (codes >= 0).all():
            return codes[:, None].astype(np.float32)
        empty = (codes < 0) & unnamed(table, text)
        table.count(cells, empty, "with no category, treated as missing")
        unknown = "with a category that is unseen or rare in training, treated as missing"
        strange = self.grouping.read(table)[:, 0] < 0 if self.grouping else True
        table.count(cells, (codes < 0) & ~empty & strange, unknown)
        return codes[:, None].astype(np.float32)


Column = NumberColumn | TimeColumn | EncodedColumn | CategoryColumn


def recognise(
    table: Table,
    name: str,
    tasks: np.ndarray,
    training: np.ndarray,
    categorical: bool,
    grouped: bool = True,
) -> tuple[Column, np.ndarray] | str:
    """Infers whether a column holds numbers, dates or categories, and encodes it.

    It returns the column and its stored values, or the reason to leave it out. `tasks` has each
    row's task, or -1. The `training` rows decide a column's scale, unless it is constant in them.
    Categories may be a `Grouping` if the rows are `grouped` by a task column.
    """
    cells = table.cells(name)
    if (order := ordered_notation(cells)) and 1 < len(order.levels or ()) <= MOST_LEVELS:
        ranks = CategoryColumn(name, list(order.levels or ()), cased=True, ordered=True)
        return ranks, ranks.read(table)
    if categorical or holds_codes(cells):
        return _category_column(table, cells, tasks, grouped)
    if (padded := padded_codes(cells)).any():
        table.count(cells, padded, "with a leading zero, so the column is taken as categories")
        return _category_column(table, cells, tasks, grouped)
    dates = holds_dates(table, cells)
    found = (Notation(), read_days(table, cells)) if dates else infer_notation(table, cells)
    if found is None:
        return _category_column(table, cells, tasks, grouped)
    notation, parsed = found
    filled = parsed.values[training & ~np.isnan(parsed.values)]
    if not len(filled) or np.ptp(filled) == 0:
        filled = parsed.values[(tasks >= 0) & ~np.isnan(parsed.values)]
        training = tasks >= 0
    has_gaps = bool(np.isnan(parsed.values[tasks >= 0]).any())
    if not len(filled) or (np.ptp(filled) == 0 and not has_gaps):
        return "the same in all training rows"
    if dates and np.ptp(filled):
        times = time_column(name, dates, parsed.values[training], tasks[training], None)
        times = dataclasses.replace(times, has_gaps=has_gaps)
        return times, times.read(table)
    # Outliers are clipped so that they do not inflate the spread, unless they are all that varies.
    sample = (
        filled if len(filled) <= _SAMPLED else np.random.RandomState(0).choice(filled, _SAMPLED)
    )
    clipped = np.clip(sample, *np.quantile(sample, [0.005, 0.995]))
    spread = next((float(values.std()) for values in (clipped, filled) if np.ptp(values)), 1.0)
    center, logarithm = float(clipped.mean()), _log_transform(clipped)
    column = NumberColumn(name, dates, center, spread, has_gaps, logarithm, notation)
    return column, column.encoded(table, cells, parsed)


def _compress_outliers(scaled: np.ndarray, reach: float) -> np.ndarray:
    """Compresses values beyond ±`reach` to a logarithmic scale, and turns NaN into 0."""
    compressed, outliers = scaled.astype(np.float32), (scaled > reach) | (scaled < -reach)
    beyond = np.abs(scaled[outliers]) - reach
    compressed[outliers] = np.sign(scaled[outliers]) * (reach + np.log1p(beyond))
    compressed[np.isnan(compressed)] = 0
    return compressed


def _log_transform(values: np.ndarray) -> list[float]:
    """Returns `NumberColumn.logarithm`: empty, unless the values are long-tailed amounts."""
    if values.min() < 0 or len(pd.unique(values)) <= MANY_VALUES:
        return []
    scaled = (values - values.mean()) / values.std()
    if np.mean(scaled * scaled * scaled) <= _LONG_TAIL_SKEW:
        return []
    # Without zeros the offset is small, so that the logarithm can serve as a count's exposure.
    floor = values.min() / 20 or np.quantile(values[values > 0], 0.05)
    logarithms = np.log(values + floor)
    return [float(floor), float(logarithms.mean()), float(logarithms.std())]


def holds_codes(cells: pd.Series) -> bool:
    """Tells whether a column's type makes it categorical: booleans, or a pandas category."""
    return (
        isinstance(cells.dtype, pd.CategoricalDtype) or pd.api.types.infer_dtype(cells) == "boolean"
    )


def padded_codes(cells: pd.Series) -> np.ndarray:
    """Marks zero-padded codes such as 007.

    None is marked if the column also has a fraction or a shorter number, as amounts would.
    """
    # Most columns of numbers show a fraction at once, and a long one is slow to search.
    if (
        pd.api.types.is_numeric_dtype(cells)
        or as_text(cells.head(100)).str.fullmatch(_FRACTION).any()
    ):
        return np.zeros(len(cells), bool)
    text = as_text(cells)
    padded = flags(text.str.fullmatch(_PADDED_CODE))
    if not padded.any():
        return padded
    shorter = rf"\d{{1,{text[padded].str.len().min() - 1}}}"
    return padded & (not text.str.fullmatch(f"(?:{shorter}|{_FRACTION})").any())


def _category_column(table: Table, cells: pd.Series, tasks: np.ndarray, grouped: bool) -> Any:
    """Returns a `CategoryColumn` and its stored values, or the reason to leave the column out."""
    text, training = read_names(table, cells), tasks >= 0
    cased = has_meaningful_case(text)
    codes, names = as_codes(text if cased else text.str.lower())
    check_limit(
        f"The column {cells.name!r} of {table.name}",
        "categories",
        len(names),
        "name it in --ignore, in --text if it is prose, or in --smiles if it holds molecules",
    )
    if len(set(codes[training].tolist())) < 2:
        return "the same in all training rows"
    counts = np.bincount(codes[training & (codes >= 0)], minlength=len(names))
    is_prose = np.median([len(name.split()) for name in names]) >= _PROSE_WORDS
    grouping = Grouping.of(table, str(cells.name), tasks, cased) if grouped else None
    if np.count_nonzero(counts) > max(counts.sum() / 2, 1) and not grouping:
        if is_prose:
            return "prose (to use it, name it in --text)"
        return "text that seldom repeats (name it in --text, or if it holds molecules in --smiles)"
    if is_prose and len(names) > MANY_VALUES:
        table.notes.append(
            f"{table.name}: {cells.name!r} looks like prose, and is taken as categories. To use "
            "its meaning, name it in --text."
        )
    wanted = np.count_nonzero(counts > (_COMMON_LEVEL * counts.sum() if grouping else 0))
    commonest = np.argsort(-counts, kind="stable")[: min(MOST_LEVELS, max(wanted, 1))]
    column = CategoryColumn(
        str(cells.name), [names[place] for place in sorted(commonest)], grouping, cased
    )
    return column, column.read(table)
