"""Tables and verdicts as Markdown."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from experiments.benchmarks.activity import USEFUL_R2
from experiments.reproduce import claims
from experiments.reproduce.cells import AnyCell, TunedCell
from experiments.reproduce.checks import Check, Verdict
from experiments.reproduce.comparisons import Interval, before_adaptation, gain, score
from experiments.reproduce.methods import METHODS, NOT_THE_PAPERS, READINGS
from experiments.reproduce.records import Record
from experiments.reproduce.study import Study
from experiments.reproduce.tables import Panel, PaperTable, Row

METRICS = {"mse": "test MSE", "r2": "test R²", "accuracy": "test accuracy, %"}
# Each measure's heading, and its entry.
MEASURES: dict[str, tuple[str, Callable[[Record], str]]] = {
    "median": ("median", lambda record: f"{np.median(record.scores):.3f}"),
    "useful": (
        f"assays above {USEFUL_R2}",
        lambda record: f"{sum(r2 > USEFUL_R2 for r2 in record.scores)} of {len(record.scores)}",
    ),
    "before": (
        "training tasks before adaptation",
        lambda record: ", ".join(
            _with_intervals(before_adaptation(record._replace(seeds=[seed])), record.metric)
            for seed in record.seeds
        ),
    ),
    "step": ("step tested", lambda record: ", ".join(str(seed["step"]) for seed in record.seeds)),
}
LEGEND = (
    "A score is followed by its 95% intervals over test tasks and, if it has several, over seeds. "
    "A gain is over the plain backbone, on the same tasks, and is positive where the row is "
    "better; its interval joins both kinds. If either row has one seed, the seeds' part is not "
    "measured: it is taken as 3 points of accuracy, or 5% of another score. Entries that commas "
    "part are those of single seeds. The rate was chosen on validation tasks, unless a reading or "
    "the setting fixes it. Rows in italics are not the paper's. Where the paper's entry has "
    "several parts, they follow the order of our columns."
)


def unit_of(metric: str) -> int:
    """Returns the factor by which a metric is shown, which makes accuracy a percentage."""
    return 100 if metric == "accuracy" else 1


def label_of(row: Row) -> str:
    """Returns a row's label: its method, with its reading and baseline if it names them."""
    label = METHODS[row.method].label
    if row.against:
        label += f", against {METHODS[row.against].label}"
    return f"{READINGS[row.reading].label}: {label}" if row.reading else label


def table_text(study: Study, table: PaperTable, whole: bool = True) -> str:
    """Returns a table as Markdown. Unless `whole`, what was not run is only named."""
    blocks, absent = [f"### {table.title}"], []
    for panel in table.panels:
        if whole or any(_record(study, panel, row) for row in panel.rows):
            blocks += _panel_text(study, table, panel, whole)
        else:
            absent.append(f"`{panel.setting}`")
    if absent:
        blocks.append(f"Not run: {', '.join(dict.fromkeys(absent))}.")
    return "\n\n".join(blocks)


def claims_text(study: Study) -> str:
    """Returns the table of the paper's claims and their verdicts."""
    lines = [
        (f"{number}. {claim.words}", f"**{claims.verdict_in_words(study, claim.checks)}**")
        for number, claim in enumerate(claims.CLAIMS, 1)
    ]
    return _grid(("claim", f"verdict at the `{study.budget}` budget"), lines)


def checks_text(study: Study) -> str:
    """Returns the table that counts the checks' outcomes for each claim and setting."""
    lines = [
        (str(number), f"`{setting}`", *_evidence(study, claim.checks_in(setting)))
        for number, claim in enumerate(claims.CLAIMS, 1)
        for setting in claim.settings
    ]
    kinds = (kind.words for kind in reversed(Verdict))
    return _grid(("claim", "setting", "verdict", *kinds, "readings still to run"), lines)


def each_check_text(study: Study) -> str:
    """Returns the table of every check and its outcome in the primary reading."""
    lines = []
    for number, claim in enumerate(claims.CLAIMS, 1):
        for check in claim.checks:
            found = claims.outcome(study.under("primary"), check)
            words = "no results" if found is None else found.words
            lines.append((str(number), f"`{check.setting}`", check.words, words))
    return _grid(("claim", "setting", "check", "in the primary reading"), lines)


