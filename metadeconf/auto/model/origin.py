"""Finds molecules' results in other tasks, which some models read as inputs.

A stored fit holds no training rows, so the results come from `--known` or from the training file.
"""

from pathlib import Path
from typing import NamedTuple

from metadeconf.auto.dataset.compounds import KnownResults
from metadeconf.auto.dataset.names import split_list
from metadeconf.auto.dataset.settings import NONE
from metadeconf.auto.io.reading import Dialect, Source, open_table
from metadeconf.auto.io.table import Table
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.base.errors import InputError, require

_REMEDY = "Name a table of them in --known, or give --known=none to use the structures alone."


class Origin(NamedTuple):
    """Says where a model's training data can be found.

    Attributes:
        files: The path of the training file, in a list. The list is empty after a fit on a
            DataFrame, and None if the stored record is damaged.
        results: The molecules' known results, if `fit` itself returned this model.
    """

    files: list[Path] | None
    results: KnownResults | None = None


def known_results(
    model: FittedModel, origin: Origin, given: Source | None, dialect: Dialect, notes: list[str]
) -> KnownResults | None:
    """Returns the molecules' results in other tasks, or None if the model reads none.

    They come from the `given` table, parsed in the `dialect`; else from memory; else from the
    training file, whose results must be unchanged. Any warning is appended to `notes`.
    """
    if not model.reads_compounds:
        if given is not None:
            notes.append("The model reads no results of other tasks, so --known is not used.")
        return None
    if isinstance(given, str) and given.lower() == NONE:
        return KnownResults.empty()
    if given is not None:
        table = _opened(model, given, dialect)
        results = _read(model, table)
        require(results.profiles.nnz, f"{table.name} has no usable result. {' '.join(table.notes)}")
        notes += table.notes
        return results
    if origin.results:
        return origin.results
    if origin.files == []:
        notes.append(
            "The model was fitted on a DataFrame, whose results in other tasks it does not keep, "
            "so only the structures are used. For better predictions, give that table as known=."
        )
        return KnownResults.empty()
    need = (
        "The model reads the molecules' results in other tasks from the file that it was fitted on"
    )
    if origin.files is None:
        raise InputError(f"{need}, whose record in source.json is damaged. {_REMEDY}")
    (path,) = origin.files
    require(path.exists(), f"{need}, and {path} is gone. {_REMEDY}")
    try:
        training_dialect = Dialect(missing=model.schema.missing, habits=model.schema.habits)
        results = _read(model, _opened(model, path, training_dialect))
    except InputError as error:
        raise InputError(f"{need}, which has changed. {error} {_REMEDY}") from error
    require(results.digest == model.schema.known, f"{need}, and {path} has changed. {_REMEDY}")
    return results


def _opened(model: FittedModel, source: Source, dialect: Dialect) -> Table:
    """Opens a table of known results, which has the task, SMILES and target columns."""
    task = str(model.task_column)
    wanted = [task, *split_list(task), str(model.schema.smiles), model.targets[0].name]
    return open_table(source, "The known results", wanted, dialect)


def _read(model: FittedModel, table: Table) -> KnownResults:
    """Parses a table of known results with the settings that the model was trained with."""
    schema, task = model.schema, str(model.task_column)
    return KnownResults.read(
        table, task, str(schema.smiles), model.targets[0], schema.result_settings
    )
