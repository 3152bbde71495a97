"""The files of a fit, in a work directory or wherever its results were saved."""

import json
import os
from pathlib import Path

from metadeconf.auto.evaluation.findings import Findings, read_findings, write_findings
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.migrations import format_1, format_2

# The codec builds only classes that have been imported.
from metadeconf.auto.predictors import archives, mixture, pooled, unseen  # noqa: F401
from metadeconf.base.codec import decode, encode
from metadeconf.base.errors import DamageError
from metadeconf.base.files import MODEL, RESULTS, RUN, format_version, write_json

CANDIDATES, AUDIT, REPORT, _SOURCE = "candidates", "audit.json", "report.html", "source.json"
OWN_NAMES = (CANDIDATES, AUDIT, REPORT, _SOURCE)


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
        return read_model(folder / MODEL)
    except DamageError as error:
        raise _damage(folder, f"{folder / MODEL} is damaged") from error


def read_model(folder: Path) -> FittedModel:
    version = format_version(folder / archives.MANIFEST, archives.FORMAT_VERSION)
    if version == 1:
        return format_1.read_model(folder)
    return (format_2.migrated if version == 2 else decode)(archives.read_archive(folder))


def _damage(folder: Path, what: str) -> DamageError:
    rebuild = "Run the same metadeconf fit again to rebuild it, or restore"
    return DamageError(
        f"{what}. {rebuild if (folder / RUN).exists() else 'Restore'} it from a copy."
    )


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
