"""Parses cells as numbers. Babel checks the grouping of digits, and Arrow converts them."""

import contextlib
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from babel.numbers import NumberFormatError, parse_decimal

from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, flags, has_no_value

CURRENCIES = "$€£¥₹₩₽₺₪฿"
# Each decimal mark, its mark between thousands, and the locales whose grouping it may have.
_MARKS = {"point": (".", ",", ("en", "en_IN")), "comma": (",", ".", ("de",))}
# In 1,234 or 1.234, the mark may be a decimal one or separate thousands.
_AMBIGUOUS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
# The first rows, which are searched for a cell that shows the decimal mark. It is a round limit.
_SAMPLED_ROWS = 1000
# These remove currency and percent signs, and give the usual minus, space and apostrophe. The last
# two read an accountant's (5) and 5- as -5.
_REPLACEMENTS = {"[\u00a0\u202f\u2009]": " ", "’": "'", "[−–]": "-", f" ?[{CURRENCIES}] ?| ?%$": ""}
_REPLACEMENTS |= {r"^\((.+)\)$": r"-\1", r"^(\d.*\d|\d)-$": r"-\1"}


class Numbers(NamedTuple):
    """A column parsed as numbers.

    Attributes:
        values: The numbers, with NaN where a cell is blank or holds a word.
        words: Marks the cells that hold neither a finite number nor a mark for a missing value.
    """

    values: np.ndarray
    words: np.ndarray

    @property
    def mostly_numbers(self) -> bool:
        """Tells whether more cells hold numbers than words."""
        return bool(np.count_nonzero(~np.isnan(self.values)) > np.count_nonzero(self.words))


def as_numbers(table: Table, cells: pd.Series) -> Numbers:
    """Parses a column as numbers, with either decimal mark, and with currency or percent signs."""
    if pd.api.types.is_numeric_dtype(cells):
        values = cells.to_numpy(float, na_value=np.nan)
        return Numbers(np.where(np.isinf(values), np.nan, values), np.isinf(values))
    text, stored = as_text(cells), np.zeros(len(cells), bool)
    if cells.dtype == object:  # Real numbers among text have no decimal mark to read.
        stored = np.array([isinstance(cell, Real) for cell in cells], bool)
        text = text.mask(stored, "")
    values = _parsed(table, cells, text)
    values[stored] = cells[stored].to_numpy(float)
    words, unread = np.isinf(values), np.isnan(values)
    words[unread] = ~has_no_value(text[unread]) & flags(text[unread] != "None")
    values[words] = np.nan
    return Numbers(values, words)


def _parsed(table: Table, cells: pd.Series, text: pd.Series) -> np.ndarray:
    """Parses text as floats with the column's decimal mark, with NaN for what is not a number.

    The mark is the user's, or else the one that this column shows, that other columns show, or that
    is usual for the kind of file. A cell such as 1,234 is refused if none of those settles it.
    """
    head = text.head(_SAMPLED_ROWS)
    evident = head[flags(head.str.contains(r"\d[.,]\d") & ~head.str.fullmatch(_AMBIGUOUS))]
    mark = table.decimal or (len(evident) and ("comma" if "," in evident.iloc[0] else "point"))
    # Most columns end here, and a million rows would be slow to take through the rest.
    if mark == "point" or not text.str.contains(".", regex=False).any():
        with contextlib.suppress(pa.ArrowInvalid):
            values = _floats(text.str.replace(",", ".") if mark == "comma" else text)
            table.shown |= {f"decimal {mark}"} if mark else set()
            return values
    codes, distinct = pd.factorize(text)
    bare = _without_symbols(pd.Series(distinct))
    readings, unsure = _readings(bare), flags(bare.str.fullmatch(_AMBIGUOUS))
    marks = {table.decimal} if table.decimal else _marks_shown(readings)
    if unsure.any():
        table.marks = _marks_in(table) if table.marks is None and not marks else table.marks
        marks = marks or table.marks or set()
        # In a column that also holds 850, the cell 1.234 may well mean 1234.
        thousands = bare[unsure].str.contains(",").any() or bare.str.fullmatch(r"\d{3}").any()
        habitual = "decimal point" in table.habits or not thousands
        if not marks and "decimal comma" not in table.habits and habitual:
            marks = {table.usual_decimal} - {None}
        advice = "the mark could be a decimal one, or separate thousands; give --decimal=point"
        table.refuse(cells, unsure[codes] & (len(marks) != 1), f"{advice} or --decimal=comma")
    table.shown |= {f"decimal {mark}" for mark in marks if len(marks) == 1}
    preferred, fallback = reversed(readings.values()) if marks == {"comma"} else readings.values()
    percent = flags(pd.Series(distinct).str.endswith("%"))
    return (np.where(np.isnan(preferred), fallback, preferred) / np.where(percent, 100, 1))[codes]


def _without_symbols(text: pd.Series) -> pd.Series:
    """Strips currency and percent signs, and normalises minus signs, spaces and apostrophes."""
    for pattern, replacement in _REPLACEMENTS.items():
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def _readings(text: pd.Series) -> dict[str, np.ndarray]:
    """Parses the text under each decimal mark, with NaN where a cell does not fit that mark.

    Babel is slow, so it is asked once for each pattern of digits.
    """
    patterns = text.str.extract(r"^[+-]?(?P<digits>[\d.,' ]*\d[.,]?)(?:[eE][+-]?\d+)?$").digits
    codes, distinct = pd.factorize(patterns.str.replace(r"\B0|[1-9]", "1", regex=True))
    readings = {}
    for mark, (decimal, between, locales) in _MARKS.items():
        grouped = [pattern.replace(" ", between).replace("'", between) for pattern in distinct]
        fits = [any(_fits(pattern, locale) for locale in locales) for pattern in grouped]
        digits = text.where(np.array([*fits, False])[codes], "").str.replace(
            f"[{between} ']", "", regex=True
        )
        readings[mark] = _floats(digits.str.replace(decimal, "."))
    return readings


def _fits(text: str, locale: str) -> bool:
    """Tells whether text is a number whose digits are grouped as `locale` requires."""
    with contextlib.suppress(NumberFormatError, ArithmeticError):
        return text.isascii() and parse_decimal(text, locale, strict=True) is not None
    return False


def _floats(text: pd.Series) -> np.ndarray:
    """Converts plain numerals to floats, and "" to NaN. Other text raises `ArrowInvalid`."""
    filled = text.mask(empty) if (empty := text == "").any() else text
    return np.array(pa.array(filled).cast(pa.float64()).to_numpy(False))


def _marks_shown(readings: dict[str, np.ndarray]) -> set[str | None]:
    """Returns the marks that some cell needs in order to be a number."""
    read = {mark: ~np.isnan(values) for mark, values in readings.items()}
    return {
        mark
        for mark, is_number in read.items()
        if (is_number & (read["point"] != read["comma"])).any()
    }


def _marks_in(table: Table) -> set[str | None]:
    """Finds the decimal marks that the table's columns of numbers show in their first rows."""
    marks: set[str | None] = set()
    for _, cells in table.frame.head(_SAMPLED_ROWS).items():
        if cells.dtype != object and pd.api.types.is_string_dtype(cells):
            readings = _readings(bare := _without_symbols(as_text(cells)))
            if np.isfinite(np.fmax(*readings.values())).sum() > (bare != "").sum() / 2:
                marks |= _marks_shown(readings)
    return marks
