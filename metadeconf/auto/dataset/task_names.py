"""Reads which task each row belongs to, from one column or from several."""

import re

import numpy as np
import pandas as pd

from metadeconf.auto.dataset.names import (
    as_codes,
    filled_down,
    joined_list,
    named_columns,
    places_among,
    read_names,
    renamed,
    written_once,
)
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, distinct_text, flags
from metadeconf.base.errors import require
from metadeconf.base.phrases import listed

_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+[1-3]\d")


def read_tasks(table: Table, task: str) -> tuple[np.ndarray, list[str]]:
    """Returns each row's task as a place among the sorted names, or -1; and those names."""
    parts = _parts(table, named_columns(task, table.has))
    _count_unnamed(table, parts, "with no task, not used")
    return as_codes(_joined(parts))


def in_real_tasks(owners: np.ndarray) -> np.ndarray:
    """A row that is alone in its task is never used.

    It may be a footnote, or hold the units.
    """
    several = (owners >= 0) & (np.bincount(owners + 1)[owners + 1] > 1)
    return several if several.any() else owners >= 0


def read_groups(table: Table, group: str, task: str) -> np.ndarray:
    """An empty cell has no group, unless the tasks too are named once, above their rows."""
    outermost = table.cells(named_columns(task, table.has)[0])
    parts = _parts(table, named_columns(group, table.has), written_once(outermost))
    _count_unnamed(table, parts, "with no group, which link their task to no other")
    return as_codes(_joined(parts).str.lower())[0]


def match_tasks(
    task: str | None, known: Table, asked: Table
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns each support row's task and each query row's, as places among the names, which come
    last.

    One of the tables may lack a task column, if the other has one value in it.
    """
    columns = named_columns(task, lambda name: known.has(name) or asked.has(name)) if task else []
    support, query = (_parts(table, list(filter(table.has, columns))) for table in (known, asked))
    for column in columns:
        if column in support and column in query:
            query[column] = _respelled(asked, query[column], support[column])
        elif column in support or column in query:
            own, other, table = (
                (support, query, asked) if column in support else (query, support, known)
            )
            names = own[column].unique().tolist()
            require(
                len(names) <= 1,
                f"There are several tasks, {listed(names)}, and {table.name} has no column "
                f"{column!r} to say which its rows belong to; add it.",
            )
            own[column] = other[column] = next(filter(None, names), "the new task")
    if support.columns.empty:
        return np.zeros(len(known), int), np.zeros(len(asked), int), ["the new task"]
    _count_unnamed(known, support, "with no task, not used")
    texts = [_joined(parts[support.columns]) for parts in (support, query)]
    codes, names = pd.factorize(pd.concat(texts))
    owners = np.where(texts[0] == "", -1, codes[: len(known)])
    return owners, codes[len(known) :], names.tolist()


def _parts(table: Table, columns: list[str], may_fill: bool = True) -> pd.DataFrame:
    parts: dict[str, pd.Series] = {}
    for name in columns:
        cells = table.cells(name)
        text = as_text(cells)
        distinct = distinct_text(text)[1]
        if not pd.api.types.is_numeric_dtype(cells) and any(map(_ROUNDED_ID.fullmatch, distinct)):
            advice = "a spreadsheet has rounded this id; save the column as text, with all digits"
            table.refuse(cells, flags(text.str.fullmatch(_ROUNDED_ID.pattern)), advice)
        fill = may_fill and "" in distinct and written_once(cells, [*parts.values()])
        parts[name] = read_names(table, filled_down(table, cells, bool(fill)), ids=True)
    return pd.DataFrame({name: some.array for name, some in parts.items()}, range(len(table)))


def _joined(parts: pd.DataFrame) -> pd.Series:
    """A row that lacks one of its task's names has no task."""
    if parts.shape[1] == 1:
        return parts.iloc[:, 0]
    codes, distinct = pd.MultiIndex.from_frame(parts).factorize()
    names = pd.array([joined_list(some) * all(some) for some in distinct], "string[pyarrow]")
    return pd.Series(names.take(codes))


def _count_unnamed(table: Table, parts: pd.DataFrame, what: str) -> None:
    for name in filter(table.has, parts):
        table.count(table.cells(name), (parts[name] == "").to_numpy(bool), what)


def _respelled(asked: Table, query: pd.Series, support: pd.Series) -> pd.Series:
    """Gives a query's task the spelling of the support set's, as when 001 was saved as 1."""
    asking, supported = (set(distinct_text(own)[1]) for own in (query, support))
    strays, spare = sorted(asking - supported), sorted(supported - asking)
    places = places_among(strays, spare)
    pairs = {name: spare[place] for name, place in zip(strays, places, strict=True) if place >= 0}
    if pairs:
        asked.notes.append(
            f"{asked.name}: the tasks {listed(pairs)} are taken as the support set's "
            f"{listed(pairs.values())}."
        )
    return renamed(query, lambda name: pairs.get(name, name))
