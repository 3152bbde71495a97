"""How a column writes its amounts: with a unit, as durations or bounds, or with codes for none.

`infer_notation` looks at a whole column, once. `Notation.read` then decides each cell on its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.missing import (
    MANY_VALUES,
    declared_missing,
    missing_codes,
    note_doubtful_codes,
    plain_codes,
    real_range,
)
from metadeconf.auto.dataset.names import TRUTHS
from metadeconf.auto.dataset.units import SECONDS, conversion, parts_of, seconds_of, spelled_alike
from metadeconf.auto.io.numbers import CURRENCIES, Numbers, as_numbers
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, flags
from metadeconf.base.codec import Stored
from metadeconf.base.phrases import listed

_PERCENT, _HOUR, _SAMPLED_ROWS = "%", 3600, 1000
# Fewer cells than this that share a unit suggest names, such as 12A and 12B.
_SHARED_UNIT = 0.9
# 1.2k carries on from bare numbers that reach a tenth of it. Beside 293, 297K is no multiple.
_REACH = 10


class Amounts(NamedTuple):
    """Holds a column's numbers. A `bounded` cell, such as <3, has the bound as its value.

    `sides` is as in `Labels`. It is 0 for a rough value such as ~3, which is `bounded` too.
    """

    values: np.ndarray
    words: np.ndarray
    bounded: np.ndarray
    sides: np.ndarray


@dataclasses.dataclass(frozen=True)
class Notation(Stored):
    """A model keeps this for each column, so that new tables are read as the fitted one was.

    Attributes:
        unit: That of the values, which may be "". With None, only bare numbers are read.
        hours_first: Whether 8:30 is 8:30:00, and not 0:08:30.
        known_range: That of the real values in training. It settles cells of two readings.
        codes: Those for no value in training, or None if no number is to be taken for a code.
    """

    unit: str | None = None
    hours_first: bool = False
    known_range: Sequence[float] = ()
    codes: Sequence[float] | None = None

    def read(self, table: Table, cells: pd.Series) -> Amounts:
        amounts = self.amounts(table, cells, _bare_numbers(table, cells))
        if self.codes is None or table.missing == []:
            return amounts
        codes = [*self.codes, *plain_codes(amounts.values, self.known_range)]
        return _without_codes(table, cells, amounts, codes)

    def amounts(self, table: Table, cells: pd.Series, bare: Numbers) -> Amounts:
        """Reads the cells' numbers, with any codes for missing values still among them."""
        values, words, bounded = *bare, np.zeros(len(cells), bool)
        sides = np.zeros(len(cells))
        if self.unit is None:
            return Amounts(values, words, bounded, sides)
        if (percent := _in_percent(cells)).any() or self.unit == _PERCENT:
            other = values / 100 if self.unit == _PERCENT else values * 100
            values = np.where(
                percent != (self.unit == _PERCENT), self._likelier(values, other), values
            )
        if words.any():
            parts, values = parts_of(cells[words]), values.copy()
            digits = as_text(cells).mask(words, "")  # The bare numbers may show the decimal mark.
            digits[words] = parts.number.to_numpy()
            values[words] = self._in_own_unit(as_numbers(table, digits).values[words], parts)
            bounded[words] = parts.bounded & ~np.isnan(values[words])
            sides[words] = parts.side * bounded[words]
        return Amounts(values, words & np.isnan(values), bounded, sides)

    def _in_own_unit(self, numbers: np.ndarray, parts: pd.DataFrame) -> np.ndarray:
        own, (codes, units) = self.unit or "", pd.factorize(parts.unit)
        factors, offsets = np.array([conversion(unit, own) for unit in units])[codes].T
        alike = np.array([spelled_alike(unit, own) for unit in units])[codes]
        read = numbers * factors + offsets
        read = np.where(alike, self._likelier(numbers, read), read)
        if not own:  # Any unit is that of the bare numbers, if the sizes agree.
            read = np.where(np.isnan(read) & self._is_usual(numbers), numbers, read)
            multiplied = numbers * parts.multiple.to_numpy()
            reach = _REACH * max(map(abs, self.known_range), default=np.inf)
            read = np.where(np.abs(multiplied) <= reach, multiplied, read)
        if parts.duration.any():
            seconds = seconds_of(parts.text[parts.duration], self.hours_first)
            seconds *= conversion(SECONDS, own)[0]
            # A spreadsheet saves 8:30 as 8:30:00.
            padded = flags(parts.text[parts.duration].str.fullmatch(r"\d+:\d\d:00"))
            read[parts.duration] = np.where(padded, self._likelier(seconds, seconds / 60), seconds)
        if list(self.known_range) == [0, 1]:
            truths = parts.text.str.lower().map(TRUTHS).to_numpy(float, na_value=np.nan)
            read = np.where(np.isnan(read), truths, read)
        return read

    def _likelier(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.where(~self._is_usual(first) & self._is_usual(second), second, first)

    def _is_usual(self, values: np.ndarray) -> np.ndarray:
        low, high = self.known_range or (np.nan, np.nan)
        least = max(low - (high - low) / 2, low / 3 if low > 0 else -np.inf)
        return (values >= least) & (values <= high + (high - low) / 2)


def infer_notation(table: Table, cells: pd.Series) -> tuple[Notation, Amounts] | None:
    """Returns the notation and the amounts, or None if the column holds names, text or dates.

    It adds notes to the table only in the first case.
    """
    bare, percent = _bare_numbers(table, cells), _in_percent(cells)
    count = int(np.count_nonzero(~np.isnan(bare.values)))
    unit = _PERCENT if percent.sum() > count / 2 else ""
    own = bare.values[percent == bool(unit)] if percent.any() else bare.values
    notation: Notation | None = Notation(unit, known_range=real_range(own))
    if notation and bare.words.any():
        words = as_text(cells[bare.words])
        # Looking for units in a long column of names, dates or prose would be slow.
        hopeful = count or parts_of(words[:: len(words) // _SAMPLED_ROWS + 1]).amount.any()
        notation = _with_unit(notation, parts_of(words), count) if hopeful else None
    if notation is None:
        return None
    amounts = notation.amounts(table, cells, bare)
    if not _are_amounts(cells, bare, amounts):
        return None
    _note_units(table, cells, notation, bare.words & ~amounts.words)
    codes = missing_codes(amounts.values) if table.missing is None else None
    amounts = _without_codes(table, cells, amounts, codes or [])
    note_doubtful_codes(table, cells, amounts.values)
    ends = [float(end.reduce(amounts.values)) for end in (np.fmin, np.fmax)]
    return dataclasses.replace(notation, known_range=ends, codes=codes), amounts


def _bare_numbers(table: Table, cells: pd.Series) -> Numbers:
    declared = declared_missing(table, cells)
    values, words = as_numbers(table, cells)
    values[declared] = np.nan
    return Numbers(values, words & ~declared)


def _in_percent(cells: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(cells):
        return np.zeros(len(cells), bool)
    text = (
        cells
        if isinstance(cells.dtype, pd.ArrowDtype) and pd.api.types.is_string_dtype(cells)
        else as_text(cells)
    )
    return flags(text.str.endswith(_PERCENT))


def _without_codes(
    table: Table, cells: pd.Series, amounts: Amounts, codes: Sequence[float]
) -> Amounts:
    coded = np.isin(amounts.values, codes)
    what = "with a code for no value, taken as missing (give --missing= if it is real)"
    table.count(cells, coded, what)
    return amounts._replace(values=np.where(coded, np.nan, amounts.values)) if codes else amounts


def _are_amounts(cells: pd.Series, bare: Numbers, amounts: Amounts) -> bool:
    """Tells whether a column holds amounts: most cells do, or many different ones stand beside a
    few words, such as "ND"."""
    read = ~np.isnan(amounts.values)
    if not bare.words.any():
        return bool(read.any())
    if len(distinct := as_text(cells[read | amounts.words]).unique()) <= MANY_VALUES:
        # A few different cells are names if they hold a word, a band such as <18, or a ratio.
        named = amounts.bounded.any() or any(some.count(":") == 1 for some in distinct)
        return not named and (bare.prevail or not amounts.words.any())
    different = len(pd.unique(amounts.values[read]))
    measured = different > max(cells[amounts.words].nunique(), MANY_VALUES)
    return measured or read.sum() > amounts.words.sum()


def _with_unit(notation: Notation, parts: pd.DataFrame, bare: int) -> Notation | None:
    """Adds the column's unit, given the `parts` of the cells that are no bare numbers.

    It returns None if their units do not agree.
    """
    if parts.duration.sum() > bare:
        clocks = parts.text[parts.duration]
        long, short = (clocks[clocks.str.count(":") == count] for count in (2, 1))
        hours = len(long) and np.median(seconds_of(long, False)) >= _HOUR
        hours_first = hours and not (seconds_of(short, True) > 24 * _HOUR).any()
        return Notation(SECONDS, bool(hours_first))
    units = parts.unit[parts.unit != ""].value_counts()
    numbers = pd.to_numeric(
        parts.number.str.strip(CURRENCIES).str.replace(",", "."), errors="coerce"
    )
    if (
        len(units)
        and parts.multiple.count() == units.sum()
        and (bare or list(units.index) != ["K"])
    ):
        reach = _REACH * max(map(abs, notation.known_range), default=np.inf)
        if (numbers * parts.multiple).abs().min() <= reach:
            return Notation("")
    if units.sum() <= bare:
        return notation
    own = units.index[0]
    fitting = [
        spelled_alike(unit, own) or np.isfinite(conversion(unit, own)[0]) for unit in units.index
    ]
    if units[fitting].sum() < _SHARED_UNIT * units.sum():
        return None
    return Notation(own, known_range=real_range(numbers[parts.unit == own].to_numpy(float)))


def _note_units(table: Table, cells: pd.Series, notation: Notation, dressed: np.ndarray) -> None:
    """Notes how units were read. `dressed` marks the amounts that are no bare numbers."""
    if pd.api.types.is_numeric_dtype(cells):
        return
    sample, said = as_text(cells.head(_SAMPLED_ROWS)), f"{table.name}: {cells.name!r}"
    if len(signs := sorted(set(CURRENCIES) & set(sample.str.cat()))) > 1:
        table.notes.append(f"{said} has the currencies {listed(signs)}, which are not converted.")
    if notation.unit == SECONDS:
        example = "an hour and a half" if notation.hours_first else "90"
        short = (sample.str.count(":") == 1).any()
        table.notes.append(f"{said} is read in seconds{f', with 1:30 as {example}' * int(short)}.")
    elif dressed.any():
        units, other = parts_of(cells[dressed]).unit, np.zeros(len(cells), bool)
        other[dressed] = ~units.isin(["", notation.unit])
        table.notes += [f"{said} is read in {notation.unit}."] * bool(notation.unit)
        table.count(cells, other, "with another unit or a multiple, read on the column's own scale")
