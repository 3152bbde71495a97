"""The verdict on a fitted model, its evidence, and what to try."""

import dataclasses
from typing import Any

from metadeconf.audit.report import Report
from metadeconf.auto.evaluation.findings import Findings
from metadeconf.auto.report.text import advice, answer_text, answers


@dataclasses.dataclass(frozen=True)
class Audit:
    """Holds the result of `audit`. Print it for the account that `metadeconf audit` gives.

    `audit.json` has the same fields.

    Attributes:
        report: The chosen method's scores, as `memorization_report` gives them.
        columns: Those that identify the task, with the model's shortcuts first: each one's
            `column`, `share`, `informative` and `shortcut`. The middle two are None for a
            shortcut that has under 30% of its variance between tasks.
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

    def __str__(self) -> str:
        return f"{answer_text(self.answers)}\n\nThe audit of {self.method}:\n{self.report}"


def audit_of(results: Findings) -> Audit:
    """Builds the `Audit` from the stored results of a fit."""
    reports = {method: Report.from_dict(stored) for method, stored in results.audits.items()}
    report = reports.pop(results.method)
    fields = (_columns(results, report), advice(results), reports.get("maml"), answers(results))
    return Audit(report.verdict, results.method, report, *fields)


def _columns(results: Findings, report: Report) -> list[dict[str, Any]]:
    """Builds `Audit.columns`: the model's shortcuts, then other columns that identify a task."""
    identifying = {column["column"]: column for column in results.identifying}
    names = dict.fromkeys([*report.columns, *identifying])
    unmeasured = {"share": None, "informative": None}
    return [
        {"column": name} | identifying.get(name, unmeasured) | {"shortcut": name in report.columns}
        for name in names
    ]
