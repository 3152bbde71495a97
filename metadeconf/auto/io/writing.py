"""Writes a table in the format that its name ends in. No cell becomes a formula."""

import functools
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from metadeconf.auto.io.text import as_cell
from metadeconf.base.errors import InputError, require
from metadeconf.base.files import replacing

# A spreadsheet runs text that starts with =, +, - or @, unless it is a lone sign or a plain number.
_FORMULA = r"\s*[=+\-@]\s*\S"
_NUMBER = r"\s*[+-][\d., ']+(?:[eE][+-]?\d+)?%?\s*"


def writer_for(path: Path) -> Callable[[pd.DataFrame], None]:
    """Returns a function that writes a frame to `path`, in the format that its ending names.

    An unknown format is refused at once, before the work of making the frame.
    """
    endings = [ending for ending in _WRITERS if path.name.lower().endswith(ending)]
    require(endings, f"Cannot tell a format from {path}; end its name in {', '.join(_WRITERS)}.")

    def write(frame: pd.DataFrame) -> None:
        try:
            with replacing(path) as draft:
                _WRITERS[endings[0]](frame, draft)
        except OSError as error:
            raise InputError(f"Cannot write {path} ({error}); choose another --out.") from error

    return write


def keeps_types(path: Path) -> bool:
    """Tells whether the path's format stores the types of cells, which text formats do not."""
    return path.suffix.lower() in (".xlsx", ".parquet")


def _write_text(frame: pd.DataFrame, path: Path, separator: str) -> None:
    """Writes CSV or TSV, with formulas escaped in the header and in the cells."""
    header = _escape_formulas(frame.columns.to_series()).tolist()
    inert = pd.DataFrame({name: _escape_formulas(cells) for name, cells in frame.items()})
    inert.to_csv(path, sep=separator, header=header, index=False)


def _escape_formulas(cells: pd.Series) -> pd.Series:
    """Puts an apostrophe before any text that a spreadsheet would run as a formula."""
    if pd.api.types.is_numeric_dtype(cells) or pd.api.types.is_datetime64_any_dtype(cells):
        return cells
    text = (cells.map(as_cell) if cells.dtype == object else cells).astype("string").fillna("")
    return text.mask(text.str.match(_FORMULA) & ~text.str.fullmatch(_NUMBER), "'" + text)


def _write_parquet(frame: pd.DataFrame, path: Path) -> None:
    """Writes Parquet, with any column of mixed types as text."""
    # A Parquet column has one type, and a sheet's column may have several.
    mixed = [name for name, cells in frame.items() if "mixed" in pd.api.types.infer_dtype(cells)]
    frame.astype(dict.fromkeys(mixed, "string")).to_parquet(path, index=False)


def _write_xlsx(frame: pd.DataFrame, path: Path) -> None:
    """Writes an xlsx file, importing openpyxl only when it is needed."""
    from metadeconf.auto.io.workbooks import write_workbook  # Slow to import.

    write_workbook(frame, path)


_csv, _tsv = (functools.partial(_write_text, separator=separator) for separator in ",\t")
_WRITERS: dict[str, Callable[[pd.DataFrame, Path], None]] = {
    ".csv": _csv,
    ".tsv": _tsv,
    ".csv.gz": _csv,
    ".tsv.gz": _tsv,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
}
