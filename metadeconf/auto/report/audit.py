"""The verdict on a fitted model, its evidence, and what to try."""

import dataclasses
from typing import Any

from metadeconf.audit.report import Report
from metadeconf.auto.dataset.identifying import CONSTANT
from metadeconf.auto.evaluation.findings import Findings
from metadeconf.auto.report.text import advice, answer_text, answers
from metadeconf.base.phrases import aligned

_SHOWN_COLUMNS = 12


@dataclasses.dataclass(frozen=True)
class Audit:
    """Holds the result of `audit`. Print it for the account that `metadeconf audit` gives.

    `audit.json` has the same fields.

    Attributes:
        report: The chosen method's scores, as `memorization_report` gives them.
        columns: Those that identify the task: each one's `column`, `share` and `informative`.
        plain_maml: The report on plain MAML, if it was tried and another method was chosen.
        answers: The fit's outcome in plain words, by question.
        verdict: The report's verdict.
        method: The method that was audited.
        advice: What to try next.
    """

    verdict: str
    method: str
    report: Report
    columns: list[dict[str, Any]]
    advice: list[str]
    plain_maml: Report | None
    answers: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        plain = self.plain_maml and self.plain_maml.to_dict()
        return vars(self) | {"report": self.report.to_dict(), "plain_maml": plain}

    def column_table(self) -> list[list[str]]:
        return [["column", "variance between tasks", "it"]] + [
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
        evidence = f"The audit of {self.method}:\n{self.report}"
        return "\n\n".join([answer_text(self.answers), evidence, "\n".join(columns)])


def audit_of(results: Findings) -> Audit:
    reports = {method: Report.from_dict(stored) for method, stored in results.audits.items()}
    report = reports.pop(results.method)
    found = (results.identifying, advice(results), reports.get("maml"), answers(results))
    return Audit(report.verdict, results.method, report, *found)


def _behaviour(column: dict[str, Any]) -> str:
    if column["informative"]:
        return "goes with the labels"
    within = "is constant" if column["share"] > CONSTANT else "varies"
    return f"{within} within a task, and shows no sign in the labels"
