"""`audit`: the verdict on a fitted model, its evidence, and what to try."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from metadeconf.analysis.audit import Report
from metadeconf.auto.folder import AUDIT, REPORT, fitted_folder
from metadeconf.auto.io.table import listed
from metadeconf.auto.selection.results import NO_LEARNER, Results, aligned, wrapped
from metadeconf.errors import InputError
from metadeconf.files import replacing, without_non_finite, write_json
from metadeconf.training.workdir import RESULTS

_SHOWN_COLUMNS = 12
_CONSTANT = 0.999
_ADVICE = {
    "memorized": "Give more tasks. If you named the method, try --method=auto, which tries cures.",
    "not_learned": "Check that the inputs can predict the target at all. Then try more --minutes "
    "or --shots.",
    "no_adaptation_needed": "One model for all tasks may be enough; compare with trees.",
    "inconclusive": "Give more tasks, or try more --minutes or --shots.",
    "adapts": "Nothing needs curing. More tasks, --shots or --minutes may improve the score.",
}


@dataclasses.dataclass(frozen=True)
class Audit:
    """The result of `audit`. Print it for the account that `metadeconf audit` gives.

    Attributes:
        report: The chosen method's scores, as `memorization_report` gives them.
        columns: Those that identify the task: each one's `column`, `share` and `informative`.
        plain_maml: The report on plain MAML, if it was tried and another method was chosen.
    """

    verdict: str
    method: str
    report: Report
    columns: list[dict[str, Any]]
    advice: list[str]
    plain_maml: Report | None

    def to_dict(self) -> dict[str, Any]:
        plain = self.plain_maml and self.plain_maml.to_dict()
        return vars(self) | {"report": self.report.to_dict(), "plain_maml": plain}

    def column_table(self) -> list[list[str]]:
        return [["column", "variance between tasks", "within a task, it"]] + [
            [repr(some["column"]), f"{some['share']:.0%}", _behaviour(some)]
            for some in self.columns[:_SHOWN_COLUMNS]
        ]

    def column_summary(self) -> str:
        count = len(self.columns)
        if not count:
            return "No column identifies the task."
        shown = f"; the strongest {_SHOWN_COLUMNS} of {count:,}" if count > _SHOWN_COLUMNS else ""
        return f"These columns identify the task{shown}:"

    def __str__(self) -> str:
        columns = [self.column_summary(), *([aligned(self.column_table())] if self.columns else [])]
        return "\n\n".join(
            [
                f"Method: {self.method}\n{self.report}",
                "\n".join(columns),
                "What to try:\n" + wrapped([f"- {line}" for line in self.advice]),
            ]
        )


def audit(workdir: str | os.PathLike[str]) -> Audit:
    """Tells whether the model that `fit` left in `workdir` has memorised its training tasks.

    It writes `audit.json` and `report.html` there. It does not need the data.
    """
    from metadeconf.auto.report.page import report_page  # Slow to import, and predict has no need.

    folder = fitted_folder(workdir)
    results = Results.load(folder / RESULTS)
    reports = {method: Report.from_dict(stored) for method, stored in results.audits.items()}
    report = reports.pop(results.method)
    plain = reports.get("maml")
    advice = _advice(report.verdict, plain, results)
    found = Audit(report.verdict, results.method, report, results.identifying, advice, plain)
    _write(folder, found, report_page(found, results))
    return found


def _write(folder: Path, found: Audit, page: str) -> None:
    try:
        write_json(folder / AUDIT, without_non_finite(found.to_dict()))
        with replacing(folder / REPORT) as draft:
            draft.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder} ({error.strerror}); copy it first.") from error


def _advice(verdict: str, plain: Report | None, results: Results) -> list[str]:
    lines = [_ADVICE[verdict]]
    idle = [some["column"] for some in results.identifying if not some["informative"]]
    if verdict == "memorized" and idle:
        lines.insert(
            0, f"Leave out with --ignore those that only name a task, among {listed(idle)}."
        )
    if plain is not None and plain.verdict == "memorized" and verdict != "memorized":
        lines.append(
            f"Plain MAML memorises these tasks, with a held-out {plain.metric} of "
            f"{plain.test.after}; keep to {results.method}."
        )
    return lines if results.conclusion == NO_LEARNER else [*lines, results.conclusion]


def _behaviour(column: dict[str, Any]) -> str:
    if column["informative"]:
        return "goes with the labels"
    return "is constant" if column["share"] > _CONSTANT else "varies, with no sign in the labels"
