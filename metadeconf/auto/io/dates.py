"""Finds the cells that are dates. pandas reads them, and dateparser those of other languages."""

import re

import numpy as np
import pandas as pd

from metadeconf.auto.io.numbers import Numbers
from metadeconf.auto.io.table import Table, header_key
from metadeconf.auto.io.text import as_text, flags, has_no_value, matches

# The habit of a fit that left two-digit years to pandas, which never puts such a year first.
PANDAS_YEARS = "years as in pandas"
_THREE_NUMBERS = r"^(?:[A-Za-z]{3,9},? )?(\d\d?)([-/.])(\d\d?)[-/.] ?(\d{4}|\d\d)(?:[T, ]|$)"
_YEAR_FIRST = r"^(?:\w+,? )?\d{4}(?:[-/.]\d\d?[-/.]\d|[-/](?:0\d|1[012])$|\d{4}T|[年년])"
_QUARTER, _MONTH = r"^(?:\d{4}[- ]?[Qq][1-4]|[Qq][1-4][- /]\d{4})$", r"[A-Za-zÀ-я]{3,}\.?"
_MONTH_AND_YEAR = r"^(0?[1-9]|1[012])[-/.]((?:19|20)\d\d)$"
# The libraries would also make a date of "3", "May" and "1-2-3".
_DATE = "|".join([_THREE_NUMBERS, _YEAR_FIRST, _QUARTER, _MONTH_AND_YEAR])
_DATE += rf"|{_MONTH}.*[12]\d{{3}}|\d.?{_MONTH}.?\d\d"
_LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl", "sv", "pl", "ru", "tr", "zh", "ja", "ko"]
_SAMPLED_ROWS, _MOST_DAYS = 25, 300_000  # 9999-12-31 is a code for no date.
# A spreadsheet counts days from 1899, and shows that count in a cell that has lost its format.
_SERIAL, _SERIAL_1970 = r"^[2-6]\d{4}(?:\.\d+)?$", 25569
_COMPACT = r"^(?:19|20)\d\d[01]\d[0-3]\d$"
_DATE_HEADER = r"(?:.*[\W_])?(?:(?:start|end|birth)?date|datum|fecha)(?:[\W_].*)?|day|when"
# Two-digit years run from 1950 to 2049. Years this near to both ends suggest that the cut is wrong.
_YEAR_2050, _CENTURY, _NEAR_THE_CUT = 29_220, 36_525, 15 * 365


