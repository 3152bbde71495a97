"""Reads cells as numbers, with either decimal mark."""

import functools
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import NO_VALUE, as_text, flags

_BLANKS = (*NO_VALUE, "none", "-", "--", "–", "—", "?", ".", "<na>")
_EXPONENT = r"(?:[eE][+-]?\d+)?"
_PLAIN = rf"[+-]?(?:\d+\.?\d*|\.\d+){_EXPONENT}"
_EITHER_WAY = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
# The decimal mark, and what may stand between thousands.
_MARKS = {"point": (".", ", '"), "comma": (",", ". '")}
_SAMPLED_ROWS = 1000
_COMMA = "decimal comma"


class Numbers(NamedTuple):
    """`values` are NaN where a cell is blank or holds a word."""

    values: np.ndarray
    words: np.ndarray

    @property
    def prevail(self) -> bool:
        return bool(np.count_nonzero(~np.isnan(self.values)) > np.count_nonzero(self.words))


def as_numbers(table: Table, cells: pd.Series) -> Numbers:
    if pd.api.types.is_numeric_dtype(cells):
        values = cells.to_numpy(float, na_value=np.nan)
        return Numbers(np.where(np.isinf(values), np.nan, values), np.isinf(values))
    stored = np.zeros(len(cells), bool)
    if cells.dtype == object:  # Real numbers among text have no decimal mark to read.
        stored = np.array([isinstance(cell, Real) for cell in cells], bool)
    text = as_text(cells).mask(stored, "")
    values = _parsed(table, cells, text)
    values[stored] = cells[stored].to_numpy(float)
    words = np.isinf(values)
    unread = np.isnan(values)
    words[unread] = ~flags(text[unread].str.lower().isin(_BLANKS))
    return Numbers(np.where(words, np.nan, values), words)


def _parsed(table: Table, cells: pd.Series, text: pd.Series) -> np.ndarray:
    plain = flags(text.str.fullmatch(_PLAIN))
    # Most columns end here, and a million rows would be slow to take through the rest.
    if (plain | flags(text == "")).all() and _settles_on_point(table, text[plain]):
        return _floats(text.where(plain))
    bare = _bare(text)
    readings = {mark: _reading(bare, mark) for mark in _MARKS}
    unsure = flags(bare.str.fullmatch(_EITHER_WAY))
    mark = table.decimal
    if mark is None and unsure.any():
        marks = _marks_shown(readings) or _marks_in(table)
        if not (marks or _COMMA in table.habits or bare[unsure].str.contains(",").any()):
            marks = {table.usual_decimal} - {None}
        table.refuse(
            cells,
            unsure & (len(marks) != 1),
            "the mark could be a decimal one, or separate thousands; give --decimal=point or "
            "--decimal=comma",
        )
        (mark,) = marks
    if mark == "comma" or (mark is None and _marks_shown(readings) == {"comma"}):
        table.shown.add(_COMMA)
    first = readings.pop(mark or "point")
    (other,) = readings.values()
    return np.where(np.isnan(first), other, first) / np.where(flags(text.str.endswith("%")), 100, 1)


def _settles_on_point(table: Table, plain: pd.Series) -> bool:
    if table.decimal:
        return table.decimal == "point"
    dotted = plain.head(_SAMPLED_ROWS)[lambda some: some.str.contains(".", regex=False)]
    if len(dotted):
        return not dotted.str.fullmatch(_EITHER_WAY).all()
    return not plain.str.contains(".", regex=False).any()


def _bare(text: pd.Series) -> pd.Series:
    """Without currency and percent signs, and with the usual minus, space and apostrophe."""
    for pattern, replacement in (
        ("[\u00a0\u202f\u2009]", " "),
        ("’", "'"),
        ("[−–]", "-"),
        (" ?[$€£¥] ?| ?%$", ""),
        (r"^\((.+)\)$", r"-\1"),
        (r"^(\d.*\d|\d)-$", r"-\1"),
    ):
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def _reading(text: pd.Series, mark: str) -> np.ndarray:
    decimal, between = _MARKS[mark]
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{between}]\d{{3}})+)"
    fits = text.str.fullmatch(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}")
    digits = text.where(fits).str.replace(f"[{between}]", "", regex=True)
    return _floats(digits.str.replace(decimal, "."))


def _floats(text: pd.Series) -> np.ndarray:
    return np.array(pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False))


def _marks_shown(readings: dict[str, np.ndarray]) -> set[str | None]:
    """The marks that some cell needs in order to be a number."""
    point, comma = (~np.isnan(readings[mark]) for mark in _MARKS)
    return {
        mark
        for mark, only in zip(_MARKS, (point > comma, comma > point), strict=True)
        if only.any()
    }


@functools.lru_cache(maxsize=1)
def _marks_in(table: Table) -> set[str | None]:
    """Those that the table's columns of numbers show in their first rows."""
    marks: set[str | None] = set()
    for _, cells in table.frame.head(_SAMPLED_ROWS).items():
        if pd.api.types.is_numeric_dtype(cells) or cells.dtype == object:
            continue
        bare = _bare(as_text(cells))
        readings = {mark: _reading(bare, mark) for mark in _MARKS}
        if np.isfinite(np.fmax(*readings.values())).sum() > (bare != "").sum() / 2:
            marks |= _marks_shown(readings)
    return marks
