"""Reads numbers that are written with units, as durations or bounds, or with missing-value codes.

`infer_notation` looks at a whole column, once. `Notation.read` then reads new cells in that way.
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
)
from metadeconf.auto.dataset.names import TRUTHS, as_names, places_among, unnamed
from metadeconf.auto.dataset.units import SECONDS, common_unit, in_unit, parts_of, seconds_of
from metadeconf.auto.io.numbers import CURRENCIES, Numbers, as_numbers
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, flags
from metadeconf.base.codec import Stored

PERCENT = "%"
_HOUR = 3600  # In seconds.
# Round sample sizes that keep a long column quick: for parsing units, and for cheaper checks.
_SAMPLED_ROWS, _MANY_ROWS = 1000, 10_000
# A suffix such as k is a multiplier only if the result is at most this many times the largest bare
# number. So 1.2k beside 900 is 1,200, while 297K beside 293 is not 297,000. It is a rule of thumb.
REACH = 10
_OTHER_WAYS = "or name the column in --categorical, or the cell in --missing"


class Amounts(NamedTuple):
    """Holds the numbers that were parsed from a column, with an entry for each cell.

    Attributes:
        values: The number, or NaN.
        words: Marks the cells with text that could not be read as a number.
        bounded: Marks bounds such as <3, whose value is the bound, and rough values such as ~3.
        sides: 1 for a lower bound, -1 for an upper bound, and 0 for an exact or a rough value.
    """

    values: np.ndarray
    words: np.ndarray
    bounded: np.ndarray
    sides: np.ndarray

    @classmethod
    def exact(cls, values: np.ndarray, words: np.ndarray) -> "Amounts":
        """Returns amounts of which none is a bound."""
        return cls(values, words, np.zeros(len(values), bool), np.zeros(len(values)))


@dataclasses.dataclass(frozen=True)
class Notation(Stored):
    """Describes how a column writes numbers, so that new tables are read as the fitted one was.

    A "bare" number is one that needs no unit, duration or bound to be parsed.

    Attributes:
        unit: The unit that values are converted to, or "" if they have none. With None, only bare
            numbers are read.
        hours_first: Whether 8:30 is 8:30:00, and not 0:08:30.
        known_range: The least and the greatest real value in the fitted table.
        codes: The fitted table's missing-value codes, such as -999, or None if no number is to be
            taken for a code.
        in_points: Whether 45% is 45, and not 0.45.
        currency: The sign that the amounts had in the fitted table, if any.
        levels: For ordered categories, the number that each stands for.
    """

    unit: str | None = None
    hours_first: bool = False
    known_range: Sequence[float] = ()
    codes: Sequence[float] | None = None
    in_points: bool = dataclasses.field(default=False, repr=False)
    currency: str = dataclasses.field(default="", repr=False)
    levels: dict[str, float] | None = dataclasses.field(default=None, repr=False)

    def read(self, table: Table, cells: pd.Series) -> Amounts:
        """Parses a column, with NaN for missing-value codes. Cells in other units are refused."""
        if self.levels:
            text = as_names(cells)
            places = places_among(text.tolist(), list(self.levels))
            values = np.array([*self.levels.values(), np.nan])[places]
            return Amounts.exact(values, (places < 0) & ~unnamed(table, text))
        amounts = self.amounts(table, cells, bare_numbers(table, cells))
        _refuse_other_units(table, cells, self, amounts)
        if self.unit == PERCENT:
            _refuse_other_scale(table, cells, amounts.values, ~in_percent(cells), self.known_range)
        if self.codes is None or table.missing == []:
            return amounts
        codes = missing_codes(table, cells, amounts.values, self.known_range)
        return without_codes(table, cells, amounts, [*self.codes, *codes])

    def amounts(self, table: Table, cells: pd.Series, bare: Numbers) -> Amounts:
        """Reads the cells' numbers, with any codes for missing values still among them."""
        values, words, bounded, sides = Amounts.exact(*bare)
        if self.unit is not None and words.any():
            parts, values = parts_of(cells[words]), values.copy()
            digits = as_text(cells).mask(words, "")  # The bare numbers may show the decimal mark.
            digits[words] = parts.number.to_numpy()
            values[words] = self.in_column_unit(as_numbers(table, digits).values[words], parts)
            bounded[words] = parts.bounded & ~np.isnan(values[words])
            sides[words] = parts.side * bounded[words]
        return Amounts(
            self.on_column_scale(values, cells), words & np.isnan(values), bounded, sides
        )

    def on_column_scale(self, values: np.ndarray, cells: pd.Series) -> np.ndarray:
        """Puts percentages and plain numbers on the column's scale. In `values`, 45% is 0.45."""
        percent = in_percent(cells)
        if self.unit == PERCENT and _are_points(values[~percent]):
            return np.where(percent, values, values / 100)
        is_scaled = self.in_points and percent.any()
        return np.where(percent, np.round(values * 100, 10), values) if is_scaled else values

    def in_column_unit(self, numbers: np.ndarray, parts: pd.DataFrame) -> np.ndarray:
        """Converts cells that are not bare numbers to the column's unit, or gives NaN.

        `parts` is what `parts_of` gives for those cells, and `numbers` has their numeric parts.
        """
        converted = in_unit(numbers, parts.unit, self.unit or "")
        if not self.unit:
            multiplied = numbers * parts.multiple.to_numpy()
            converted = np.where(np.abs(multiplied) <= self.reach, multiplied, converted)
        if parts.duration.any():
            seconds = seconds_of(parts.text[parts.duration], self.hours_first)
            converted[parts.duration] = in_unit(
                seconds, pd.Series(SECONDS, seconds), self.unit or ""
            )
            # Beside minutes or hours, 1:30 could be either.
            converted[flags(parts.text.str.count(":") == 1) & (self.unit != SECONDS)] = np.nan
        if list(self.known_range) == [0, 1]:
            truths = parts.text.str.lower().map(TRUTHS).to_numpy(float, na_value=np.nan)
            converted = np.where(np.isnan(converted), truths, converted)
        return converted

    @property
    def reach(self) -> float:
        """Returns the largest value that a cell with a multiplier, such as 1.2k, may have."""
        return REACH * max(map(abs, self.known_range), default=np.inf)


