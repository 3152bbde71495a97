"""The report as one HTML page, which needs no other file. Users' text is escaped."""

import base64
import io

import jinja2
from matplotlib.figure import Figure

from metadeconf.audit.plots import audit_bars, seen_against_held_out
from metadeconf.audit.report import LEGEND, evidence_tables
from metadeconf.auto.evaluation.findings import Findings
from metadeconf.auto.report import text
from metadeconf.auto.report.audit import Audit
from metadeconf.auto.report.plots import PLOTS, input_effect

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("metadeconf.auto.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
# The most rows in the table of important inputs, to keep the page short.
_SHOWN_COLUMNS = 12


def report_page(audit: Audit, results: Findings) -> str:
    """Renders the report as HTML, with its plots embedded."""
    figures = {name: plot(results) for name, plot in PLOTS.items()}
    figures["audit"] = audit_bars(audit.report)
    figures["pairs"], plain = seen_against_held_out(audit.report), audit.plain_maml
    figures["plain"] = (seen_against_held_out(plain) or audit_bars(plain)) if plain else None
    effects = results.plots.get("effects", {})
    curves = {name: input_effect(effect) for name, effect in effects.items()}
    growth = list(results.plots.get("importance", {}).items())[:_SHOWN_COLUMNS]
    return _TEMPLATES.get_template("page.html").render(
        audit=audit,
        results=results,
        text=text,
        evidence_tables=evidence_tables,
        legend=LEGEND,
        plots={name: figure and _as_data_url(figure) for name, figure in figures.items()},
        effects=effects,
        curves={name: figure and _as_data_url(figure) for name, figure in curves.items()},
        importance={name: max(share or 0, 0) for name, share in growth},
    )


def _as_data_url(figure: Figure) -> str:
    """Encodes a figure as a PNG in a data URL."""
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
