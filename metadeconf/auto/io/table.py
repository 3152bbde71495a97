"""`Table`, which every reader returns, and the matching of column names."""

import dataclasses
import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from metadeconf.auto.io.text import as_text
from metadeconf.base.errors import InputError, require
from metadeconf.base.phrases import counted, listed

# The header is sought in this many first rows, since titles may stand above it. It is a judgement.
MOST_TITLE_ROWS = 50


@dataclasses.dataclass(eq=False)
class Table:
    """The cells of a file or frame, with notes on how they were read.

    Attributes:
        name: What messages call the table, such as its path.
        frame: The cells as the source gave them. The index numbers rows as the user sees them.
        notes: What was left out, filled in or assumed, in words.
        decimal: The decimal mark, "point" or "comma", if the user stated it.
        date_format: The format of the dates, if the user stated it.
        usual_decimal: The decimal mark to expect of this kind of file, where no cell settles it.
        folder: For a folder of images, where the paths in the column "file" start.
        shown: The conventions that were detected in this table, such as "day first", "decimal
            comma" or "encoding cp1250".
        habits: The conventions that were `shown` by the table that the model was fitted on. They
            settle ambiguous cells in this one.
        missing: The values that the user declared as missing, each alone or as COLUMN=VALUE.
        marks: A cache of the decimal marks that the columns show, or None until they are needed.
        uncomputed: For a column that has formulas with no stored value, the first such row.
        left_out: The columns that were meant as inputs, and cannot serve as such.
        doubts: The reasons why scores on this table may be too good, in words.
        molecules: A cache of RDKit's results, by column and by whether it was standardised.
    """

    name: str
    frame: pd.DataFrame
    notes: list[str] = dataclasses.field(default_factory=list)
    decimal: str | None = None
    date_format: str | None = None
    usual_decimal: str | None = "point"
    folder: Path | None = None
    shown: set[str] = dataclasses.field(default_factory=set)
    habits: Collection[str] = ()
    missing: Sequence[str] | None = None
    marks: set[str | None] | None = None
    uncomputed: dict[str, int] = dataclasses.field(default_factory=dict)
    left_out: list[str] = dataclasses.field(default_factory=list)
    doubts: list[str] = dataclasses.field(default_factory=list)
    molecules: dict[tuple[str, bool], Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        require(len(self.frame.columns), f"{self.name} has no columns; give a table with a header.")
        for column, count in Counter(self.frame.columns).items():
            require(count == 1, f"{self.name} has {count} columns named {column!r}; keep one.")
        self._by_key = defaultdict(list)
        for column in self.frame.columns:
            self._by_key[header_key(column)].append(column)
        self.shown |= {f"exact {key}" for key, found in self._by_key.items() if len(found) > 1}

    def __len__(self) -> int:
        return len(self.frame)

    def has(self, name: str) -> bool:
        """Tells whether a column has this name, ignoring letter case and spaces."""
        return bool(self._matching(name))

    def column(self, name: str) -> str:
        """Returns the header of the column with this name, ignoring letter case and spaces."""
        found = self._matching(name)
        if not found:
            known = listed(self.frame.columns)
            raise InputError(f"{self.name} has no column {name!r}; its columns are {known}.")
        require(len(found) == 1, f"{name!r} could be any of {listed(found)} in {self.name}.")
        return found[0]

    def cells(self, name: str) -> pd.Series:
        """Returns a column's cells. Refuses a column with formulas that were never computed."""
        cells = self.frame[self.column(name)]
        if cells.name in self.uncomputed:
            advice = "its formulas have no stored values; save the file from a spreadsheet program"
            wrong = cells.index == self.uncomputed[str(cells.name)]
            self.refuse(cells, wrong, f"{advice}, or leave the column out with --ignore")
        return cells

    def quiet(self) -> "Table":
        """Returns a copy that shares the cells, and whose new notes and conventions stay apart."""
        return dataclasses.replace(self, notes=[], shown=set(self.shown))

    def add(self, columns: pd.DataFrame) -> None:
        """Appends columns to the table, in place."""
        self.frame = pd.concat([self.frame, columns], axis=1)
        self.__post_init__()

    def refuse(self, cells: pd.Series, wrong: Any, advice: str) -> None:
        """Raises an `InputError` that names the first cell marked `wrong`, if there is one."""
        if np.any(wrong):
            raise InputError(f"{self.name}, {self._first(cells, wrong)}: {advice}.")

    def count(self, cells: pd.Series | None, marked: Any, what: str) -> None:
        """Adds a note on how many rows are `marked`, and where the first is, if there are any.

        With `cells`, the note also quotes that row's cell.
        """
        if count := int(np.count_nonzero(marked)):
            first = self._first(cells, marked)
            self.notes.append(f"{self.name}: {counted(count, 'row')} {what}; first at {first}.")

    def _matching(self, name: str) -> list[str]:
        """Returns the headers that match a name: exactly if one does, or else by `header_key`.

        Where the fitted table had both t and T, only an exact match counts.
        """
        if name in self.frame or f"exact {header_key(name)}" in self.habits:
            return [name] * (name in self.frame)
        return self._by_key.get(header_key(name), [])

    def _first(self, cells: pd.Series | None, marked: Any) -> str:
        """Describes the first marked cell for a message, or without `cells` its row."""
        place = int(np.argmax(marked))
        if cells is None:
            return f"row {self.frame.index[place]}"
        value = cells.iloc[place]
        shown = "" if pd.isna(value) is True else str(value)[:60]
        return f"row {cells.index[place]}, column {cells.name!r}, {shown!r}"


@functools.lru_cache(maxsize=4096)
def header_key(name: str) -> str:
    """Normalises a column's name, so that "Site ID" and "site_id" compare equal."""
    words = re.split(r"[\s_\u200b\ufeff]+", unicodedata.normalize("NFKC", name).casefold())
    return "_".join(filter(None, words))


def header_fit(cells: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """Scores a row as a header: how many `wanted` names it has, and how many distinct names."""
    keys = set(filter(None, map(header_key, cells)))
    return len(keys & set(map(header_key, wanted))), len(keys)


def under_header(name: str, cells: pd.DataFrame, header: Sequence[str], notes: list[str]) -> Table:
    """Builds a `Table` from a header and the cells under it.

    Empty rows and repeats of the header are left out. A column without a header is named as pandas
    would, or left out if it is empty too.
    """
    empty, repeats = np.ones((2, len(cells)), bool)
    columns = {}
    for place, (title, (_, column)) in enumerate(zip(header, cells.items(), strict=True)):
        if empty.any():
            empty[empty] = as_text(column[empty]) == ""
        if repeats.any():
            repeats[repeats] = as_text(column[repeats]).str.strip("\ufeff") == title.strip()
        if title.strip() or (as_text(column) != "").any():
            columns[place] = title if title.strip() else f"Unnamed: {place}"
    frame = cells.iloc[:, list(columns)].set_axis(list(columns.values()), axis=1)
    table = Table(name, frame[~skipped] if (skipped := empty | repeats).any() else frame, notes)
    table.count(frame.iloc[:, 0], repeats, "repeating the header, skipped")
    return table
