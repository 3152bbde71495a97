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

# A long id that a spreadsheet has rounded to scientific notation, such as 1.23457E+15.
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+[1-3]\d")


def read_tasks(table: Table, task: str) -> tuple[np.ndarray, list[str]]:
    """Returns each row's task as an index in the sorted task names, or -1, and those names."""
    parts = _read_name_columns(table, named_columns(task, table.has))
    _count_unnamed(table, parts, "with no task, not used")
    return as_codes(_joined_names(parts))


def in_real_tasks(owners: np.ndarray) -> np.ndarray:
    """Marks the rows whose task has more than one row, or all rows with a task if none has.

    A row that is alone in its task is never trained on, and may be a footnote or a row of units.
    """
    several = (owners >= 0) & (np.bincount(owners + 1)[owners + 1] > 1)
    return several if several.any() else owners >= 0


def read_groups(table: Table, group: str, task: str) -> np.ndarray:
    """Returns each row's `--group` as a number, or -1 for none.

    An empty cell has no group. But if the tasks too are written only in their first row, it takes
    the group above it.
    """
    outermost = table.cells(named_columns(task, table.has)[0])
    parts = _read_name_columns(table, named_columns(group, table.has), written_once(outermost))
    _count_unnamed(table, parts, "with no group, which link their task to no other")
    return as_codes(_joined_names(parts).str.lower())[0]


def match_tasks(
    task: str | None, support_table: Table, query_table: Table
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Matches the tasks of a support table with those of a query table.

    It returns each support row's task or -1, each query row's task, and the task names that those
    index. One of the tables may lack a task column, if the other has a single value in it.
    """
    columns = (
        named_columns(task, lambda name: support_table.has(name) or query_table.has(name))
        if task
        else []
    )
    support, query = (
        _read_name_columns(table, list(filter(table.has, columns)))
        for table in (support_table, query_table)
    )
    for column in columns:
        if column in support and column in query:
            query[column] = _respelled(query_table, query[column], support[column])
        elif column in support or column in query:
            with_column, without_column, table = (
                (support, query, query_table)
                if column in support
                else (query, support, support_table)
            )
            names = with_column[column].unique().tolist()
            require(
                len(names) <= 1,
                f"There are several tasks, {listed(names)}, and {table.name} has no column "
                f"{column!r} to say which its rows belong to; add it, and repeat any row that "
                "is meant for several tasks.",
            )
            with_column[column] = without_column[column] = next(filter(None, names), "the new task")
    if support.columns.empty:
        return np.zeros(len(support_table), int), np.zeros(len(query_table), int), ["the new task"]
    _count_unnamed(support_table, support, "with no task, not used")
    texts = [_joined_names(parts[support.columns]) for parts in (support, query)]
    codes, names = pd.factorize(pd.concat(texts))
    owners = np.where(texts[0] == "", -1, codes[: len(support_table)])
    return owners, codes[len(support_table) :], names.tolist()


def _read_name_columns(table: Table, columns: list[str], may_fill: bool = True) -> pd.DataFrame:
    """Reads the columns that together name a task or a group, with "" for a missing name.

    It fills in names that are written only in their first row, and refuses rounded ids.
    """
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
    return pd.DataFrame({name: part.array for name, part in parts.items()}, range(len(table)))


def _joined_names(parts: pd.DataFrame) -> pd.Series:
    """Joins the columns of `parts` into one name for each row, which is "" if any is missing."""
    if parts.shape[1] == 1:
        return parts.iloc[:, 0]
    codes, distinct = pd.MultiIndex.from_frame(parts).factorize()
    names = pd.array(
        [joined_list(combination) * all(combination) for combination in distinct], "string[pyarrow]"
    )
    return pd.Series(names.take(codes))


def _count_unnamed(table: Table, parts: pd.DataFrame, what: str) -> None:
    """Notes the rows whose name is missing, for each column of `parts`."""
    for name in filter(table.has, parts):
        table.count(table.cells(name), (parts[name] == "").to_numpy(bool), what)


def _respelled(asked: Table, query: pd.Series, support: pd.Series) -> pd.Series:
    """Gives the query's tasks their spelling in the support set, as when 001 was saved as 1."""
    in_query, in_support = (set(distinct_text(names)[1]) for names in (query, support))
    query_only, support_only = sorted(in_query - in_support), sorted(in_support - in_query)
    places = places_among(query_only, support_only)
    pairs = {
        name: support_only[place]
        for name, place in zip(query_only, places, strict=True)
        if place >= 0
    }
    if pairs:
        asked.notes.append(
            f"{asked.name}: the tasks {listed(pairs)} are taken as the support set's "
            f"{listed(pairs.values())}."
        )
    return renamed(query, lambda name: pairs.get(name, name))
