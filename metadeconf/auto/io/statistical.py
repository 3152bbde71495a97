"""Reads Stata, SPSS and SAS files, with their value labels and without their missing codes."""

from pathlib import Path
from typing import Any

import pandas as pd

from metadeconf.auto.io.limits import check_limit, check_size
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text

# Each ending, and pyreadstat's function for it.
READERS = {"dta": "read_dta", "sav": "read_sav", "zsav": "read_sav", "por": "read_por"}
READERS |= {"sas7bdat": "read_sas7bdat", "xpt": "read_xport"}


def read_statistical(path: Path, encoding: str | None) -> Table:
    """Reads a Stata, SPSS or SAS file, after checking its size against the limits."""
    import pyreadstat  # Slow to import.

    ending = path.suffix[1:].lower()
    options: dict[str, Any] = {"encoding": encoding} if encoding and ending != "por" else {}
    read = getattr(pyreadstat, READERS[ending])
    try:
        metadata = read(path, metadataonly=True, **options)[1]
        rows = metadata.number_rows or 0
        check_size(str(path), rows, metadata.number_columns)
        widths = metadata.variable_storage_width.values()
        check_limit(f"Unpacked, {path}", "bytes", rows * sum(widths))
        frame, metadata = read(path, **options)
        labels = metadata.variable_value_labels
        for catalog in _catalogs(path) if ending == "sas7bdat" else ():
            formats = pyreadstat.read_sas7bcat(catalog, **options)[1].value_labels
            named = metadata.variable_to_label.items()
            labels = {column: formats[name] for column, name in named if name in formats} | labels
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from error
    for column, column_labels in labels.items():
        frame[column] = _labelled(
            frame[column], column_labels, metadata.variable_measure.get(column)
        )
    return Table(str(path), frame.set_axis(range(1, len(frame) + 1)))


def _catalogs(path: Path) -> list[Path]:
    """Returns the catalog files beside a SAS data file, in which SAS keeps the value labels."""
    beside = (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat"))
    return [catalog for catalog in beside if catalog.exists()]


def _labelled(cells: pd.Series, labels: dict[Any, str], measure: str | None) -> pd.Series:
    """Replaces a column's codes by their labels, as categories, if every value has a label.

    A measurement with a few labelled values, such as the ends of a scale, stays numeric.
    """
    if not cells.dropna().isin(labels).all():
        return cells
    names = pd.Series(
        {value: labels[value] for value in sorted(cells.dropna().unique())}, dtype=str
    )
    # Two values stay apart even if they have one label.
    names = names.mask(names.duplicated(keep=False), names + " " + as_text(names.index.to_series()))
    return cells.map(names).astype(
        pd.CategoricalDtype(names.tolist(), ordered=measure == "ordinal")
    )
