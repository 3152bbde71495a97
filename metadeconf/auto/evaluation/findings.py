"""The scores and diagnostics of a fit, and how they are stored in `results.json`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metadeconf.audit.estimate import Estimate
from metadeconf.audit.evidence import LEAST_TASKS
from metadeconf.auto.predictors.archives import checksum
from metadeconf.base.errors import DamageError
from metadeconf.base.files import format_version, read_manifest, without_non_finite, write_json

# The version of the layout of `results.json` that is written. Earlier ones can still be read.
FORMAT_VERSION = 3
# The first field that each earlier format lacks.
_FIRST_LACKING = {1: "weights", 2: "likelihood"}
BLEND = "blend"


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """Holds the fields that `Results` describes. Those with a default came after format 1."""

    method: str
    metric: str
    test: Estimate
    coverage: Estimate | None
    unit: str
    conclusion: str
    candidates: list[dict[str, Any]]
    passed: dict[str, str]
    data: str
    notes: list[str]
    splits: dict[str, list[str]]
    identifying: list[dict[str, Any]]
    audits: dict[str, dict[str, Any]]
    sample: list[list[float]]
    weights: dict[str, float] = dataclasses.field(default_factory=dict)
    reference: str | None = None
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)
    targets: dict[str, Any] = dataclasses.field(default_factory=dict)
    plots: dict[str, Any] = dataclasses.field(default_factory=dict)
    likelihood: str | None = None
    likelihoods: dict[str, Any] | None = None
    held_out: dict[str, Any] | None = None
    unused: Sequence[str] = ()

    def candidate(self, method: str) -> dict[str, Any]:
        """Returns the entry of `candidates` for the named method."""
        return next(candidate for candidate in self.candidates if candidate["method"] == method)

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, with None for a number that is not finite."""
        fields = dataclasses.fields(self)
        return without_non_finite({field.name: getattr(self, field.name) for field in fields})


def findings_from(stored: dict[str, Any]) -> Findings:
    """Undoes `Findings.to_dict`."""
    estimates: dict[str, Any] = {
        name: stored[name] and Estimate.from_dict(stored[name]) for name in ("test", "coverage")
    }
    return Findings(**stored | estimates)


def write_findings(path: Path, findings: Findings) -> None:
    """Writes the findings as JSON, with the format's version and a checksum."""
    fields = findings.to_dict()
    write_json(path, {"format_version": FORMAT_VERSION, **fields, "sha256": checksum(fields)})


def read_findings(path: Path) -> Findings:
    """Reads findings of any format, and verifies the checksum of those that have one."""
    version, names = (
        format_version(path, FORMAT_VERSION),
        [field.name for field in dataclasses.fields(Findings)],
    )
    if version in _FIRST_LACKING:
        names = names[: names.index(_FIRST_LACKING[version])]
    names += ["sha256"] * (version > 1)
    fields = dict(zip(names, read_manifest(path, version, *names), strict=True))
    if fields.pop("sha256", None) not in (None, checksum(fields)):
        raise DamageError(f"{path} no longer matches its checksum.")
    return findings_from(fields)


def loss_of(candidate: dict[str, Any], field: str) -> Estimate:
    """Returns a candidate's "validation", "test" or "behind" score, in the selection loss.

    That is the log loss for classes, and otherwise the metric.
    """
    return Estimate.from_dict(candidate.get("log_loss", candidate)[field])


def is_clear(lead: Estimate) -> bool:
    """Tells whether a difference, of either sign, exceeds its margin on enough tasks to trust."""
    return abs(lead.mean) > lead.ci95 and lead.tasks >= LEAST_TASKS
