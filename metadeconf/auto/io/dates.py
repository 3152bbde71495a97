"""Finds the cells that are dates or durations, and has pandas read them."""

import functools
import re

import babel.dates
import numpy as np
import pandas as pd

from metadeconf.auto.io.numbers import Numbers
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, flags, has_no_value

_LANGUAGES = ("sv", "da", "pl", "tr", "ru", "nl", "pt", "it", "es", "fr", "de", "en")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_YEAR_LAST = r"^(?:[A-Za-z]{3,9},? )?(\d\d?)([-/.])(\d\d?)[-/.] ?(?:\d{4}|\d\d)(?:[T, ]|$)"
# pandas would also make a date of "3", "May" and "1-2-3".
_DATE = (
    rf"(?i){_YEAR_LAST}|^(?:\w+,? )?\d{{4}}(?:[-/.]\d\d?[-/.]\d|-(?:0\d|1[012])(?: |$)|\d{{4}}T)"
    rf"|{_MONTH}.*\d{{4}}|\d.?{_MONTH}.?\d\d"
)
_MONTHS, _SAMPLED_ROWS = 12, 1000
# A spreadsheet counts days from 1899, and shows that count in a cell that has lost its format.
_SERIAL, _SERIAL_1970 = r"[2-6]\d{4}(?:\.\d+)?", 25569


def holds_dates(cells: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(cells):
        return False
    filled = cells[flags(cells.notna() & (cells != ""))]
    text = as_text(filled.iloc[:: len(filled) // _SAMPLED_ROWS + 1])
    if _matches(text, r"^(?:-?\d*[.,]?\d*|\D*)$").all():  # Wide tables need a quick answer.
        return False
    text = _in_english(text[~has_no_value(text)])
    return bool(np.isfinite(_days(text[_matches(text, _DATE)], False)).sum() > len(text) / 2)


def as_days(table: Table, cells: pd.Series) -> Numbers:
    """Days since 1970, in UTC where a zone is given."""
    codes, distinct = pd.factorize(as_text(cells))
    text = _in_english(pd.Series(distinct))
    late = _matches(text, _YEAR_LAST)
    parts = text[late].astype(object).str.extract(_YEAR_LAST)
    first, second = (parts[place].to_numpy(int) for place in (0, 2))
    day_first, month_first = (first > _MONTHS).any(), (second > _MONTHS).any()
    # Nobody who writes dots puts the month first.
    day_first |= late.any() and not month_first and bool((parts[1] == ".").all())
    if day_first != month_first:
        table.shown.add("day first" if day_first else "month first")
    elif not day_first:
        day_first, month_first = (f"{unit} first" in table.habits for unit in ("day", "month"))
    unsure = late.copy()
    unsure[late] = (first != second) & (day_first == month_first)
    advice = "either the day or the month could come first; write dates as 2024-01-31"
    table.refuse(cells, unsure[codes], advice)
    days = text.where(text.str.fullmatch(_SERIAL)).astype(float).to_numpy() - _SERIAL_1970
    for some, flip in ((late, day_first), (~late & _matches(text, _DATE), False)):
        days[some] = _days(text[some], bool(flip))
    return Numbers(days[codes], (np.isnan(days) & ~has_no_value(text))[codes])


def _matches(text: pd.Series, pattern: str) -> np.ndarray:
    return flags(text.str.count(pattern) > 0)


def _days(text: pd.Series, day_first: bool) -> np.ndarray:
    times = pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    return ((times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)


def _in_english(text: pd.Series) -> pd.Series:
    """Respells other languages' months, quarters, and the dates of Stata, SAS and East Asia."""
    for pattern, respelled in {
        r"^(\d{4})[年년] ?(\d+)[月월] ?(\d+)[日일]": r"\1-\2-\3",
        r"^(\d{4})[- ]?[Qq]([1-4])$": lambda found: f"{found[1]}-{3 * int(found[2]) - 2:02}",
        r"^(\d{4})[Mm](\d\d?)$": r"\1-\2-01",
        r"(\d{4}):(\d\d:)": r"\1 \2",
        r"(?: de )?([A-Za-zÀ-я]{3,})\.?(?: de )?": lambda found: (
            f" {_months().get(found[1].lower(), found[1])} "
        ),
    }.items():
        some = _matches(text, pattern)
        text = text.mask(
            some, text[some].map(functools.partial(re.compile(pattern).sub, respelled))
        )
    return text.str.replace(" ?(,?) +", r"\1 ", regex=True).str.strip()


@functools.cache
def _months() -> dict[str, str]:
    return {
        name.lower().rstrip("."): babel.dates.get_month_names("abbreviated", locale="en")[month]
        for language in _LANGUAGES
        for width in ("wide", "abbreviated")
        for month, name in babel.dates.get_month_names(width, locale=language).items()
    }
