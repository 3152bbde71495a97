"""A choice of input columns, which several methods take as a setting."""

from collections.abc import Iterable

import numpy as np

from metadeconf.base.contexts import Layout
from metadeconf.base.errors import require, require_count

Columns = tuple[int, ...] | None


def as_columns(method: str, columns: Iterable[int] | int | None) -> Columns:
    """Checks the `columns` argument of `method`, and returns it as a tuple. None means all."""
    if columns is None:
        return None
    listed = tuple(columns) if isinstance(columns, Iterable) else (columns,)
    require(listed, f"{method} has no columns; list some, or leave `columns` out.")
    for column in listed:
        require_count(f"{method}: a column's index", column, least=0)
    return listed


def check_columns(method: str, columns: Columns, layout: Layout) -> None:
    """Raises an `InputError` if a chosen column is beyond the width of the inputs."""
    for column in columns or ():
        width = layout.input_shape(method)[-1]
        require(
            column < width,
            f"{method} column {column} is not in the input; use columns 0 to {width - 1}.",
        )


def check_flat_rows(method: str, layout: Layout) -> None:
    """Raises an `InputError` unless each row of the inputs is a flat vector, as in a table."""
    shape = layout.input_shape(method)
    require(
        len(shape) == 1,
        f"{method} acts on a table's columns, and these rows have shape {list(shape)}; "
        "choose another method, or flatten the rows.",
    )


def column_mask(columns: Columns, width: int) -> np.ndarray:
    """Marks the chosen columns, or all if none were chosen."""
    return np.ones(width, bool) if columns is None else np.isin(np.arange(width), columns)
