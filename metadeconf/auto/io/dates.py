"""Detects and parses dates. pandas reads most, and dateparser those in other languages."""

import re

import numpy as np
import pandas as pd

from metadeconf.auto.io.numbers import Numbers
from metadeconf.auto.io.table import Table, header_key
from metadeconf.auto.io.text import as_text, flags, has_no_value, matches

# This entry of `Table.habits` marks a stored fit that left two-digit years to pandas, which never
# reads such a year as the first part of a date.
PANDAS_YEARS = "years as in pandas"
_THREE_NUMBERS = r"^(?:[A-Za-z]{3,9},? )?(\d\d?)([-/.])(\d\d?)[-/.] ?(\d{4}|\d\d)(?:[T, ]|$)"
_YEAR_FIRST = r"^(?:\w+,? )?\d{4}(?:[-/.]\d\d?[-/.]\d|[-/](?:0\d|1[012])$|\d{4}T|[年년])"
_QUARTER, _MONTH = r"^(?:\d{4}[- ]?[Qq][1-4]|[Qq][1-4][- /]\d{4})$", r"[A-Za-zÀ-я]{3,}\.?"
_MONTH_AND_YEAR = r"^(0?[1-9]|1[012])[-/.]((?:19|20)\d\d)$"
# Only text that matches this is parsed, since the libraries would also make a date of "3",
# "May" and "1-2-3".
_DATE = "|".join([_THREE_NUMBERS, _YEAR_FIRST, _QUARTER, _MONTH_AND_YEAR])
_DATE += rf"|{_MONTH}.*[12]\d{{3}}|\d.?{_MONTH}.?\d\d"
_LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl", "sv", "pl", "ru", "tr", "zh", "ja", "ko"]
# About this many cells are parsed to confirm that a column holds dates. It is a rule of thumb.
_SAMPLED_ROWS = 25
# A date further from 1970, about 800 years, is not read: 9999-12-31 is a code for no date.
_MOST_DAYS = 300_000
# A spreadsheet counts days from 1899, and shows that count in a cell that has lost its format.
_SERIAL = r"^[2-6]\d{4}(?:\.\d+)?$"
_SERIAL_1970 = 25569  # That count on 1970-01-01.
_COMPACT = r"^(?:19|20)\d\d[01]\d[0-3]\d$"  # As in 20240131.
# Under a header like these, serial and compact numbers are taken as dates.
_DATE_HEADER = r"(?:.*[\W_])?(?:(?:start|end|birth)?date|datum|fecha)(?:[\W_].*)?|day|when"
# Two-digit years are read as 1950 to 2049.
_YEAR_2050 = 29_220  # Days from 1970 to 2050.
_CENTURY = 36_525  # Days in 100 years.
# Dates within this many days of both ends suggest that the cut is wrong. It is a rule of thumb.
_NEAR_THE_CUT = 15 * 365


def holds_dates(table: Table, cells: pd.Series) -> bool:
    """Tells whether most of a column's filled cells are dates, judging by a sample.

    Bare numbers count only if they fit the user's date format, or if the header suggests a date.
    """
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
    """Parses a column of dates as days since 1970, in UTC where a time zone is given.

    It refuses dates whose order of day, month and year, or whose century, is ambiguous.
    """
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
    """Returns the cells as text, restoring the last zero of a month and year such as 10.2020.

    A program that takes such a date for a number drops that zero.
    """
    if pd.api.types.is_float_dtype(cells) and cells.dropna().between(1.19, 12.21).all():
        text = as_text(cells)
        return text.mask(matches(text, r"\.\d{3}$"), text + "0")
    return as_text(cells)


def _what_comes_first(table: Table, text: pd.Series) -> tuple[str, np.ndarray]:
    """Infers whether dates such as 03/04/05 start with the "day", the "month" or the "year".

    Returns that word, and a mask of the dates that stay ambiguous. If the column allows several
    orders, that of the fitted table decides. If it allows only one, that is recorded in
    `table.shown`.
    """
    if text.empty:
        return "month", np.zeros(0, bool)
    parts = text.astype(object).str.extract(_THREE_NUMBERS)
    first, second, third = (parts[place].to_numpy(int) for place in (0, 2, 3))
    readings = {"day": (third, second, first), "month": (third, first, second)}
    if (parts[[0, 3]].map(len) == 2).all(axis=None) and PANDAS_YEARS not in table.habits:
        readings["year"] = (first, second, third)
    possible = [
        name
        for name, (_, month, day) in readings.items()
        if ((month <= 12) & (day <= 31) & (day * month > 0)).all()
    ]
    if "day" in possible and (parts[1] == ".").all():  # Nobody who writes dots starts with a month.
        possible = [name for name in possible if name != "month"]
    if len(possible) == 1:
        table.shown.add(f"{possible[0]} first")
    remaining = (
        [name for name in possible if f"{name} first" in table.habits] or possible or readings
    )
    dates = np.array([readings[name] for name in remaining])
    return next(iter(remaining)), (dates != dates[0]).any((0, 1))


def _in_format(table: Table, text: pd.Series) -> np.ndarray:
    """Parses text in the user's date format as days since 1970, with NaN where it does not fit.

    A bare number must fit in full, or pandas would make a date of the price 211846.
    """
    times = pd.to_datetime(text, format=table.date_format, utc=True, errors="coerce")
    is_whole = ~matches(text, r"^\d+\.?\d*$") | flags(times.dt.strftime(table.date_format) == text)
    return np.where(is_whole, _since_1970(times), np.nan)


def _are_seasons(text: pd.Series) -> bool:
    """Tells whether all cells are pairs of successive years, such as 2006/07."""
    if not matches(text, r"^\d{4}[-/]\d\d$").all():
        return False
    return bool(((text.str[2:4].astype(int) + 1) % 100 == text.str[5:].astype(int)).all())


def _days(text: pd.Series, first: str = "month") -> np.ndarray:
    """Parses dates in any format as days since 1970, with NaN for text that is not a date.

    `first` says which part leads in an all-numeric date: "day", "month" or "year".
    """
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
    """Converts timestamps to fractional days since 1970."""
    return (times.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
