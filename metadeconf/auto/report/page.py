"""The audit as one HTML page. Users' text is escaped, and is never drawn into a plot."""

import base64
import io
from typing import TYPE_CHECKING

import jinja2
import numpy as np
from matplotlib.figure import Figure

from metadeconf.analysis.evaluation import Estimate
from metadeconf.analysis.plots import audit_bars
from metadeconf.auto.selection.results import Results

if TYPE_CHECKING:
    from metadeconf.auto.auditing import Audit

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("metadeconf.auto.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
# Scores further apart than this factor get a logarithmic axis.
_WIDE_RANGE = 20


def report_page(audit: "Audit", results: Results) -> str:
    figures = {
        "audit": audit_bars(audit.report),
        "plain": audit.plain_maml and audit_bars(audit.plain_maml),
        "candidates": _candidates(results),
        "curves": _curves(results),
        "sample": _sample(results),
    }
    plots = {name: figure and _as_address(figure) for name, figure in figures.items()}
    return _TEMPLATES.get_template("page.html").render(audit=audit, results=results, plots=plots)


def _as_address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"


def _candidates(results: Results) -> Figure:
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(results.candidates)), layout="constrained")
    axes = figure.subplots()
    names = [candidate["method"] for candidate in results.candidates]
    for shift, split in ((-0.15, "validation"), (0.15, "test")):
        means, spreads, _ = np.array(
            [Estimate.from_dict(some[split]) for some in results.candidates]
        ).T
        axes.errorbar(means, np.arange(len(names)) + shift, xerr=spreads, fmt="o", label=split)
    axes.set_yticks(range(len(names)), names)
    axes.get_yticklabels()[names.index(results.method)].set_fontweight("bold")
    axes.invert_yaxis()
    axes.set(xlabel=f"{results.metric}, with 95% intervals", xscale=_scale(means))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def _curves(results: Results) -> Figure | None:
    histories = {some["method"]: some["history"] for some in results.candidates if some["history"]}
    if not histories:
        return None
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    scores: list[float] = []
    for method, history in histories.items():
        points = np.array([[record["step"], record["validation"]] for record in history], float)
        axes.plot(
            *points.T, marker=".", label=method, linewidth=3 if method == results.method else 1
        )
        scores.extend(points[:, 1])
    axes.set(xlabel="outer step", ylabel=f"validation {results.metric}", yscale=_scale(scores))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _sample(results: Results) -> Figure | None:
    if not results.sample:
        return None
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    labels, predictions = np.array(results.sample, float).T
    axes.scatter(labels, predictions, s=10, alpha=0.6)
    axes.axline((labels.mean(), labels.mean()), slope=1, color="grey", linestyle=":")
    axes.set(xlabel="label", ylabel="prediction")
    return figure


def _scale(scores: np.ndarray | list[float]) -> str:
    low, high = np.nanmin(scores), np.nanmax(scores)
    return "log" if low > 0 and high > _WIDE_RANGE * low else "linear"
