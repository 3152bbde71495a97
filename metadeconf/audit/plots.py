"""Plots of a run. They use no pyplot state, so they need no screen."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from metadeconf.audit.measuring import CONDITIONS
from metadeconf.audit.report import Report

# Errors further apart than this factor get logarithmic axes. It is a rule of thumb.
_WIDE_RANGE = 30


def learning_curves(history: Sequence[Mapping[str, float]], metric: str, best_step: int) -> Figure:
    """Plots the outer loss, and the training and validation metric, against the outer step."""

    def column(name: str) -> np.ndarray:
        return np.array([record[name] for record in history], float)

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss_axes, metric_axes = figure.subplots(1, 2)
    steps, validation, spread = column("step"), column("validation"), column("validation_ci95")
    loss_axes.plot(steps, column("loss"), marker=".")
    loss_axes.set(title="Outer loss", ylabel="loss")
    metric_axes.plot(steps, column("train"), marker=".", label="training batches, as trained")
    metric_axes.plot(steps, validation, marker=".", color="C1", label="validation tasks")
    metric_axes.fill_between(steps, validation - spread, validation + spread, color="C1", alpha=0.2)
    metric_axes.axvline(best_step, color="grey", linestyle=":", label="selected")
    metric_axes.set(title="After adaptation", ylabel=metric)
    metric_axes.legend()
    for axes in (loss_axes, metric_axes):
        axes.set_xlabel("outer step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _tidy(axes)
    return figure


def audit_bars(report: Report) -> Figure:
    """Plots the metric under each condition, for training and held-out tasks side by side."""
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(CONDITIONS))
    for shift, label, scores in ((-0.2, "training", report.train), (0.2, "held-out", report.test)):
        means, spreads, _ = np.nan_to_num(np.array(scores), nan=0, posinf=0).T
        bars = axes.bar(places + shift, means, 0.4, yerr=spreads, capsize=3, label=f"{label} tasks")
        axes.bar_label(bars, [f"{estimate.mean:.3g}" for estimate in scores], padding=2)
    axes.set_xticks(places, list(CONDITIONS.values()))
    axes.set(title=f"Verdict: {report.verdict}", ylabel=f"{report.metric}, with 95% intervals")
    axes.margins(y=0.12)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    _tidy(axes)
    return figure


def seen_against_held_out(report: Report) -> Figure | None:
    """Plots each task's error. A task above the diagonal does worse when it is held out."""
    points = np.array(report.tasks, float).reshape(-1, 2)
    points = points[np.isfinite(points).all(1)]
    if not points.any():
        return None
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    axes.scatter(points[:, 0], points[:, 1], s=12, alpha=0.6, clip_on=False)
    ends = points.min(), points.max()
    axes.plot(ends, ends, color="grey", linestyle=":")
    scale = "log" if 0 < _WIDE_RANGE * ends[0] < ends[1] else "linear"
    axes.set(xscale=scale, xlabel="error of the models that trained on the task")
    axes.set(yscale=scale, ylabel="error of the model that held it out")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _tidy(axes: Axes) -> None:
    """Starts the y axis at 0, and hides the top and right borders."""
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
