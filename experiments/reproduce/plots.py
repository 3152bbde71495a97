"""A table's results as plots."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.reproduce.comparisons import score
from experiments.reproduce.markdown import METRICS, label_of, unit_of
from experiments.reproduce.methods import NOT_THE_PAPERS
from experiments.reproduce.records import Record
from experiments.reproduce.study import Study
from experiments.reproduce.tables import PaperTable, Row


def table_plot(study: Study, table: PaperTable) -> Figure | None:
    """Plots each row's score and interval beside the paper's, or returns None without results."""
    panels = []
    for panel in table.panels:
        found = {
            row: study.under(row.reading).finished(panel.setting, row.method) for row in panel.rows
        }
        if records := {row: record for row, record in found.items() if record}:
            panels.append((panel.setting, records))
    if not panels:
        return None
    tallest = max(len(records) for _, records in panels)
    longest = max(len(label_of(row)) for _, records in panels for row in records)
    width = max(9, (3.6 + 0.065 * longest) * len(panels))  # In inches; the legend needs 9.
    figure = Figure(figsize=(width, 1.7 + 0.25 * tallest), layout="constrained")
    grid = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (setting, records) in zip(grid, panels, strict=True):
        _draw(axes, records)
        axes.set_title(study.settings[setting].title.split(". ")[0], fontsize=10, loc="right")
    figure.suptitle(f"{table.title}, at the {study.budget} budget")
    marks = {
        label: handle
        for axes in grid
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(marks.values(), marks.keys(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def curves_plot(study: Study, table: PaperTable) -> Figure | None:
    """Draws each seed's scores against the steps. Without tracked runs, it gives None."""
    records = {
        label_of(row): record
        for panel in table.panels
        for row in panel.rows
        if not row.reading
        and (record := study.finished(panel.setting, row.method))
        and "curve" in record.seeds[0]
    }
    if not records:
        return None
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    new, known = figure.subplots(1, 2)
    metric = next(iter(records.values())).metric
    for place, (label, tracked) in enumerate(records.items()):
        for seed, run in enumerate(tracked.seeds):
            steps, test, before = np.transpose(run["curve"])
            style = f"C{place}{'--' if seed else '-'}"
            new.plot(steps, unit_of(metric) * test, style, label=None if seed else label)
            known.plot(steps, unit_of(metric) * before, style)
    titles = ("New tasks, after adaptation", "Training tasks, before adaptation")
    for axes, title in zip((new, known), titles, strict=True):
        axes.set(title=title, xlabel="outer steps", xlim=(0, None))
        axes.set_ylabel(METRICS[metric].removeprefix("test "))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{table.title}, at the {study.budget} budget")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _draw(axes: Axes, records: dict[Row, Record]) -> None:
    """Draws one panel, with an error bar for each row and a cross at the paper's figure."""
    for place, (row, record) in enumerate(records.items()):
        found, unit = score(record), unit_of(record.metric)
        colour, label = "C0", "ours, with a 95% interval over tasks, and seeds if several"
        if row.method in NOT_THE_PAPERS:
            colour, label = "C2", "a row that the paper lacks"
        mean, width = unit * found.mean, unit * found.width
        axes.errorbar(mean, place, xerr=width, fmt="o", color=colour, label=label)
        if row.published:
            figure = float(row.published.split()[0].rstrip(";"))
            axes.plot(figure, place, "x", color="C1", label="the paper, at its own budget")
        axes.set_xlabel(METRICS[record.metric])
    axes.set_yticks(range(len(records)), [label_of(row) for row in records], fontsize=9)
    axes.set(xlim=(0, None), ylim=(len(records) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
