"""Writes and reads the files of a fit, in a work directory or a folder from `Results.save`."""

import json
import os
from pathlib import Path

from metadeconf.auto.evaluation.findings import Findings, read_findings, write_findings
from metadeconf.auto.model.fitted_model import FittedModel
from metadeconf.auto.model.migrations import format_1, format_2

# The codec builds only classes that have been imported.
from metadeconf.auto.predictors import (  # noqa: F401
    archives,
    boosting,
    calibration,
    mixed_model,
    mixture,
    pooled,
    references,
    unseen,
)
from metadeconf.base.codec import decode, encode
from metadeconf.base.errors import DamageError
from metadeconf.base.files import MODEL, RESULTS, RUN, format_version, write_json

CANDIDATES, AUDIT, REPORT, _SOURCE = "candidates", "audit.json", "report.html", "source.json"
# What a fit writes in a work directory, beside the files that `Workdir` itself manages.
OWN_NAMES = (CANDIDATES, AUDIT, REPORT, _SOURCE)


def write_fit(folder: Path, findings: Findings, model: FittedModel) -> None:
    """Writes the model and then the findings, whose file marks the fit as finished."""
    archives.write_archive(folder / MODEL, encode(model))
    write_findings(folder / RESULTS, findings)


def stored_findings(folder: Path) -> Findings:
    """Reads the scores of the fit in `folder`, or raises a `DamageError` that gives the remedy."""
    if not (folder / RESULTS).exists():
        raise DamageError(
            f"{folder} holds no finished fit; give the folder that was the --workdir of metadeconf "
            "fit, or run that command again."
        )
    try:
        return read_findings(folder / RESULTS)
    except DamageError as error:
        raise _damage(folder, f"{folder / RESULTS} is damaged") from error


def stored_model(folder: Path) -> FittedModel:
    """Reads the model of the fit in `folder`, or raises a `DamageError` that gives the remedy."""
    if not (folder / MODEL).exists():
        raise _damage(folder, f"{folder} has lost its {MODEL} folder")
    try:
        return read_model(folder / MODEL)
    except DamageError as error:
        raise _damage(folder, f"{folder / MODEL} is damaged") from error


def read_model(folder: Path) -> FittedModel:
    """Decodes a model's own folder, and migrates the model if its format is an earlier one."""
    version = format_version(folder / archives.MANIFEST, archives.FORMAT_VERSION)
    if version == 1:
        return format_1.read_model(folder)
    return (format_2.migrated if version == 2 else decode)(archives.read_archive(folder))


def _damage(folder: Path, what: str) -> DamageError:
    """Returns an error that says what is damaged. Only a work directory can be rebuilt by `fit`."""
    rebuild = "Run the same metadeconf fit again to rebuild it, or restore"
    return DamageError(
        f"{what}. {rebuild if (folder / RUN).exists() else 'Restore'} it from a copy."
    )


def record_source(folder: Path, data: object) -> None:
    """Records the training file's path, if the data came from a file.

    `predict` then refuses to overwrite that file, and finds molecules' known results in it.
    """
    if isinstance(data, str | os.PathLike):
        write_json(folder / _SOURCE, str(Path(data).expanduser().resolve()))


def recorded_sources(folder: Path) -> list[Path] | None:
    """Returns the files that were fitted on, or None if the record is damaged."""
    record = folder / _SOURCE
    try:
        return [Path(json.loads(record.read_bytes()))] if record.exists() else []
    except (OSError, ValueError, TypeError):
        return None
