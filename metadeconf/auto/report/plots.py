"""The report's plots. Each function returns None if the results lack the data for its plot.

Users' text is never drawn into a plot, so it cannot be misread as markup.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from metadeconf.auto.evaluation.findings import Findings
from metadeconf.auto.predictors.base import LEVEL

# The colours: blue, grey, orange and near black.
_MODEL, _REFERENCE, _SUPPORT, _LABEL = "#2b6cb0", "#718096", "#dd6b20", "#1c2430"
# Scores further apart than this factor get a logarithmic axis. It is a rule of thumb.
_WIDE_RANGE = 20


def example_tasks(results: Findings) -> Figure | None:
    """Plots a few test tasks: support rows, predictions with any intervals, and true labels."""
    tasks = results.plots.get("tasks")
    if not tasks:
        return None
    columns = min(len(tasks), 3)
    lines = -(-len(tasks) // columns)
    figure = Figure(figsize=(9, 0.8 + 2.3 * lines), layout="constrained")
    for place, task in enumerate(tasks, start=1):
        axes, shots = _tidy(figure.add_subplot(lines, columns, place)), task["shots"]
        places, labels = np.array(task["places"]), np.array(task["labels"], float)
        order = places[shots:].argsort()
        query_places = places[shots:][order]
        if task["bounds"]:
            ends = np.array(task["bounds"], float)[order].T
            band: dict[str, Any] = {
                "color": _MODEL,
                "alpha": 0.18,
                "linewidth": 4,
                "label": f"{LEVEL:.0%} interval",
            }
            axes.vlines(query_places, *ends, **band)
        axes.plot(
            query_places,
            np.array(task["predictions"], float)[order],
            ".-",
            color=_MODEL,
            label="prediction",
        )
        axes.plot(places[shots:], labels[shots:], ".", color=_LABEL, label="true label")
        axes.plot(
            places[:shots], labels[:shots], "D", color=_SUPPORT, markersize=5, label="support row"
        )
        axes.set_xticks([])
    sequence = (
        "in order of time" if tasks[0]["ordered"] else "from the lowest prediction to the highest"
    )
    figure.supxlabel(f"a task's rows, {sequence}", fontsize="medium")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def error_by_shots(results: Findings) -> Figure | None:
    """Plots the test error against the number of support rows, for the model and a reference."""
    curves = results.plots.get("shots")
    if not curves:
        return None
    figure, axes = _single_plot()
    means: list[float] = []
    for (name, points), colour in zip(curves.items(), (_MODEL, _REFERENCE), strict=True):
        shots, mean, spread = (
            np.array([point[field] for point in points], float)
            for field in ("shots", "mean", "ci95")
        )
        axes.plot(shots, mean, "o-", color=colour, label=name)
        axes.fill_between(
            shots,
            np.maximum(mean - spread, mean / 3),
            mean + spread,
            color=colour,
            alpha=0.15,
            linewidth=0,
        )
        means.extend(mean)
    low, high = np.nanmin(means), np.nanmax(means)
    loss = "log loss" if results.metric == "accuracy" else results.metric
    axes.set(xlabel="support rows", ylabel=f"test {loss}")
    axes.set_yscale("log" if low > 0 and high > _WIDE_RANGE * low else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return figure


def reliability(results: Findings) -> Figure | None:
    """Plots calibration: frequency against probability, or coverage against interval width."""
    if not results.plots.get("reliability"):
        return None
    figure, axes = _single_plot()
    claims, outcomes = np.array(results.plots["reliability"], float).T
    axes.plot(claims, outcomes, "o-", color=_MODEL, clip_on=False)
    if results.metric == "accuracy":
        axes.axline((0, 0), slope=1, color=_REFERENCE, linestyle=":")
        axes.set(
            xlabel="predicted probability",
            ylabel="how often the class came",
            xlim=(0, 1),
            ylim=(0, 1),
        )
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.axhline(LEVEL, color=_REFERENCE, linestyle=":")
        lowest = min(np.nanmin(outcomes) - 0.02, 0.7)
        axes.set(
            xlabel="width of the interval", ylabel="how often it held the label", ylim=(lowest, 1)
        )
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    return figure


def labels_and_predictions(results: Findings) -> Figure | None:
    """Plots true labels against predictions, for a sample of test rows."""
    if not results.sample:
        return None
    figure, axes = _single_plot()
    labels, predictions = np.array(results.sample, float).T
    axes.scatter(predictions, labels, s=10, alpha=0.6, color=_MODEL)
    axes.axline((labels.mean(), labels.mean()), slope=1, color=_REFERENCE, linestyle=":")
    axes.set(xlabel="prediction", ylabel="true label")
    return figure


def search_regrets(results: Findings) -> Figure | None:
    """Plots the best label found against the trials, for the highest and for the lowest label."""
    if not (replay := results.plots.get("search")):
        return None
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for place, (goal, policies) in enumerate(replay["regrets"].items(), start=1):
        axes = _tidy(figure.add_subplot(1, 2, place))
        colours = (_MODEL, _SUPPORT, _REFERENCE)
        for (name, regrets), colour in zip(policies.items(), colours, strict=True):
            trials, found = range(1, len(regrets) + 1), 1 - np.array(regrets)
            axes.plot(trials, found, "o-", color=colour, label=name, clip_on=False)
        axes.set(title=f"goal: {goal}", xlabel="trials", ylabel="best found", ylim=(None, 1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend(frameon=False)
    return figure


def input_effect(effect: dict[str, Any]) -> Figure | None:
    """Plots the mean prediction against a numeric column. Categories and dates get a table."""
    if any(isinstance(value, str) for value in effect["values"]):
        return None
    figure = Figure(figsize=(8, 2.2), layout="constrained")
    axes = _tidy(figure.add_subplot())
    axes.plot(effect["values"], np.array(effect["predictions"], float), "o-", color=_MODEL)
    axes.set(ylabel="mean prediction")
    return figure


PLOTS: dict[str, Callable[[Findings], Figure | None]] = {
    "tasks": example_tasks,
    "shots": error_by_shots,
    "reliability": reliability,
    "search": search_regrets,
    "sample": labels_and_predictions,
}


def _single_plot() -> tuple[Figure, Axes]:
    """Returns a new figure with one set of axes."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    return figure, _tidy(figure.add_subplot())


def _tidy(axes: Axes) -> Axes:
    """Hides the top and right borders of the axes, and returns them."""
    axes.spines[["top", "right"]].set_visible(False)
    return axes
