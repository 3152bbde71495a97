"""Finds the results that were known for molecules, which a stored fit does not hold itself."""

from pathlib import Path
from typing import NamedTuple

from metadeconf.auto.dataset.compounds import KnownResults
from metadeconf.auto.dataset.names import split_list
from metadeconf.auto.dataset.settings import NONE
from metadeconf.auto.io.reading import Source, open_table
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.base.errors import InputError, require

_REMEDY = "Name a table of them in --known, or give --known=none to use the structures alone."


class Origin(NamedTuple):
    """Says where a model's training rows are.

    Attributes:
        files: The files that were fitted on, or None if their record is damaged.
        results: The molecules' known results, as long as the fit is still in memory.
    """

    files: list[Path] | None
    results: KnownResults | None = None


def known_results(
    model: FittedModel, origin: Origin, given: Source | None, decimal: str | None, notes: list[str]
) -> KnownResults | None:
    """Returns None if the model reads none. What was assumed is added to `notes`."""
    if not model.reads_compounds:
        if given is not None:
            notes.append("The model reads no results of other tasks, so --known is not used.")
        return None
    if isinstance(given, str) and given.lower() == NONE:
        return KnownResults.empty()
    if given is not None:
        return _read(model, given, decimal, notes)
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
        found = _read(model, path, None, [])
    except InputError as error:
        raise InputError(f"{need}, which has changed. {error} {_REMEDY}") from error
    require(found.digest == model.schema.known, f"{need}, and {path} has changed. {_REMEDY}")
    return found


def _read(
    model: FittedModel, source: Source, decimal: str | None, notes: list[str]
) -> KnownResults:
    task, smiles, (target,) = str(model.task_column), str(model.schema.smiles), model.targets
    wanted = [task, *split_list(task), smiles, target.name]
    table = open_table(source, "The known results", wanted, decimal)
    table.habits, table.missing = model.schema.habits, model.schema.missing
    found = KnownResults.read(table, task, smiles, target)
    notes += table.notes
    return found
