"""The audit's result, and how it is put into words."""

import dataclasses
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.audit.effects import Effect
from metadeconf.audit.estimate import Estimate
from metadeconf.audit.evidence import LEAST_TASKS, MATERIAL, Evidence, is_material
from metadeconf.audit.measuring import AFTER, BEFORE, CONDITIONS, CONSTANT, SWAPPED, Measurements
from metadeconf.audit.shortcuts import Shortcut
from metadeconf.audit.verdict import judge
from metadeconf.base.phrases import aligned, counted, listed

# What each effect stands for, and the two errors that it compares, the expected higher one first.
_EFFECTS = {
    "lead": ("the whole lead", "new tasks vs. training tasks"),
    "rows": ("remembering rows", "withheld rows vs. trained rows"),
    "recognition": ("recognising tasks", "new tasks vs. withheld rows"),
    "differences": ("differences between tasks", "without vs. with a new task's support set"),
    "shortcuts": ("the shortcuts", "trained with vs. without them, on new tasks"),
}
# It stands under the tables of evidence, wherever they are shown.
LEGEND = (
    "The lead is how much better the model does on its training tasks, and a shortcut is a column "
    "by which it recognises them. A percentage compares two errors as they are scored, such as two "
    "squared errors, and not their square roots."
)
# These limits keep a printed report short and readable.
_NAMED_TASKS = 5  # The length of `most_memorised`.
_SHOWN_SHORTCUTS = 12  # Rows in the table of shortcuts.
_WIDTH = 88  # Characters in a line of the verdict.


class Scores(NamedTuple):
    """The metric on one set of tasks.

    Attributes:
        before: Without adaptation. Batch norm gets no statistics from the task's support set.
        after: After adapting on the task's own support set.
        swapped: After adapting on another task's support set.
        constant: Of always predicting the training tasks' mean label or commonest class, or
            whatever constant has the least loss there.
    """

    before: Estimate
    after: Estimate
    swapped: Estimate
    constant: Estimate


