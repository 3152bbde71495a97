"""Reads columns of names, such as tasks, classes and categories, and merges variant spellings."""

import csv
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from metadeconf.auto.dataset.missing import declared_missing
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, distinct_text, flags, has_no_value, series_like
from metadeconf.base.phrases import listed

# Maps the lower-case spellings of true and false to "1" and "0".
TRUTHS = dict.fromkeys(("1", "true", "t", "yes", "y", "wahr", "vrai", "ja"), "1")
TRUTHS |= dict.fromkeys(("0", "false", "f", "no", "n", "falsch", "faux", "nein"), "0")
# Spellings of true and false are merged only if a column keeps to one of these sets, since F and N,
# for example, may be different things.
_TRUTH_STYLES = [{"1", "0", "true", "false", "yes", "no"}, {"y", "n", "yes", "no"}]
_DITTO_MARKS = ['"', "''", "〃", "”"]
# Letter case is ignored from this length on. It may be all that sets CO apart from Co.
_LEAST_CASELESS = 3


def as_names(cells: pd.Series) -> pd.Series:
    """Reads cells as `as_text` does, but reads 7.0 as 7.

    pandas saves whole numbers in that way if their column has an empty cell.
    """
    return renamed(as_text(cells), _as_name)


def renamed(text: pd.Series, rename: Callable[[str], str]) -> pd.Series:
    """Applies a function to each distinct name."""
    codes, distinct = distinct_text(text)
    names = list(map(rename, distinct))
    return text if names == distinct else series_like(text, pa.array(names).take(codes))


