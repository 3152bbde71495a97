"""A finished cell's result file. It is small enough to commit, and all that tables need."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.reproduce.cells import AnyCell
from metadeconf.base.files import read_manifest
from metadeconf.tools import digest, replacing, require

# Raise this version when the result file's layout changes.
FORMAT_VERSION = 1


class Record(NamedTuple):
    """What a cell measured, or why it failed.

    Attributes:
        search: Each value tried and its validation score, which is None where training diverged.
            For a tuned cell, a value is the flags of a trial.
        seeds: For each seed: the `step` that was tested, its `test` mean, the audit's `verdict`,
            and its score on training tasks `before` adaptation. A tracked run adds its `curve`:
            each validation's step, test score and score before adaptation.
        scores: Each test task's score, averaged over the seeds.
        last: `seeds` and `scores` after the last step, or a `failure`, where they differ.
        seconds: How long it took, without the runs that had ended before a resume.
    """

    failure: str | None = None
    metric: str = ""
    search: Sequence[tuple[Any, float | None]] = ()
    chosen: float | str | None = None
    seeds: Sequence[Mapping[str, Any]] = ()
    scores: Sequence[float] = ()
    last: Mapping[str, Any] = {}
    seconds: float = 0.0

    @property
    def at_last_step(self) -> "Record":
        """The same record, with the scores of the last step in place of the best one's."""
        return self._replace(**self.last)


def write_record(folder: Path, cell: AnyCell, record: Record) -> None:
    """Writes a cell's result file atomically, with a checksum."""
    fields = {"format_version": FORMAT_VERSION, "cell": cell._asdict(), **record._asdict()}
    fields["checksum"] = _checksum(record)
    # A line for each field, and not for each score, keeps the files short.
    lines = (f'"{name}": {json.dumps(value, allow_nan=False)}' for name, value in fields.items())
    with replacing(folder / f"{cell.name}.json") as draft:
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def read_record(folder: Path, cell: AnyCell) -> Record | None:
    """Returns a cell's result, or None if it has no file. A damaged or foreign file is refused."""
    path = folder / f"{cell.name}.json"
    if not path.exists():
        return None
    stored, *fields, checksum = read_manifest(
        path, FORMAT_VERSION, "cell", *Record._fields, "checksum"
    )
    record = Record._make(fields)
    require(
        stored == json.loads(json.dumps(cell._asdict())),
        f"{path} holds another cell's result; delete it, and run the cell again.",
    )
    require(
        checksum == _checksum(record),
        f"{path} was edited or damaged; restore it, or delete it and run the cell again.",
    )
    return record


def _checksum(record: Record) -> str:
    """Returns a short digest of the record, which shows edits and damage."""
    return digest(json.dumps(record, sort_keys=True))[:8]