def holds_dates(table: Table, cells: pd.Series) -> bool:
    text = _as_text(cells.dropna().iloc[:: len(cells) // 10_000 + 1])
    text = text[~has_no_value(text)]
    if text.empty:
        return False
    if table.date_format and (fits := np.isfinite(_in_format(table, text))).mean() > 0.5:
        return bool(fits[matches(text, r"^[\d.]+$")].all())
    if (
        re.fullmatch(_DATE_HEADER, header_key(str(cells.name)))
        and matches(text, f"{_SERIAL}|{_COMPACT}").all()
    ):
        return True
    is_date = matches(text, _DATE)
    if is_date.mean() <= 0.5 or _are_seasons(text):
        return False
    sample = text[is_date].iloc[:: len(text) // _SAMPLED_ROWS + 1]
    return bool(np.isfinite(_days(sample)).mean() > 0.5)


def as_days(table: Table, cells: pd.Series) -> Numbers:
    """Returns the days since 1970, in UTC where a zone is given."""
    codes, distinct = pd.factorize(_as_text(cells))
    text = pd.Series(distinct)
    days = _in_format(table, text) if table.date_format else np.full(len(text), np.nan)
    stray = np.isnan(days) & matches(text, _THREE_NUMBERS) & np.isfinite(days).any()
    stray |= np.isnan(days) & matches(text, r"^\d{4}[-/.](?:1[3-9]|[23]\d)[-/.]\d")
    table.refuse(cells, stray[codes], "this date has its parts in another order; see --date-format")
    serials = np.isnan(days) & matches(text, _SERIAL)
    days[serials] = text[serials].astype(float) - _SERIAL_1970
    numbered = np.isnan(days) & matches(text, _THREE_NUMBERS)
    first, doubtful = _what_comes_first(table, text[numbered])
    advice = "this date has two readings; give --date-format, such as %d/%m/%y or %y-%m-%d"
    table.refuse(cells, np.isin(codes, np.flatnonzero(numbered)[doubtful]), advice)
    others = np.isnan(days) & ~numbered & matches(text, f"{_DATE}|{_COMPACT}")
    days[numbered], days[others] = _days(text[numbered], first), _days(text[others])
    if PANDAS_YEARS not in table.habits:
        short = ~matches(text, r"\b\d{4}|\d{4}\b")
        days = np.where(short & (days >= _YEAR_2050), days - _CENTURY, days)
        late = short & (days > _YEAR_2050 - _NEAR_THE_CUT)
        early = short & (days < _YEAR_2050 - _CENTURY + _NEAR_THE_CUT)
        advice = "the century of this year is in doubt; write years with four digits"
        table.refuse(cells, late[codes] & early.any(), advice)
    return Numbers(days[codes], (np.isnan(days) & ~has_no_value(text))[codes])


def _as_text(cells: pd.Series) -> pd.Series:
    """A program that takes 10.2020 for a number drops its last zero, which is put back."""
    if pd.api.types.is_float_dtype(cells) and cells.dropna().between(1.19, 12.21).all():
        text = as_text(cells)
        return text.mask(matches(text, r"\.\d{3}$"), text + "0")
    return as_text(cells)


def _what_comes_first(table: Table, text: pd.Series) -> tuple[str, np.ndarray]:
    """Returns "day", "month" or "year", and marks the dates whose reading is still in doubt."""
    if text.empty:
        return "month", np.zeros(0, bool)
    parts = text.astype(object).str.extract(_THREE_NUMBERS)
    one, two, three = (parts[place].to_numpy(int) for place in (0, 2, 3))
    readings = {"day": (three, two, one), "month": (three, one, two)}
    if (parts[[0, 3]].map(len) == 2).all(axis=None) and PANDAS_YEARS not in table.habits:
        readings["year"] = (one, two, three)
    possible = [
        name
        for name, (_, month, day) in readings.items()
        if ((month <= 12) & (day <= 31) & (day * month > 0)).all()
    ]
    if "day" in possible and (parts[1] == ".").all():  # Nobody who writes dots starts with a month.
        possible = [name for name in possible if name != "month"]
    if len(possible) == 1:
        table.shown.add(f"{possible[0]} first")
    left = [name for name in possible if f"{name} first" in table.habits] or possible or readings
    dates = np.array([readings[name] for name in left])
    return next(iter(left)), (dates != dates[0]).any((0, 1))


def _in_format(table: Table, text: pd.Series) -> np.ndarray:
    """A bare number must fit in full, or pandas would make a date of the price 211846."""
    times = pd.to_datetime(text, format=table.date_format, utc=True, errors="coerce")
    is_whole = ~matches(text, r"^\d+\.?\d*$") | flags(times.dt.strftime(table.date_format) == text)
    return np.where(is_whole, _since_1970(times), np.nan)


def _are_seasons(text: pd.Series) -> bool:
    """Tells whether all cells are pairs of years, such as 2006/07."""
    if not matches(text, r"^\d{4}[-/]\d\d$").all():
        return False
    return bool(((text.str[2:4].astype(int) + 1) % 100 == text.str[5:].astype(int)).all())


def _days(text: pd.Series, first: str = "month") -> np.ndarray:
    text = text.str.replace(r"([A-Za-z]\d+):(\d\d:\d\d:)", r"\1 \2", regex=True)  # As SAS writes.
    text = text.str.replace(r"^(\d{4}-\d\d-\d\d)/.*", r"\1", regex=True)  # A period's start.
    text = text.str.replace(_MONTH_AND_YEAR, r"\2-\1-01", regex=True)
    quarters = matches(text, _QUARTER)
    spelled = text[quarters].str.replace(r"^([Qq].).(\d+)$|^(\d+)[- ]", r"\2\3\1", regex=True)
    text[quarters] = pd.PeriodIndex(spelled, freq="Q").start_time.strftime("%Y-%m-%d")
    order = {"dayfirst": first == "day", "yearfirst": first == "year"}
    days = _since_1970(pd.to_datetime(text, format="mixed", utc=True, errors="coerce", **order))
    for place in np.flatnonzero(np.isnan(days) & ~matches(text, _THREE_NUMBERS)):
        import dateparser  # Slow to import.

        strict = {"STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
        time = dateparser.parse(text.iloc[place], languages=_LANGUAGES, settings=strict)
        days[place] = pd.Timestamp(time).timestamp() / 86_400 if time else np.nan
    return np.where(np.abs(days) < _MOST_DAYS, days, np.nan)


def _since_1970(times: pd.Series) -> np.ndarray:
    return (times.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
