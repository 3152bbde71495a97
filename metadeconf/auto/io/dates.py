"""Finds the cells that are dates. pandas reads them, and dateparser those of other languages."""

import numpy as np
import pandas as pd

from metadeconf.auto.io.numbers import Numbers
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, has_no_value, matches

_YEAR_LAST = r"^(?:[A-Za-z]{3,9},? )?(\d\d?)([-/.])(\d\d?)[-/.] ?(?:\d{4}|\d\d)(?:[T, ]|$)"
_YEAR_FIRST = r"^(?:\w+,? )?\d{4}(?:[-/.]\d\d?[-/.]\d|-(?:0\d|1[012])$|\d{4}T|[年년])"
_QUARTER, _MONTH = r"^\d{4}-?[Qq][1-4]$", r"[A-Za-zÀ-я]{3,}\.?"
# The libraries would also make a date of "3", "May" and "1-2-3".
_DATE = rf"{_YEAR_LAST}|{_YEAR_FIRST}|{_QUARTER}|{_MONTH}.*[12]\d{{3}}|\d.?{_MONTH}.?\d\d"
_LANGUAGES = ["en", "de", "fr", "es", "it", "pt", "nl", "sv", "pl", "ru", "tr", "zh", "ja", "ko"]
_MONTHS, _SAMPLED_ROWS, _MOST_DAYS = 12, 25, 300_000  # 9999-12-31 is a code for no date.
# A spreadsheet counts days from 1899, and shows that count in a cell that has lost its format.
_SERIAL, _SERIAL_1970 = r"^[2-6]\d{4}(?:\.\d+)?$", 25569


def holds_dates(cells: pd.Series) -> bool:
    text = as_text(cells.dropna().iloc[:: len(cells) // 10_000 + 1])
    text = text[~has_no_value(text)]
    if matches(text, _DATE).sum() <= len(text) / 2:
        return False
    sample = text[matches(text, _DATE)].iloc[:: len(text) // _SAMPLED_ROWS + 1]
    return bool(np.isfinite(_days(sample, False)).mean() > 0.5)


def as_days(table: Table, cells: pd.Series) -> Numbers:
    """Days since 1970, in UTC where a zone is given."""
    codes, distinct = pd.factorize(as_text(cells))
    late = matches(text := pd.Series(distinct), _YEAR_LAST)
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
    days = text.where(matches(text, _SERIAL)).astype(float).to_numpy() - _SERIAL_1970
    for some, flip in ((late, day_first), (~late & matches(text, _DATE), False)):
        days[some] = _days(text[some], bool(flip))
    return Numbers(days[codes], (np.isnan(days) & ~has_no_value(text))[codes])


def _days(text: pd.Series, day_first: bool) -> np.ndarray:
    text = text.str.replace(r"([A-Za-z]\d+):(\d\d:\d\d:)", r"\1 \2", regex=True)  # As SAS writes.
    text = text.str.replace(r"^(\d{4}-\d\d-\d\d)/.*", r"\1", regex=True)  # A period's start.
    quarters = matches(text, _QUARTER)
    text[quarters] = pd.PeriodIndex(text[quarters], freq="Q").start_time.strftime("%Y-%m-%d")
    times = pd.to_datetime(text, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    days = (times.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    for place in np.flatnonzero(np.isnan(days) & ~matches(text, _YEAR_LAST)):
        import dateparser  # Slow to import.

        strict = {"STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
        time = dateparser.parse(text.iloc[place], languages=_LANGUAGES, settings=strict)
        days[place] = pd.Timestamp(time).timestamp() / 86_400 if time else np.nan
    return np.where(np.abs(days) < _MOST_DAYS, days, np.nan)
