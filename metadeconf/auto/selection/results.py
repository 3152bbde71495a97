"""What `fit` found: measured once on the test tasks, stored as JSON, and put into words."""

import dataclasses
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from metadeconf.analysis.evaluation import Estimate
from metadeconf.analysis.verdict import LEAST_TASKS
from metadeconf.auto.io.table import counted
from metadeconf.auto.predictors.base import LEVEL
from metadeconf.files import read_manifest, without_non_finite, write_json

FORMAT_VERSION = 1
WIDTH = 96
NO_LEARNER = "No meta-learner was fitted."


@dataclasses.dataclass(frozen=True)
class Results:
    """Print it for the account that `metadeconf fit` gives. `docs/own-data.md` has each field."""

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

    def save(self, path: Path) -> None:
        write_json(path, without_non_finite({"format_version": FORMAT_VERSION, **vars(self)}))

    @classmethod
    def load(cls, path: Path) -> "Results":
        names = [field.name for field in dataclasses.fields(cls)]
        stored = dict(zip(names, read_manifest(path, FORMAT_VERSION, *names), strict=True))
        for name in ("test", "coverage"):
            stored[name] = stored[name] and Estimate.from_dict(stored[name])
        return cls(**stored)

    def table(self) -> list[list[str]]:
        """The candidates, under a header."""
        rows = [
            ["method", f"validation {self.metric}", f"test {self.metric}", "behind by", "steps"]
        ]
        for candidate in self.candidates:
            chosen = candidate["method"] == self.method
            validation, test, behind = (
                str(Estimate.from_dict(candidate[name]))
                for name in ("validation", "test", "behind")
            )
            steps = "reference" if candidate["reference"] else f"{candidate['steps']:,}"
            steps += " (out of time)" * candidate["cut_short"]
            rows.append(
                [candidate["method"], validation, test, "chosen" if chosen else behind, steps]
            )
        return rows

    def findings(self) -> list[str]:
        lines = [f"{method}: {reason}." for method, reason in self.passed.items()]
        lines.append(
            f"Chosen: {self.method}. Test {self.metric}: {self.test} (95% interval, "
            f"{counted(self.test.tasks, self.unit)} that played no part in the choice)."
        )
        behind = {some["method"]: Estimate.from_dict(some["behind"]) for some in self.candidates}
        if better := [method for method, gap in behind.items() if gap.high < 0]:
            lines.append(f"Clearly better on the test: {', '.join(better)}.")
        lines.append(self.conclusion)
        if self.coverage:
            lines.append(
                f"Its {LEVEL:.0%} intervals covered {self.coverage.mean:.1%} ± "
                f"{self.coverage.ci95:.1%} of the test labels."
            )
        return lines

    def __str__(self) -> str:
        notes = [f"Note: {note}" for note in self.notes]
        parts = [wrapped([self.data, *notes]), aligned(self.table()), wrapped(self.findings())]
        return "\n\n".join(parts)


def conclusion(learner: str, reference: str, lead: Estimate, lost_validation: bool) -> str:
    """`lead` is the meta-learner's over the reference on test tasks, paired."""
    gap = lead._replace(mean=abs(lead.mean))
    detail = f"on test tasks, {learner} is {'ahead of' if lead.mean > 0 else 'behind'} "
    detail += f"{reference}, the reference that validated best, by {gap}"
    if lost_validation:
        return f"Meta-learning does not beat a reference on validation tasks; {detail}."
    if not lead.low > 0:
        return f"Meta-learning does not clearly beat a reference: {detail}."
    if lead.tasks < LEAST_TASKS:
        return f"There are too few tasks to say that meta-learning beats a reference: {detail}."
    return f"Meta-learning beats the references: {detail}."


def wrapped(paragraphs: list[str]) -> str:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(textwrap.fill(text, WIDTH, **options) for text in paragraphs)


def aligned(rows: list[list[str]]) -> str:
    widths = np.max([list(map(len, row)) for row in rows], axis=0) + 2
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)
