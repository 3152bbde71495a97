"""How a column writes its amounts: with a unit, as durations or bounds, or with codes for none."""

import contextlib
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import babel.numbers
import numpy as np
import pandas as pd

from metadeconf.auto.dataset.missing import (
    MANY_VALUES,
    declared_missing,
    missing_codes,
    note_doubtful_codes,
    real_range,
)
from metadeconf.auto.dataset.names import TRUTHS
from metadeconf.auto.io.numbers import CURRENCIES, Numbers, as_numbers
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, flags

_AMOUNT = re.compile(
    rf"(?P<bound>[<>]=?|[≤≥~≈])? ?(?:(?P<currency>[A-Z]{{3}}|R\$) ?)?"
    rf"(?P<number>[-+−(]?[{CURRENCIES}]?(?:[\d.,'’ ]*\d)(?:[eE][+-]?\d+)?(?: ?[%{CURRENCIES}])?\)?)"
    r"(?P<more>\+)? ?(?P<unit>(?:[°‰/′″\"']|[^\W\d_])"
    r"(?:[^\s\d]|\^-?\d){0,14}(?: [^\s\d]{1,8})?[23]?)?"
)
_TIME_UNIT = r"[\d.]+ ?(?:d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?) ?"
_DURATION = (
    r"-?(?:\d+ days?,? )?\d+(?::[0-5]\d){1,2}(?:[.,]\d+)?(?: ?[AaPp][Mm])?"
    rf"|PT?\d[\dTDHMS.]*[DHMS]|(?:{_TIME_UNIT}){{2,}}"
)
_PLAIN_UNIT = r"[°/]?[^\W\d]+(?:\^-?\d)?(?:[/ ][^\W\d]+(?:\^-?\d)?)*"
_MULTIPLES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "mn": 1e6, "B": 1e9, "bn": 1e9}
_SECONDS, _HOUR = "s", 3600
# Fewer cells than this that share a unit suggest names, such as 12A and 12B.
_SHARED_UNIT = 0.9


class Amounts(NamedTuple):
    """As `Numbers`. A cell that is `bounded`, such as <3, has the bound as its value."""

    values: np.ndarray
    words: np.ndarray
    bounded: np.ndarray


@dataclasses.dataclass(frozen=True)
class Notation:
    """A model keeps this for each column, so that new tables are read as the fitted one was.

    Attributes:
        unit: That of the values, which may be "". With None, only bare numbers are read.
        hours_first: Whether 8:30 is 8:30:00, and not 0:08:30.
        known_range: That of the real values in training.
        codes: Those for no value in training, or None if no number is to be taken for a code.
    """

    unit: str | None = None
    hours_first: bool = False
    known_range: Sequence[float] = ()
    codes: Sequence[float] | None = None

    def read(self, table: Table, cells: pd.Series) -> Amounts:
        amounts = self._amounts(table, cells, _bare_numbers(table, cells))
        if self.codes is None or table.missing == []:
            return amounts
        codes = [*self.codes, *missing_codes(amounts.values, self.known_range)]
        return _without_codes(table, cells, amounts, codes)

    def _amounts(self, table: Table, cells: pd.Series, bare: Numbers) -> Amounts:
        bounded = np.zeros(len(cells), bool)
        if self.unit is None or not bare.words.any():
            return Amounts(*bare, bounded)
        values, words = bare.values.copy(), bare.words
        parts = _parts(cells[words])
        digits = as_text(cells).mask(words, "")  # The bare numbers may show the decimal mark.
        digits[words] = parts.number.to_numpy()
        numbers = as_numbers(table, digits).values[words]
        codes, units = pd.factorize(parts.unit)
        factors, offsets = np.array([_conversion(unit, self.unit) for unit in units])[codes].T
        read = numbers * factors + offsets
        if self.unit == "" and len(self.known_range):
            read = np.where(np.isnan(read), self._if_usual(numbers, parts.unit), read)
        if parts.duration.any():
            seconds = _seconds(parts.text[parts.duration], self.hours_first)
            read[parts.duration] = seconds * _conversion(_SECONDS, self.unit)[0]
        if list(self.known_range) == [0, 1]:
            truths = parts.text.str.lower().map(TRUTHS).to_numpy(float, na_value=np.nan)
            read = np.where(np.isnan(read), truths, read)
        values[words], bounded[words] = read, parts.bounded & ~np.isnan(read)
        return Amounts(values, words & np.isnan(values), bounded)

    def _if_usual(self, numbers: np.ndarray, units: pd.Series) -> np.ndarray:
        """Where training had bare numbers, one unit is taken as theirs if the sizes agree."""
        low, high = self.known_range
        near = (numbers >= low - (high - low) / 2) & (numbers <= high + (high - low) / 2)
        return np.where(near & (units[near].nunique() == 1), numbers, np.nan)


