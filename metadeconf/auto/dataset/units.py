"""Splits cells such as "<3 mg" or "0:02:12" into parts, and converts units and durations."""

import contextlib
import functools
import re
import unicodedata
from typing import Any

import babel.numbers
import numpy as np
import pandas as pd

from metadeconf.auto.io.numbers import CURRENCIES
from metadeconf.auto.io.text import as_text, flags

SECONDS = "s"
_AMOUNT = (
    r"^(?P<bound>[<>]=?|[≤≥~≈])? ?(?:(?P<currency>[A-Z]{3}(?= )|R\$) ?)?"
    rf"(?P<number>[-+−(]?[{CURRENCIES}]?(?:[\d.,'’ ]*\d)(?:[eE][+-]?\d+)?(?: ?[%{CURRENCIES}])?\)?)"
    r"(?P<more>\+)?(?P<gap> ?)(?P<unit>(?:[°‰/′″\"']|[^\W\d_])"
    r"(?:[^\s\d]|\^-?\d){0,14}(?: [^\s\d]{1,8})?[23]?)?$"
)
_TIME_UNIT = r"[\d.]+ ?(?:d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?) ?"
_DURATION = (
    r"-?(?:\d+ days?,? )?\d+(?::[0-5]\d){1,2}(?:[.,]\d+)?(?: ?[AaPp][Mm])?"
    rf"|PT?\d[\dTDHMS.]*[DHMS]|(?:{_TIME_UNIT}){{2,}}"
)
_PLAIN_UNIT = r"[°/]?[^\W\d]+(?:\^-?\d)?(?:[/ ][^\W\d]+(?:\^-?\d)?)*"
# Suffixes for thousands, millions and billions.
_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "mn": 1e6, "B": 1e9, "bn": 1e9}
# Pint would take these for grains, coulombs and farads.
_EVERYDAY = {"gr": "g", "C": "°C", "F": "°F"}
# The sign that each compass letter gives to a latitude and to a longitude.
_COMPASS = {"°N": {"N": 1, "S": -1, "": 1}, "°E": {"E": 1, "W": -1, "": 1}}
# If a smaller share of the cells converts to one unit, they may be names. It is a rule of thumb.
_SHARED_UNIT = 0.9


def parts_of(cells: pd.Series) -> pd.DataFrame:
    """Parses cells such as "<3 mg" into a frame, with a row for each cell.

    Its columns are the normalised `text`, the `number` and the `unit` as strings; the `multiple`
    that the unit may stand for, or NaN; whether the unit is `spaced` from the number; whether the
    cell is `bounded`, a `duration`, or an `amount` of any kind; and a bound's `side`, as in
    `Amounts.sides`.
    """
    codes, distinct = pd.factorize(as_text(cells))
    # Superscripts get a caret first, since normalising would turn 10² into 102.
    raised = (re.sub("[⁰¹²³⁴-⁹⁻]+", r"^\g<0>", cell) for cell in distinct)
    text = pd.Series([unicodedata.normalize("NFKC", cell) for cell in raised], dtype=object)
    found = text.str.replace("^−", "^-").str.extract(_AMOUNT).fillna("")
    duration = flags(text.str.fullmatch(_DURATION))
    amount = ~duration & flags(found.currency.isin({"", "R$", *babel.numbers.list_currencies()}))
    columns = {
        "text": text,
        "number": found.number.where(amount, ""),
        "unit": (found.currency + found.unit).where(amount, ""),
        "multiple": (found.gap + found.unit).where(amount).map(_MULTIPLES).astype(float),
        "spaced": flags(found.gap + found.currency != ""),
        "bounded": flags(found.bound + found.more != ""),
        "side": found.bound.str[:1]
        .map({"<": -1, "≤": -1, ">": 1, "≥": 1})
        .fillna(found.more.str.len()),
        "duration": duration,
        "amount": duration | (amount & flags(found.number != "")),
    }
    return pd.DataFrame(columns).iloc[codes].reset_index(drop=True)