def as_codes(text: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Returns each cell's index in the sorted distinct names, or -1 if empty, and those names."""
    codes, names = pd.factorize(text.mask(text == ""), sort=True)
    return codes, names.tolist()


def read_names(table: Table, cells: pd.Series, ids: bool = False) -> pd.Series:
    """Returns each cell's name in its commonest spelling, or "" for a missing value."""
    text = as_names(cells)
    codes, distinct = distinct_text(text)
    counts = np.bincount(codes[~unnamed(table, text, ids)], minlength=len(distinct))
    ranked = sorted(zip((-counts).tolist(), distinct, strict=True))
    spellings = _grouped([name for count, name in ranked if count], _spelling_key)
    if len({key.lower() for key in spellings}) < len(spellings):  # Case means something here.
        spellings = _grouped([name for group in spellings.values() for name in group], _tidied)
    if any({key.lower() for key in spellings if key} <= words for words in _TRUTH_STYLES):
        spellings = _grouped([name for group in spellings.values() for name in group], _truth_key)
    if varied := [name for group in spellings.values() if len(group) > 1 for name in group]:
        table.notes.append(
            f"{table.name}: in {cells.name!r}, different spellings are taken as one name: "
            f"{listed(varied)}."
        )
    commonest = {name: group[0] for group in spellings.values() for name in group}
    return renamed(text, lambda name: commonest.get(name, ""))


def unnamed(table: Table, text: pd.Series, ids: bool = False) -> np.ndarray:
    """Marks the cells that stand for a missing value.

    Such a mark is kept as a name if it resembles the other names, as "-" does beside "+", and as
    "NA" does beside "EU" in a column of `ids`.
    """
    codes, distinct = text.array.factorize()
    names = pd.Series(distinct, name=text.name, copy=False)
    marks, declared = has_no_value(names), declared_missing(table, names)
    if not marks.any():
        return declared[codes]
    marks &= flags(names != "")
    others = names[~marks & flags(names != "")]
    signs = flags(names.str.fullmatch("[-.?–—]+")) & (
        len(others) < 2 or others.str.fullmatch(r"[-+*/=<>!,;:]+").any()
    )
    initials = flags(names == "NA") & (ids and (others.empty or are_initials(others)))
    kept = marks & (signs | initials | (table.missing == []))
    table.count(text, (kept & ~declared)[codes], "taken as a name, unless --missing lists it")
    return ((marks & ~kept) | declared | flags(names == ""))[codes]


def are_initials(names: pd.Series) -> bool:
    """Tells whether most names are two-letter codes, among which NA may be Namibia."""
    return bool(len(names) and names.str.fullmatch("[A-Z][A-Za-z]").mean() > 0.5)


def has_meaningful_case(names: pd.Series) -> bool:
    """Tells whether any names from `read_names` differ only in letter case, as genotypes do."""
    distinct = pd.Series(names.unique())
    return bool(distinct.str.lower().nunique() < len(distinct))


def written_once(cells: pd.Series, outer: Sequence[pd.Series] = ()) -> bool:
    """Tells whether each name is written only in its first row, with empty cells below it.

    Spreadsheets with merged cells look like that. A name may recur under different names of the
    `outer` columns.
    """
    text = as_names(cells)
    named = flags(text != "")
    keys = pd.DataFrame({place: column.to_numpy() for place, column in enumerate([*outer, text])})
    return bool(0 < 2 * named.sum() <= len(text) and not keys[named].duplicated().any())


def filled_down(table: Table, cells: pd.Series, fill_empty: bool) -> pd.Series:
    """Replaces ditto marks, and empty cells if `fill_empty`, by the name in the row above."""
    text = as_names(cells)
    codes, distinct = distinct_text(text)
    carried = np.array([name in _DITTO_MARKS or (fill_empty and not name) for name in distinct])
    if not carried.any():
        return text
    carried = carried[codes]
    filled = text.mask(carried).ffill().fillna("")
    table.count(cells, carried & flags(filled != ""), "given the name that stands above")
    return filled


def places_among(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Returns each name's index in `known`, or -1.

    A name with no exact match may match the one known name that a spreadsheet could have rewritten
    in that way, as 1 matches 001 or True.
    """
    places = _places(known := tuple(known))
    if all(name in places for name in names):
        return np.array([places[name] for name in names], int)
    key, alike = _resaved_places(known)
    found = (places[name] if name in places else alike.get(key(name), -1) for name in names)
    return np.fromiter(found, int)


# A model looks names up among the same thousands of levels in every prediction.
@functools.lru_cache(maxsize=64)
def _places(known: tuple[str, ...]) -> dict[str, int]:
    """Maps each name to its index."""
    return {name: place for place, name in enumerate(known)}


@functools.lru_cache(maxsize=64)
def _resaved_places(known: tuple[str, ...]) -> tuple[Callable[[str], str], dict[str, int]]:
    """Returns a key function that survives re-saving, and the index of each name by its key.

    Names that share a key are left out, since a match would be ambiguous.
    """
    key = _truth_key if all(name.lower() in TRUTHS for name in known) else _loose_key
    places, groups = _places(known), _grouped(known, key).items()
    return key, {name_key: places[names[0]] for name_key, names in groups if len(names) == 1}


def note_lookalikes(table: Table, column: str, names: list[str]) -> None:
    """Notes the names that differ only in letter case, and are kept apart."""
    alike = pd.Series(names, dtype=str)[lambda series: series.str.lower().duplicated(keep=False)]
    if len(alike):
        table.notes.append(
            f"{table.name}: in {column!r}, names that differ only in letter case are kept "
            f"apart: {listed(sorted(alike, key=str.lower))}."
        )


def split_list(text: str) -> list[str]:
    """Splits a comma-separated list of names. Quotes protect a name that contains a comma."""
    names = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return [name.strip() for name in names if name.strip()]


def named_columns(text: str, is_column: Callable[[str], bool]) -> list[str]:
    """Splits an option's text into column names, unless the whole text is a column's name."""
    return [text] if is_column(text) else split_list(text) or [text]


def joined_list(names: Sequence[str]) -> str:
    """Joins names so that `split_list` recovers them. A single name stays as it is."""
    if len(names) == 1:
        return names[0]
    return ",".join(
        '"{}"'.format(name.replace('"', '""')) if re.search('[,"]', name) else name
        for name in names
    )


def _as_name(text: str) -> str:
    """Normalises a cell's Unicode, and drops the ".0" of a whole number."""
    is_whole = text.endswith(".0") and re.fullmatch(r"-?\d+\.0", text)
    return unicodedata.normalize("NFC", text[:-2] if is_whole else text)


def _grouped(names: Sequence[str], key: Callable[[str], str]) -> defaultdict[str, list[str]]:
    """Groups names by their key, and keeps their order within each group."""
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def _tidied(name: str) -> str:
    """Normalises a name's Unicode and spaces, and drops a final dot. Letter case is kept."""
    key = " ".join(unicodedata.normalize("NFKC", name).replace("\u200b", "").split())
    return key.removesuffix(".") or key


def _spelling_key(name: str) -> str:
    """Returns a key that is equal for names that differ only in spaces, a final dot or case.

    Case is kept in short names, and where it is irregular, as in an id.
    """
    key = _tidied(name)
    styles = (key.lower(), key.upper(), key.capitalize(), key.title())
    return key.lower() if len(key) >= _LEAST_CASELESS and key in styles else key


def _loose_key(name: str) -> str:
    """Returns a key that also ignores all case, padding zeros and a time of 00:00:00."""
    key = _spelling_key(name).lower().removesuffix(" 00:00:00")
    if number := re.fullmatch(r"\+?(-?)0*(\d+)(?:[.,](\d*?)0*)?", key):
        return "{}{}.{}".format(*number.groups(""))
    return key


def _truth_key(name: str) -> str:
    """Returns "1" or "0" for a spelling of true or false, and any other name unchanged."""
    return TRUTHS.get(_spelling_key(name).lower(), name)
