"""Expands a column with a list of numbers in each cell, such as an embedding, into columns."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from metadeconf.auto.io.limits import check_size
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text, distinct_text
from metadeconf.base.errors import InputError

# Matches a list or an array as pandas writes it into a CSV file.
_WRITTEN_LIST = r"\[\s*[-+\d.]+(?:[eE][-+]?\d+)?(?:[\s,]+(?:[-+\d.eE]+|nan))+\s*\]"


def holds_lists(cells: pd.Series) -> bool:
    """Tells whether a column's cells are lists, or text such as "[0.1, 0.2, 0.3]"."""
    if (
        cells.dtype.kind == "O"
        and not pd.api.types.is_string_dtype(cells)
        and any(map(pd.api.types.is_list_like, cells))
    ):
        return True
    if not pd.api.types.is_string_dtype(cells.dtype):
        return False
    text = as_text(cells.head(100))
    if not any(cell.startswith("[") for cell in distinct_text(text)[1]):
        return False
    text = text[text != ""]
    # A few different pairs are more likely bands, such as [0, 10].
    return bool(
        text.str.fullmatch(_WRITTEN_LIST).all()
        and (text.nunique() > 10 or text.str.count(r"\d[\s,]").min() > 1)
    )


def spread_lists(table: Table, name: str, length: int | None = None) -> list[str]:
    """Adds a column to `table` for each list entry, NAME_0, NAME_1, ..., and returns their names.

    All lists must have the given `length`, which is by default the commonest one.
    """
    cells = table.cells(name)
    try:
        lists = _as_lists(cells).cast(pa.large_list(pa.float64()))
    except (pa.ArrowException, TypeError) as error:
        raise InputError(
            f"The column {name!r} of {table.name} holds something other than lists of numbers; "
            "leave it out with --ignore, or give each entry a column of its own."
        ) from error
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    width = length or int(np.bincount(lengths[lengths > 0], minlength=2)[1:].argmax() + 1)
    advice = f"every list must have {width} entries, unless --ignore names the column in fit"
    table.refuse(cells, (lengths > 0) & (lengths != width), advice)
    check_size(table.name, len(table), table.frame.shape[1] - 1 + width)
    values = np.full((len(cells), width), np.nan)
    values[lengths > 0] = pc.list_flatten(lists).to_numpy().reshape(-1, width)
    entries = pd.DataFrame(values, table.frame.index).add_prefix(f"{name}_")
    table.add(entries)
    return entries.columns.tolist()


def _as_lists(cells: pd.Series) -> pa.ChunkedArray:
    """Converts cells that are lists, or lists written as text, to an Arrow array of lists."""
    if any(map(pd.api.types.is_list_like, cells)):
        return pa.chunked_array([pa.array(cells, from_pandas=True)])
    text = as_text(cells).str.strip("[] \r\n")
    return pa.chunked_array(
        [pa.array(text.mask(text == "").str.split(r"[\s,]+", regex=True), from_pandas=True)]
    )