@dataclasses.dataclass(frozen=True)
class Report:
    """Holds the result of an audit. Print it for the tables and the verdict.

    An effect says how much higher one error is than another, as a `value` such as 0.18 for 18%,
    with the `low` and `high` ends of its 95% interval.

    Attributes:
        metric: The name of the metric, such as "mse" or "accuracy".
        train: The scores on training tasks: `before`, `after`, `swapped` and `constant`. Each has a
            `mean`, a `ci95` and its number of `tasks`.
        test: The same scores on held-out tasks.
        verdict: "memorized", "adapts", "no_adaptation_needed", "not_learned" or "inconclusive".
        explanation: The verdict in plain words, with what to try.
        effects: The `lead` on training tasks, and the `differences` between tasks. With folds, the
            lead is also parted into remembered `rows` and the `recognition` of tasks, and
            `shortcuts` is their cost to a typical task.
        shortcuts: The `columns` by which the model recognises tasks, the strongest first. Each has
            the effect of taking them from another task, on `seen` and on `held_out` tasks.
        cost: The effect of those columns on new tasks' mean error, if the model was trained again
            without them.
        cures: For each other way to train that was tried, the same effect over it.
        most_memorised: The training tasks on which the model's lead is largest, if it has one.
        tasks: With folds, each task's error after adaptation, as `(seen, held_out)`.
        tasks_needed: About how many tasks would settle an inconclusive verdict, if more would.
    """

    metric: str
    train: Scores
    test: Scores
    verdict: str
    explanation: str
    effects: dict[str, Effect] = dataclasses.field(default_factory=dict)
    shortcuts: Sequence[Shortcut] = ()
    cost: Effect | None = None
    cures: dict[str, Effect] = dataclasses.field(default_factory=dict)
    most_memorised: Sequence[Any] = ()
    tasks: Sequence[Sequence[float]] = dataclasses.field(default=(), repr=False)
    tasks_needed: int | None = None

    @property
    def columns(self) -> list[Any]:
        """Returns the columns of all `shortcuts`, the strongest first."""
        return [column for shortcut in self.shortcuts for column in shortcut.columns]

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain values, for JSON."""
        tables = {"train": self.train._asdict(), "test": self.test._asdict()}
        tables |= {"effects": self.effects, "cures": self.cures}
        plain: dict[str, Any] = {
            field: {name: value._asdict() for name, value in table.items()}
            for field, table in tables.items()
        }
        shortcuts = [shortcut.to_dict() for shortcut in self.shortcuts]
        return (
            vars(self) | plain | {"shortcuts": shortcuts, "cost": self.cost and self.cost._asdict()}
        )

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        """Undoes `to_dict`."""
        read: dict[str, Any] = {
            split: Scores._make(Estimate.from_dict(stored[split][name]) for name in CONDITIONS)
            for split in ("train", "test")
        }
        for field in ("effects", "cures"):
            read[field] = {
                name: Effect.from_dict(effect) for name, effect in stored.get(field, {}).items()
            }
        read["shortcuts"] = list(map(Shortcut.from_dict, stored.get("shortcuts", ())))
        read["cost"] = stored.get("cost") and Effect.from_dict(stored["cost"])
        return cls(**stored | read)

    def table(self) -> list[tuple[str, str, str]]:
        """Returns the scores as text, under a header."""
        return [(self.metric, "training tasks", "held-out tasks")] + [
            (label, str(getattr(self.train, name)), str(getattr(self.test, name)))
            for name, label in CONDITIONS.items()
        ]

    def __str__(self) -> str:
        scores = "\n".join(f"{label:<28}{train:<21} {test}" for label, train, test in self.table())
        verdict = textwrap.fill(f"Verdict: {self.verdict}. {self.explanation}", _WIDTH)
        tables = list(map(aligned, evidence_tables(self)))
        legend = [textwrap.fill(LEGEND, _WIDTH)] if tables else []
        return "\n\n".join([scores, *tables, *legend, verdict])


def evidence_tables(report: Report) -> list[list[list[str]]]:
    """Returns the tables of effects, shortcuts and cures that have rows, each with its header."""
    tables = {
        ("effect", "comparison", "rise in typical error"): [
            [*words, str(report.effects[name])]
            for name, words in _EFFECTS.items()
            if name in report.effects
        ],
        (
            "columns taken from another task",
            "error rise on training tasks",
            "error rise on new tasks",
        ): [
            [_listed(shortcut.columns), str(shortcut.seen), str(shortcut.held_out)]
            for shortcut in report.shortcuts[:_SHOWN_SHORTCUTS]
        ],
        ("cure", "error saved on new tasks", "outcome"): [
            [name, str(excess.as_saving), _outcome(excess)]
            for name, excess in tried_cures(report).items()
        ],
    }
    return [[list(header), *rows] for header, rows in tables.items() if rows]


def _outcome(excess: Effect) -> str:
    """Says in words how a cure did, given how much higher the model's error is than the cure's."""
    return "better" if excess.low > 0 else "worse" if excess.high < 0 else "no clear change"


def tried_cures(report: Report) -> dict[str, Effect]:
    """Returns how much higher the model's error is than with each tried cure, the best first."""
    tried = {"leaving out those columns": report.cost} if report.cost else {}
    return dict(sorted((tried | report.cures).items(), key=lambda item: -item[1].value))