def with_notation(kind: type, stored: dict[str, Any]) -> Any:
    """Rebuilds a stored column or target that has a notation."""
    return kind(**stored | {"notation": Notation(**stored.get("notation", {}))})


def infer_notation(table: Table, cells: pd.Series) -> tuple[Notation, Amounts] | None:
    """The notation and the amounts, or None if the column holds names, text or dates.

    It adds notes to the table only in the first case.
    """
    bare = _bare_numbers(table, cells)
    known_range = real_range(bare.values)
    notation: Notation | None = Notation("", known_range=known_range)
    if notation and bare.words.any():
        count, words = np.count_nonzero(~np.isnan(bare.values)), as_text(cells[bare.words])
        # Looking for units in a long column of names, dates or prose would be slow.
        hopeful = count or _parts(words[:: len(words) // 1000 + 1]).amount.any()
        notation = _with_unit(notation, _parts(words), count) if hopeful else None
    if notation is None:
        return None
    amounts = notation._amounts(table, cells, bare)
    if not _are_amounts(cells, bare, amounts):
        return None
    if notation.unit:
        table.notes.append(f"{table.name}: {cells.name!r} is read {_in_words(notation, cells)}.")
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


def _without_codes(
    table: Table, cells: pd.Series, amounts: Amounts, codes: Sequence[float]
) -> Amounts:
    coded = np.isin(amounts.values, codes)
    what = "with a code for no value, taken as missing (give --missing= if it is real)"
    table.count(cells, coded, what)
    return amounts._replace(values=np.where(coded, np.nan, amounts.values)) if codes else amounts


def _are_amounts(cells: pd.Series, bare: Numbers, amounts: Amounts) -> bool:
    """Most cells are, or there are many different ones beside a few words, such as "ND"."""
    read = ~np.isnan(amounts.values)
    if not bare.words.any():
        return bool(read.any())
    if as_text(cells[read | amounts.words]).nunique() <= MANY_VALUES:
        # A few different cells with a bound or a word among them are bands, such as "<18".
        clean = not (amounts.bounded.any() or amounts.words.any())
        return clean or (bare.prevail and not amounts.bounded.any())
    different = len(pd.unique(amounts.values[read]))
    measured = different > max(cells[amounts.words].nunique(), MANY_VALUES)
    return measured or read.sum() > amounts.words.sum()


def _with_unit(notation: Notation, parts: pd.DataFrame, bare: int) -> Notation | None:
    """`parts` are of the cells that are no bare numbers. None if their units cannot be one."""
    units = parts.unit[parts.unit != ""].value_counts()
    if parts.duration.sum() > bare:
        clocks = parts.text[parts.duration]
        long, short = (clocks[clocks.str.count(":") == count] for count in (2, 1))
        hours = len(long) and np.median(_seconds(long, False)) >= _HOUR
        hours_first = hours and not (_seconds(short, True) > 24 * _HOUR).any()
        return dataclasses.replace(notation, unit=_SECONDS, hours_first=bool(hours_first))
    multiples = set(units.index) <= set(_MULTIPLES) and (bare or list(units.index) != ["K"])
    if units.sum() <= bare or (multiples and (bare or len(units) > 1 or "k" in units)):
        return notation
    fitting = units[[np.isfinite(_conversion(unit, units.index[0])[0]) for unit in units.index]]
    if fitting.sum() < _SHARED_UNIT * units.sum():
        return None
    return dataclasses.replace(notation, unit=units.index[0])


def _in_words(notation: Notation, cells: pd.Series) -> str:
    colons = as_text(cells).str.count(":")
    if notation.unit != _SECONDS or not (colons == 1).any():
        return "in seconds" if notation.unit == _SECONDS else f"in {notation.unit}"
    if notation.hours_first:
        return "in seconds, with 1:30 as an hour and a half"
    doubt = "" if (colons == 2).any() else " (or in minutes, if that is an hour and a half)"
    return f"in seconds, with 1:30 as 90{doubt}"


def _parts(cells: pd.Series) -> pd.DataFrame:
    """For each cell: its `text`, `number` and `unit`, and whether it is `bounded`, a `duration`, or
    an `amount` of any kind."""
    codes, distinct = pd.factorize(as_text(cells))
    # Normalising would make 102 of 10².
    raised = (re.sub("[⁰¹²³⁴-⁹⁻]+", r"^\g<0>", some) for some in distinct)
    text = pd.Series([unicodedata.normalize("NFKC", some) for some in raised], dtype=object)
    found = text.str.replace("^−", "^-").str.extract(rf"^(?:{_AMOUNT.pattern})$").fillna("")
    duration = flags(text.str.fullmatch(_DURATION))
    amount = ~duration & flags(found.currency.isin({"", "R$", *babel.numbers.list_currencies()}))
    columns = {
        "text": text,
        "number": found.number.where(amount, ""),
        "unit": (found.currency + found.unit).where(amount, ""),
        "bounded": flags(found.bound + found.more != ""),
        "duration": duration,
        "amount": duration | (amount & flags(found.number != "")),
    }
    return pd.DataFrame(columns).iloc[codes].reset_index(drop=True)


def _seconds(text: pd.Series, hours_first: bool) -> np.ndarray:
    codes, distinct = pd.factorize(text)
    spans = pd.Series(distinct, dtype=object)
    clock = pd.to_datetime(
        spans.where(spans.str.contains("[AaPp][Mm]$")), format="mixed", errors="coerce"
    )
    for pattern, respelled in {
        r"(?<=\d),(?=\d)": ".",
        r"(hr|min|sec)s\b": r"\1",
        r"^(-?)(\d+:\d\d)(\.\d+)?$": r"\1\2:00" if hours_first else r"\g<1>0:\2\3",
    }.items():
        spans = spans.str.replace(pattern, respelled, regex=True)
    read = pd.to_timedelta(spans.where(clock.isna()), errors="coerce").dt.total_seconds()
    return read.fillna((clock - clock.dt.normalize()).dt.total_seconds()).to_numpy(float)[codes]


@functools.lru_cache(maxsize=1024)
def _conversion(unit: str, wanted: str) -> tuple[float, float]:
    """The factor, or NaN, and the offset from `unit` to the `wanted` one. No unit is that one."""
    if unit in ("", wanted):
        return 1, 0
    if unit in _MULTIPLES and wanted in _MULTIPLES:
        return _MULTIPLES[unit] / _MULTIPLES[wanted], 0
    # Pint works out what it parses, so it gets names and small powers alone.
    if wanted and all(re.fullmatch(_PLAIN_UNIT, some) for some in (unit, wanted)):
        with contextlib.suppress(Exception):  # Its parser raises many kinds of error.
            zero, one = _unit_registry().Quantity(np.array([0.0, 1.0]), unit).to(wanted).magnitude
            return one - zero, zero
    return (1, 0) if unit.lower().rstrip("s.") == wanted.lower().rstrip("s.") != "" else (np.nan, 0)


@functools.cache
def _unit_registry() -> Any:
    import pint  # Slow to import, and only a column that mixes units needs it.

    return pint.UnitRegistry()