def ordered_notation(cells: pd.Series) -> Notation | None:
    """Returns the notation of an ordered pandas category, or None for any other column.

    The levels are numbered from 1, unless they are rising numbers already.
    """
    if not getattr(cells.dtype, "ordered", False):
        return None
    names = as_names(cells.cat.categories.to_series())
    numbers = pd.to_numeric(names.astype(object), errors="coerce").to_numpy(float)
    is_rising = (np.diff(numbers) > 0).all() and np.isfinite(numbers).all()
    values = numbers if is_rising else np.arange(1.0, len(names) + 1)
    return Notation(levels=dict(zip(names, values.tolist(), strict=True)))


def infer_notation(table: Table, cells: pd.Series) -> tuple[Notation, Amounts] | None:
    """Infers a column's notation, and returns it with the parsed amounts.

    If the column holds names, text or dates, it returns None and adds no notes to the table.
    """
    bare, percent = bare_numbers(table, cells), in_percent(cells)
    unsigned = ~(percent | np.isnan(bare.values))
    plain = bare.values if unsigned.all() else bare.values[unsigned]
    notation = Notation(PERCENT if percent.any() and not len(plain) else "")
    notation = dataclasses.replace(
        notation, in_points=_are_points(plain[:: len(plain) // _MANY_ROWS + 1])
    )
    if bare.words.any():
        words = as_text(cells[bare.words])
        # Looking for units in a long column of names, dates or prose would be slow.
        sample = parts_of(words[:: len(words) // _SAMPLED_ROWS + 1])
        if np.isnan(bare.values).all() and not sample.amount.any():
            return None
        if (found := _with_inferred_unit(notation, parts_of(words), plain)) is None:
            return None
        notation = found
    amounts = notation.amounts(table, cells, bare)
    if not _are_amounts(cells, bare, amounts):
        return None
    notation = dataclasses.replace(notation, currency=next(iter(_currencies(cells)), ""))
    _refuse_other_units(table, cells, notation, amounts)
    if percent.sum() > len(plain) > 0:
        signed = amounts.values[percent]
        _refuse_other_scale(
            table, cells, amounts.values, ~percent, [np.nanmin(signed), np.nanmax(signed)]
        )
    _note_units(table, cells, notation, bare.words & ~amounts.words, len(plain) > 0)
    codes = missing_codes(table, cells, amounts.values) if table.missing is None else None
    amounts = without_codes(table, cells, amounts, codes or [])
    note_doubtful_codes(table, cells, amounts.values)
    ends = [float(end.reduce(amounts.values)) for end in (np.fmin, np.fmax)]
    return dataclasses.replace(notation, known_range=ends, codes=codes), amounts


def bare_numbers(table: Table, cells: pd.Series) -> Numbers:
    """Parses the plain numbers and percentages, with NaN for the cells that `--missing` lists."""
    declared = declared_missing(table, cells)
    values, words = as_numbers(table, cells)
    values[declared] = np.nan
    return Numbers(values, words & ~declared)


def in_percent(cells: pd.Series) -> np.ndarray:
    """Marks the cells that end in a percent sign."""
    if pd.api.types.is_numeric_dtype(cells):
        return np.zeros(len(cells), bool)
    is_text = isinstance(cells.dtype, pd.ArrowDtype) and pd.api.types.is_string_dtype(cells)
    return flags((cells if is_text else as_text(cells)).str.endswith(PERCENT))


def without_codes(
    table: Table, cells: pd.Series, amounts: Amounts, codes: Sequence[float]
) -> Amounts:
    """Replaces missing-value codes by NaN, and notes how many there were."""
    coded = np.isin(amounts.values, codes)
    what = "with a code for no value, taken as missing (give --missing= if it is real)"
    table.count(cells, coded, what)
    return amounts._replace(values=np.where(coded, np.nan, amounts.values)) if codes else amounts


def _are_points(bare: np.ndarray) -> bool:
    """Tells whether bare numbers are mostly above 1, so that 45% beside them means 45, not 0.45."""
    return bool(2 * np.count_nonzero(np.abs(bare) > 1) > np.count_nonzero(~np.isnan(bare)))


def _are_amounts(cells: pd.Series, bare: Numbers, amounts: Amounts) -> bool:
    """Tells whether a column is numeric, and not categorical.

    It is if most cells are amounts, or if many different amounts stand beside a few words, such as
    "ND". So is one whose unread cells are amounts in other units, which are refused later.
    """
    parsed = ~np.isnan(amounts.values)
    if not bare.words.any():
        return bool(parsed.any())
    if len(distinct := as_text(cells[parsed | amounts.words]).unique()) <= MANY_VALUES:
        # A few different cells are names if they hold a word, a band such as <18, or a ratio.
        named = amounts.bounded.any() or any(cell.count(":") == 1 for cell in distinct)
        return not named and (bare.mostly_numbers or not amounts.words.any())
    words = cells[amounts.words]
    measured = len(pd.unique(amounts.values[parsed])) > max(words.nunique(), MANY_VALUES)
    in_other_units = parsed.any() and _in_other_units(words.head(_SAMPLED_ROWS), 4).all()
    return measured or parsed.sum() > amounts.words.sum() or bool(in_other_units)


def _with_inferred_unit(
    notation: Notation, parts: pd.DataFrame, bare: np.ndarray
) -> Notation | None:
    """Adds the column's unit to a notation, or returns None if the cells look like names.

    `parts` describes the cells that are not bare numbers, and `bare` has the values of the rest.
    """
    if parts.duration.sum() > len(bare):
        return Notation(SECONDS, _has_hours_first(parts.text[parts.duration]) is True)
    suffixed = parts[parts.unit != ""]
    if suffixed.empty:
        return notation
    is_money = suffixed.number.str.contains(f"[{CURRENCIES}]").any()
    if suffixed.multiple.notna().all() and (len(bare) or is_money or set(suffixed.unit) != {"K"}):
        numbers = pd.to_numeric(
            suffixed.number.str.strip(CURRENCIES).str.replace(",", "."), "coerce"
        )
        reach = REACH * np.abs(bare).max() if len(bare) else np.inf
        # Beyond that reach the suffix is ambiguous. Such cells stay unread, and are then refused.
        are_multiples = (numbers * suffixed.multiple).abs().min() <= reach
        return dataclasses.replace(notation, known_range=() if are_multiples else [0])
    unit = common_unit(suffixed)
    if unit is None:  # These are names such as 12A and 12B, or numbers with footnote marks.
        return notation if len(bare) > len(suffixed) else None
    return dataclasses.replace(notation, unit=unit)


def _has_hours_first(clocks: pd.Series) -> bool | None:
    """Tells whether 8:30 means 8:30:00 in a column of clock times, or gives None if in doubt.

    If all cells have that short form, the choice changes only the scale, so it is not in doubt.
    """
    long, short = (clocks[clocks.str.count(":") == count] for count in (2, 1))
    if clocks.str.contains("[AaPp][Mm]$").any():
        return True
    if short.empty and len(long):  # A later table may leave out the seconds.
        return bool(np.median(seconds_of(long, False)) >= _HOUR)
    if long.empty or short.str.contains(r"^-?(?:2[4-9]|[3-9]\d)|[.,]").any():
        return False
    return True if long.str.endswith(":00").all() else None


def _currencies(cells: pd.Series) -> list[str]:
    """Returns the currency signs in a sample of the cells, the commonest first."""
    if pd.api.types.is_numeric_dtype(cells):
        return []
    text = as_text(cells.iloc[:: len(cells) // _MANY_ROWS + 1]).str.cat()
    return sorted(set(CURRENCIES) & set(text), key=lambda sign: (-text.count(sign), sign))


def _in_other_units(words: pd.Series, most_units: float = np.inf) -> np.ndarray:
    """Marks the unread cells that look like durations, or like amounts with a unit.

    One letter straight after digits is more often a name. None is marked if the cells have more
    than `most_units` different units.
    """
    parts = parts_of(words)
    has_unit = (parts.unit != "") & (
        parts.spaced | parts.multiple.notna() | (parts.unit.str.len() > 1)
    )
    return flags(has_unit | parts.duration) & (parts.unit.nunique() <= most_units)


def _refuse_other_units(
    table: Table, cells: pd.Series, notation: Notation, amounts: Amounts
) -> None:
    """Refuses cells in another currency, or in a unit that cannot be converted to the column's."""
    if notation.currency and (others := set(_currencies(cells)) - {notation.currency}):
        advice = f"other amounts are in {notation.currency}; convert them all to one currency"
        table.refuse(cells, flags(as_text(cells).str.contains(f"[{''.join(others)}]")), advice)
    if notation.unit is not None and amounts.words.any():
        unread = amounts.words.copy()
        has_unit = flags(parts_of(cells[unread]).unit != "") & bool(notation.unit)
        unread[unread] = _in_other_units(cells[unread]) | has_unit
        unit_phrase = f"are in {notation.unit}" if notation.unit else "have no unit"
        advice = f"the other amounts {unit_phrase}; write plain numbers in one unit or currency"
        table.refuse(cells, unread, f"{advice}, {_OTHER_WAYS}")


def _refuse_other_scale(
    table: Table, cells: pd.Series, values: np.ndarray, bare: np.ndarray, usual: Sequence[float]
) -> None:
    """Refuses a bare number that fits the `usual` range only if multiplied or divided by 100."""
    low, high = usual
    is_far = (values < min(low, low / 3)) | (values > 3 * abs(high))
    fits = [(other >= low) & (other <= high) for other in (values * 100, values / 100)]
    advice = "this could be a fraction or a percentage; write it with a percent sign"
    table.refuse(cells, bare & is_far & np.any(fits, axis=0), advice)


def _note_units(
    table: Table, cells: pd.Series, notation: Notation, parsed: np.ndarray, has_bare: bool
) -> None:
    """Notes how the `parsed` cells, which are not bare numbers, were read, or refuses them.

    A cell is refused if it, or a bare number beside it, has two readings.
    """
    if not parsed.any():
        return
    parts, marked, subject = parts_of(cells[parsed]), parsed.copy(), f"{table.name}: {cells.name!r}"
    if parts.duration.any():
        marked[parsed] = parts.text.str.count(":") == 1
        advice = "this could be hours or minutes; write all times with both, as 0:08:30 or 8:30:00"
        table.refuse(cells, marked & (_has_hours_first(parts.text) is None), advice)
        example = f", with 1:30 as {'an hour and a half' if notation.hours_first else '90'}"
        table.notes.append(f"{subject} is read in seconds{example * bool(marked.any())}.")
        return
    if notation.unit:
        table.notes.append(f"{subject} is read in {notation.unit}.")
        marked[parsed] = np.abs(in_unit(np.ones(len(parts)), parts.unit, notation.unit)) != 1
        advice = "beside several units, the bare numbers could be in either; give each its unit"
        table.refuse(cells, marked & has_bare, advice)
    else:
        marked[parsed] = parts.unit != ""
    table.count(cells, marked, "with another unit or a multiple, read on the column's own scale")