def seconds_of(text: pd.Series, hours_first: bool) -> np.ndarray:
    """Turns durations into seconds. `hours_first` says whether 8:30 is 8:30:00, and not 0:08:30."""
    codes, distinct = pd.factorize(text)
    spans = pd.Series(distinct, dtype=object)
    times_of_day = spans.where(spans.str.contains("[AaPp][Mm]$"))
    clock = pd.to_datetime(times_of_day, format="mixed", errors="coerce")
    for pattern, respelled in {
        r"(?<=\d),(?=\d)": ".",
        r"(hr|min|sec)s\b": r"\1",
        r"^(-?)(\d+:\d\d)(\.\d+)?$": r"\1\2:00" if hours_first else r"\g<1>0:\2\3",
    }.items():
        spans = spans.str.replace(pattern, respelled, regex=True)
    read = pd.to_timedelta(spans.where(clock.isna()), errors="coerce").dt.total_seconds()
    return read.fillna((clock - clock.dt.normalize()).dt.total_seconds()).to_numpy(float)[codes]


def common_unit(parts: pd.DataFrame) -> str | None:
    """Returns the commonest unit of some amounts, or None if they look like names such as 12A."""
    counts = parts.unit.value_counts()
    letters = set(counts.index.str.strip("° "))
    for unit, signs in _COMPASS.items():
        # A lone S or W is siemens or watts, and 5E and 5W may be names.
        is_angle = len(letters) > 1 or counts.index.str.contains("°").all()
        if (
            letters <= set(signs)
            and any(letters)
            and is_angle
            and parts.text.str.contains("[°.]").all()
        ):
            return unit
    commonest = counts.index[0]
    fitting = np.isfinite(in_unit(np.ones(len(counts)), counts.index.to_series(), commonest))
    is_shared = counts[fitting].sum() >= _SHARED_UNIT * counts.sum()
    return commonest if is_shared or parts.spaced.all() else None


def in_unit(numbers: np.ndarray, units: pd.Series, wanted: str) -> np.ndarray:
    """Converts numbers from their `units` to the `wanted` one, with NaN where that is impossible.

    Units that differ only in case or a plural are the same unit. If both spellings are real and
    different units, as mW and MW are, the result is NaN.
    """

    def change(unit: str) -> tuple[float, float]:
        if wanted in _COMPASS and unit.strip("° ") in _COMPASS[wanted]:
            return _COMPASS[wanted][unit.strip("° ")], 0
        factor, offset = conversion(unit, wanted)
        if not spelled_alike(unit, wanted) or factor == 1:
            return factor, offset
        return (1 if np.isnan(factor) else np.nan), 0

    codes, distinct = pd.factorize(units)
    factors, offsets = np.array(list(map(change, distinct)))[codes].T
    return numbers * factors + offsets


def spelled_alike(unit: str, other: str) -> bool:
    """Tells whether two units differ at most in letter case, a plural s or a final dot."""
    return unit.lower().rstrip("s.") == other.lower().rstrip("s.") != ""


@functools.lru_cache(maxsize=1024)
def conversion(unit: str, wanted: str) -> tuple[float, float]:
    """Returns the factor and the offset that convert `unit` to the `wanted` one.

    The factor is NaN if there is no conversion. An empty `unit` is taken as the wanted one.
    """
    unit, wanted = (_EVERYDAY.get(name, name) for name in (unit, wanted))
    if unit in ("", wanted):
        return 1, 0
    # Pint evaluates the expressions that it parses, so it gets only names and small powers.
    if all(re.fullmatch(_PLAIN_UNIT, name) for name in (unit, wanted)):
        with contextlib.suppress(Exception):  # Its parser raises many kinds of error.
            at_zero, at_one = _registry().Quantity(np.array([0.0, 1.0]), unit).to(wanted).magnitude
            return at_one - at_zero, at_zero
    return np.nan, 0


@functools.cache
def _registry() -> Any:
    """Returns Pint's unit registry, which is built on first use."""
    import pint  # Slow to import, and only a column that mixes units needs it.

    return pint.UnitRegistry()
