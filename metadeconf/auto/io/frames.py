"""Reads frames of pandas, polars and Arrow, and returns results in the kind that was given."""

from collections.abc import Collection
from typing import Any

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa

from metadeconf.auto.io.limits import check_size
from metadeconf.auto.io.table import Table, header_key
from metadeconf.base.errors import InputError, require

# Whole numbers would become floats beside a missing one, and long ids would lose digits.
_NULLABLE = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
_NULLABLE |= {pa.bool_(): pd.BooleanDtype()}
is_frame = narwhals.dependencies.is_into_dataframe


def as_pandas(frame: Any) -> pd.DataFrame:
    """Converts a polars or Arrow frame to pandas, keeping long integers and ordered categories."""
    if isinstance(frame, pd.DataFrame):
        return frame
    try:
        wrapped = narwhals.from_native(frame, eager_only=True)
        columns = wrapped.to_arrow()
        columns = columns.cast(pa.schema(map(_with_signed_codes, columns.schema)))
        # pandas' metadata would turn stored columns into an index, and hide them.
        converted = columns.to_pandas(ignore_metadata=True, types_mapper=_NULLABLE.get)
    except (narwhals.exceptions.NarwhalsError, pa.ArrowException) as error:
        raise InputError(f"Cannot read the frame ({error}); rename or cast that column.") from error
    for name, kind in wrapped.schema.items():
        if kind == narwhals.Enum:  # Older polars does not tell Arrow that it is in order.
            converted[name] = converted[name].cat.as_ordered()
    return converted.drop(columns="__index_level_0__", errors="ignore")


def _with_signed_codes(field: pa.Field) -> pa.Field:
    """Gives a categorical field signed codes.

    polars uses unsigned codes, which older Arrow cannot convert to pandas.
    """
    if not pa.types.is_dictionary(field.type):
        return field
    return field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))


def ordered_levels(cells: Any) -> list[Any]:
    """Returns the levels of a column of ordered categories, and none for any other."""
    if narwhals.dependencies.is_into_series(cells) and not isinstance(cells, pd.Series):
        cells = as_pandas(narwhals.from_native(cells, series_only=True).to_frame()).iloc[:, 0]
    kind = getattr(cells, "dtype", None)
    return list(kind.categories) if getattr(kind, "ordered", False) else []  # type: ignore[union-attr]


def read_frame(given: Any, role: str, wanted: Collection[str]) -> Table:
    """Wraps a frame as a `Table`, which messages call `role`.

    A level of the index becomes a column if it is `wanted` and no column has its name.
    """
    check_size(role, *given.shape)
    frame = as_pandas(given)
    require(
        frame.columns.nlevels == 1,
        f"{role} has {frame.columns.nlevels} levels of column names; flatten them, as in "
        "frame.columns = ['_'.join(filter(None, names)) for names in frame.columns].",
    )
    frame = frame.set_axis(list(map(str, frame.columns)), axis=1)
    lacking = set(map(header_key, wanted)) - set(map(header_key, frame.columns))
    levels = [name for name in frame.index.names if name and header_key(str(name)) in lacking]
    return Table(
        role, frame.assign(**{str(name): frame.index.get_level_values(name) for name in levels})
    )


def rows_of(frame: Any, places: np.ndarray) -> Any:
    """Returns a frame of the same kind, with the rows at these places."""
    if isinstance(frame, pd.DataFrame):
        return frame.iloc[places]
    return narwhals.from_native(frame, eager_only=True)[places.tolist()].to_native()


def with_columns(frame: Any, added: pd.DataFrame) -> Any:
    """Returns a frame of the same kind, with the `added` columns after its own."""
    if isinstance(frame, pd.DataFrame):
        return pd.concat([frame, added], axis=1)
    wrapped = narwhals.from_native(frame, eager_only=True)
    columns = pa.Table.from_pandas(added, preserve_index=False)
    wrapped_added = narwhals.from_arrow(columns, backend=wrapped.implementation)
    return narwhals.concat([wrapped, wrapped_added], how="horizontal").to_native()
