"""A table from any source, which knows where its cells came from and what was done to them."""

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

from metadeconf.errors import InputError, require

MOST_TITLE_ROWS = 50
_LISTED = 12


@dataclasses.dataclass(eq=False)
class Table:
    """
    Attributes:
        frame: The cells as the source gave them. The index numbers rows as the user sees them.
        notes: What was left out, filled in or assumed, in words.
        decimal: The decimal mark, "point" or "comma", if the user stated it.
        usual_decimal: The one to expect of this kind of file, where no cell settles it.
        folder: For a folder of images, where the paths in the column "file" start.
        shown: The ways of writing that its cells have shown, such as "day first".
        habits: Those of the table that a model was fitted on, for cells that leave a doubt.
    """

    name: str
    frame: pd.DataFrame
    notes: list[str] = dataclasses.field(default_factory=list)
    decimal: str | None = None
    usual_decimal: str | None = "point"
    folder: Path | None = None
    shown: set[str] = dataclasses.field(default_factory=set)
    habits: Collection[str] = ()

    def __post_init__(self) -> None:
        require(len(self.frame.columns), f"{self.name} has no columns; give a table with a header.")
        for column, count in Counter(self.frame.columns).items():
            require(count == 1, f"{self.name} has {count} columns named {column!r}; keep one.")

    def __len__(self) -> int:
        return len(self.frame)

    def has(self, name: str) -> bool:
        return header_key(name) in self._by_key

    def cells(self, name: str) -> pd.Series:
        """A column, whatever the letter case and spaces of its header."""
        if name in self.frame:
            return self.frame[name]
        found = self._by_key.get(header_key(name), [])
        require(
            found,
            f"{self.name} has no column {name!r}; its columns are {listed(self.frame.columns)}.",
        )
        require(len(found) == 1, f"{name!r} could be any of {listed(found)} in {self.name}.")
        return self.frame[found[0]]

    def refuse(self, cells: pd.Series, wrong: Any, advice: str) -> None:
        """Fails at the first cell that is marked `wrong`."""
        if np.any(wrong):
            raise InputError(f"{self.name}, {self._first(cells, wrong)}: {advice}.")

    def count(self, cells: pd.Series, marked: Any, what: str) -> None:
        """Notes how many cells are `marked`."""
        if count := int(np.count_nonzero(marked)):
            first = self._first(cells, marked)
            self.notes.append(f"{self.name}: {counted(count, 'row')} {what}; first at {first}.")

    def _first(self, cells: pd.Series, marked: Any) -> str:
        place = int(np.argmax(marked))
        value = cells.iloc[place]
        shown = "" if pd.isna(value) else str(value)[:60]
        return f"row {cells.index[place]}, column {cells.name!r}, {shown!r}"

    @functools.cached_property
    def _by_key(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in self.frame.columns:
            found[header_key(name)].append(name)
        return dict(found)


def header_key(name: str) -> str:
    words = re.split(r"[\s_\u200b\ufeff]+", unicodedata.normalize("NFKC", name).casefold())
    return "_".join(filter(None, words))


def header_fit(cells: Sequence[str], wanted: Collection[str]) -> tuple[int, bool]:
    """Ranks the rows that could be the header. A title names fewer columns, or has one cell."""
    keys = set(filter(None, map(header_key, cells)))
    return len(keys & set(map(header_key, wanted))), len(keys) > 1


def with_header(columns: Sequence[pd.Series], header: Sequence[str], rows: Any) -> pd.DataFrame:
    """A column without a header is named as pandas would, or left out if it is empty too."""
    kept = [
        column.rename(name if name.strip() else f"Unnamed: {place}")
        for place, (name, column) in enumerate(zip(header, columns, strict=True))
        if name.strip() or (column.notna() & (column != "")).any()
    ]
    return pd.concat(kept, axis=1).set_axis(rows) if kept else pd.DataFrame()


def listed(names: Collection[Any]) -> str:
    shown = ", ".join(repr(str(name)) for name in list(names)[:_LISTED])
    return shown + (f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
