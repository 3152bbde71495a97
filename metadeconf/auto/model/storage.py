"""The files of a fit, in a work directory or wherever its results were saved."""

import contextlib
import json
import os
from pathlib import Path

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.evaluation.findings import Findings, read_findings, write_findings
from metadeconf.auto.io.table import Table
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.migrations import digests, format_1, format_2
from metadeconf.auto.predictors import archives
from metadeconf.base.codec import decode, encode
from metadeconf.base.errors import DamageError, require
from metadeconf.base.files import format_version, write_json
from metadeconf.data.cache import digest
from metadeconf.training.workdir import MODEL, RESULTS, RUN, Workdir

CANDIDATES, AUDIT, REPORT, _SOURCE = "candidates", "audit.json", "report.html", "source.json"
OWN_NAMES = (CANDIDATES, AUDIT, REPORT, _SOURCE)
_DIGEST_PREFIX = "format 3: "


def write_fit(folder: Path, findings: Findings, model: FittedModel) -> None:
    """The results come last, since they mark a fit as finished."""
    archives.write_archive(folder / MODEL, encode(model))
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
        return _read_model(folder / MODEL)
    except DamageError as error:
        raise _damage(folder, f"{folder / MODEL} is damaged") from error


def _read_model(folder: Path) -> FittedModel:
    version = format_version(folder / archives.MANIFEST, archives.FORMAT_VERSION)
    if version == 1:
        return format_1.read_model(folder)
    return (format_2.migrated if version == 2 else decode)(archives.read_archive(folder))


def _damage(folder: Path, what: str) -> DamageError:
    rebuild = "Run the same metadeconf fit again to rebuild it, or restore"
    return DamageError(
        f"{what}. {rebuild if (folder / RUN).exists() else 'Restore'} it from a copy."
    )


def data_digest(table: Table, dataset: Dataset) -> str:
    tasks = dataset.tasks
    described = (dataset.schema, tasks.targets, tasks.names, tasks.units, tasks.times)
    stored, contents = dataset.schema.comparable(table, dataset.stored)
    return _DIGEST_PREFIX + digest(stored, *tasks.answers, tasks.owners, *described, *contents)


def earlier_digest(folder: Workdir, table: Table, dataset: Dataset) -> str | None:
    """Returns the digest that a `folder` of an earlier format must have, if it is of this data."""
    recorded = folder.data_digest
    if recorded is None or recorded.startswith(_DIGEST_PREFIX):
        return None
    # Earlier formats encoded the data otherwise, and any of their models says how.
    for place in (folder.model, *sorted(folder.path.glob(f"{CANDIDATES}/*/{MODEL}"))):
        with contextlib.suppress(DamageError):
            return digests.digest_like(recorded, _read_model(place), table, dataset)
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
