"""The files of a work directory, beyond those of every run."""

import json
import os
from pathlib import Path

from metadeconf.errors import require
from metadeconf.files import write_json
from metadeconf.training.workdir import MODEL, RESULTS

CANDIDATES, AUDIT, REPORT, _SOURCE = "candidates", "audit.json", "report.html", "source.json"
OWN_NAMES = (CANDIDATES, AUDIT, REPORT, _SOURCE)


def fitted_folder(workdir: str | os.PathLike[str]) -> Path:
    folder = Path(workdir).expanduser()
    require(
        (folder / MODEL).exists() and (folder / RESULTS).exists(),
        f"{folder} holds no finished fit; run metadeconf fit with it as --workdir.",
    )
    return folder


def record_source(folder: Path, data: object) -> None:
    """Remembers the training file, only so that `predict` never writes over it."""
    if isinstance(data, str | os.PathLike):
        write_json(folder / _SOURCE, str(Path(data).expanduser().resolve()))


def recorded_sources(folder: Path) -> list[Path]:
    record = folder / _SOURCE
    return [Path(json.loads(record.read_bytes()))] if record.exists() else []