def report_of(
    evidence: Evidence,
    metric: str,
    tasks: int | None = None,
    growth: float = 1.0,
    unit: str = "task",
) -> Report:
    """Judges the evidence, and builds the `Report`.

    Args:
        evidence: What the audit measured.
        metric: The name of the metric.
        tasks: How many tasks the user has, if not all of them were audited.
        growth: How many times as many tasks the final model trains on as a fold's model does.
        unit: What to call a task in the explanation.
    """
    measured, verdict = evidence.measured, judge(evidence)
    train, test = (Scores._make(map(Estimate.of, part[..., 0])) for part in measured.scores)
    needed = verdict.tasks_factor and _rounded_up(
        verdict.tasks_factor * (tasks or len(measured.names))
    )
    if evidence.shortage > 1 and tasks is None:  # The user can add to either side alone.
        needed = sum(max(scores.after.tasks, LEAST_TASKS) for scores in (train, test))
    paired = measured.is_seen & measured.is_held_out
    points = np.column_stack([measured.adapted.mean(1), measured.held_out[AFTER, :, 1]])[paired]
    report = Report(
        metric,
        train,
        test,
        verdict.name,
        verdict.reason + f" About {counted(needed, unit)} would tell."
        if needed
        else verdict.reason,
        {name: effect for name, effect in evidence.effects.items() if name in _EFFECTS}
        | ({"shortcuts": evidence.cost.typical} if evidence.cost else {}),
        evidence.shortcuts,
        evidence.cost and evidence.cost.mean.with_more_tasks(growth),
        evidence.cures,
        _most_memorised(measured) if evidence.leading_condition == AFTER else [],
        points.tolist(),
        needed or None,
    )
    return with_words(report, findings_in_words(report))


def findings_in_words(report: Report) -> str:
    """Says what the model recognises tasks by, and what that costs."""
    names, sentences = report.columns, []
    if names:
        word = "" if isinstance(names[0], str) else f"column{'s' * (len(names) > 1)} "
        sentences.append(f"It tells training tasks apart by {word}{_listed(names)}.")
    if report.cost:
        without = f"the same model trained without {'them' if len(names) > 1 else 'it'}"
        sentences.append(
            f"On new tasks, its error is {report.cost} higher than that of {without}."
            if report.cost.value >= 0
            else f"On new tasks, its error differs by {report.cost} from that of {without}."
        )
        if is_material(typical := report.effects["shortcuts"]) and not is_material(report.cost):
            sentences.append(f"On a typical task the rise is clear, at {typical}.")
    elif report.most_memorised:
        lead = report.effects["lead"]
        sentences.append(f"Its typical error is {lead} higher on new tasks than on training tasks.")
        sentences += [f"It knows these best: {_listed(report.most_memorised)}."] * (not names)
    return " ".join(sentences)


def cures_in_words(report: Report) -> str:
    """Names the tried cure that helped most, or says that none did, if any was tried."""
    tried = tried_cures(report)
    for name, excess in tried.items():
        if has_helped(excess):
            return (
                f"Of the cures that were tried, {name} helped most, and saved {excess.as_saving}."
            )
    return "None of the cures that were tried helped." * bool(tried)


def has_helped(excess: Effect) -> bool:
    """Tells whether a cure helped enough to be named.

    The gain need not be significant, since its interval is shown beside it.
    """
    return excess.value >= MATERIAL


def with_words(report: Report, words: str) -> Report:
    """Appends sentences to a report's explanation."""
    return dataclasses.replace(report, explanation=f"{report.explanation} {words}".strip())


def _most_memorised(measured: Measurements) -> list[Any]:
    """Returns the names of the training tasks on which the model's lead is largest.

    Without folds, these are the tasks that it answers best without their support sets, relative to
    a constant prediction.
    """
    seen, held_out = (
        measured.above_least(scores[..., 1]) for scores in (measured.seen, measured.held_out)
    )
    if measured.is_paired:
        higher, lower = held_out[AFTER], measured.above_least(measured.adapted).mean(1)
    else:
        higher, lower = seen[CONSTANT], min(seen[BEFORE], seen[SWAPPED], key=np.nanmean)
    leads = np.nan_to_num((higher + measured.floor) / (lower + measured.floor))
    ranked = np.argsort(-leads, kind="stable")[:_NAMED_TASKS]
    return [measured.names[place] for place in ranked if leads[place] > 0]


def _listed(names: Sequence[Any]) -> str:
    """Lists names in quotes, and numbers without them."""
    return listed(names) if isinstance(names[0], str) else listed(names).replace("'", "")


def _rounded_up(count: float) -> int:
    """Rounds up to two significant digits."""
    step = 10 ** max(int(math.log10(count)) - 1, 0)
    return math.ceil(count / step - 1e-9) * step