def _evidence(study: Study, checks: Sequence[Check]) -> list[str]:
    """Returns a row's verdict, its count of each outcome, and the number of readings left open."""
    outcomes = [claims.outcome(study.under("primary"), check) for check in checks]
    if None in outcomes:
        return [f"{outcomes.count(None)} of {len(checks)} checks have no results", *[""] * 4]
    counts = [
        *map(outcomes.count, reversed(Verdict)),
        len(claims.readings_left_open(study, checks)),
    ]
    return [claims.verdict_in_words(study, checks), *(str(count or "") for count in counts)]


def _record(study: Study, panel: Panel, row: Row) -> Record | None:
    """Returns the result of a row's cell, or None if it has not run."""
    return study.under(row.reading).record(panel.setting, row.method)


def _panel_text(study: Study, table: PaperTable, panel: Panel, whole: bool) -> list[str]:
    """Returns a panel's Markdown blocks: its title, its table and any notes."""
    setting = study.settings.get(panel.setting)
    records = {row: _record(study, panel, row) for row in panel.rows}
    metric = next((record.metric for record in records.values() if record and record.metric), "")
    measures = [MEASURES[name] for name in table.measures]
    header = ["method", "paper", METRICS.get(metric, "ours"), *(name for name, _ in measures)]
    header += ["gain", "rate"]
    lines = []
    for row, record in records.items():
        if record or whole:
            label = f"*{label_of(row)}*" if row.method in NOT_THE_PAPERS else label_of(row)
            entries = ["failed" if record else "not run"]
            if record and not record.failure:
                entries = [_with_intervals(score(record), record.metric)]
                entries += [entry(record) for _, entry in measures]
                cell = study.under(row.reading).cell(panel.setting, row.method)
                entries += [_gain(study, panel, row, record), _rate(cell, record)]
            lines.append([label, row.published, *entries, *[""] * len(header)][: len(header)])
    if not any(row.published for row in panel.rows):
        header, *lines = ([line[0], *line[2:]] for line in (header, *lines))
    title = setting.title if setting else "This budget has no stand-in for it."
    blocks = [f"`{panel.setting}`: {title}", _grid(header, lines)]
    if table.comparable and (matches := _matches(records)):
        blocks.append(f"{sum(matches)} of {len(matches)} means lie within the paper's intervals.")
    if not whole and (absent := [label_of(row) for row, found in records.items() if not found]):
        blocks.append(f"Not run: {'; '.join(absent)}.")
    return blocks


def _matches(records: Mapping[Row, Record | None]) -> list[bool]:
    """Returns, for each finished row with a published figure, whether ours is in its interval."""
    matches = []
    for row, record in records.items():
        if row.published and record and not record.failure:
            mean, width = map(float, row.published.split(" ± "))
            matches.append(abs(unit_of(record.metric) * score(record).mean - mean) <= width)
    return matches


def _gain(study: Study, panel: Panel, row: Row, record: Record) -> str:
    """Formats a row's gain over its baseline, or returns "" if it has none."""
    baseline = study.under(row.reading).finished(panel.setting, row.baseline)
    if baseline is None or row.baseline == row.method:
        return ""
    found, unit = gain(record, baseline), unit_of(record.metric)
    digits = _digits(score(baseline).mean, record.metric)
    return f"{unit * found.mean:+.{digits}f} ± {unit * found.width:.{digits}f}".replace("-", "−")


def _rate(cell: AnyCell | None, record: Record) -> str:
    """Formats the value that a search chose, and marks one at either end of the values tried."""
    if isinstance(cell, TunedCell):
        return f"`{record.chosen}`"
    tried = [value for value, _ in record.search]
    ran_out = len(tried) > 1 and record.chosen in (tried[0], tried[-1])
    return f"{record.chosen or ''}{', at the limit' if ran_out else ''}"


def _with_intervals(interval: Interval, metric: str) -> str:
    """Formats a mean, followed by its half-widths over tasks and, if known, over seeds."""
    values = [unit_of(metric) * value for value in interval if not math.isnan(value)]
    digits = _digits(interval.mean, metric)
    return " ± ".join(f"{value:.{digits}f}" for value in values)


def _digits(size: float, metric: str) -> int:
    """Returns the number of decimals to show for a score of this size."""
    return 1 if metric == "accuracy" or size >= 10 else 2 if size >= 1 else 3


def _grid(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Formats a header and rows as a Markdown table."""
    first, *rest = (f"| {' | '.join(line)} |" for line in (header, *lines))
    return "\n".join([first, "|---" * len(header) + "|", *rest])
