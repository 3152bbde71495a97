"""The files of a fit, in a work directory or wherever its results were saved."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.io.table import Table
from metadeconf.auto.predictors import archives
from metadeconf.auto.selection import format_1
from metadeconf.auto.selection.findings import Findings, read_findings, write_findings
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.base.errors import DamageError, require
from metadeconf.base.files import format_version, write_json
from metadeconf.data.cache import digest
from metadeconf.training.workdir import MODEL, RESULTS, RUN, Workdir

CANDIDATES, AUDIT, REPORT, _SOURCE = "candidates", "audit.json", "report.html", "source.json"
OWN_NAMES = (CANDIDATES, AUDIT, REPORT, _SOURCE)
_DIGEST_PREFIX = "format 2: "


def write_fit(folder: Path, findings: Findings, model: FittedModel) -> None:
    """The results come last, since they mark a fit as finished."""
    archives.write_archive(folder / MODEL, model.to_dict())
    write_findings(folder / RESULTS, findings)


def stored_findings(folder: Path) -> Findings:
    if not (folder / RESULTS).exists():
        raise DamageError(
            f"{folder} holds no finished fit; run metadeconf fit with it as --workdir."
        )
    try:
        return read_findings(folder / RESULTS)
    except DamageError as error:
        raise _damage(folder, f"{folder / RESULTS} is damaged") from error


def stored_model(folder: Path) -> FittedModel:
    if not (folder / MODEL).exists():
        raise _damage(folder, f"{folder} has lost its {MODEL} folder")
    try:
        if format_version(folder / MODEL / archives.MANIFEST, archives.FORMAT_VERSION) == 1:
            return format_1.read_model(folder / MODEL)
        return FittedModel.from_dict(archives.read_archive(folder / MODEL))
    except DamageError as error:
        raise _damage(folder, f"{folder / MODEL} is damaged") from error


def _damage(folder: Path, what: str) -> DamageError:
    rebuild = "Run the same metadeconf fit again to rebuild it, or restore"
    return DamageError(
        f"{what}. {rebuild if (folder / RUN).exists() else 'Restore'} it from a copy."
    )


def data_digest(table: Table, dataset: Dataset) -> str:
    tasks, schema = dataset.tasks, dataset.schema
    described = (schema, tasks.targets, tasks.names, tasks.units, tasks.times)
    # Another machine rounds an encoder's outputs otherwise, so its inputs stand for them.
    contents, stored = [some.contents(table) for some in schema.encoded], dataset.stored
    if contents:
        stored = np.delete(stored, schema.inputs_of(some.name for some in schema.encoded), axis=1)
    return _DIGEST_PREFIX + digest(stored, tasks.labels, tasks.owners, *described, *contents)


def earlier_digest(folder: Workdir, table: Table, dataset: Dataset) -> str | None:
    """Returns the digest that a `folder` begun in format 1 must have, if it is of this very
    data."""
    recorded = folder.data_digest
    if recorded is None or recorded.startswith(_DIGEST_PREFIX):
        return None
    # Format 1 encoded the data otherwise, and any of its models says how.
    for place in (folder.model, *sorted(folder.path.glob(f"{CANDIDATES}/*/{MODEL}"))):
        with contextlib.suppress(DamageError):
            return format_1.data_digest(format_1.read_model(place), table, dataset)
    require(
        not folder.results.exists(),
        f"{folder.path} holds the results of an earlier release without its model; choose another "
        "--workdir.",
    )
    return recorded


def record_source(folder: Path, data: object) -> None:
    """Remembers the training file, only so that `predict` never writes over it."""
    if isinstance(data, str | os.PathLike):
        write_json(folder / _SOURCE, str(Path(data).expanduser().resolve()))


def recorded_sources(folder: Path) -> list[Path] | None:
    """Returns the files that were fitted on, or None if the record is damaged."""
    record = folder / _SOURCE
    try:
        return [Path(json.loads(record.read_bytes()))] if record.exists() else []
    except (OSError, ValueError, TypeError):
        return None
