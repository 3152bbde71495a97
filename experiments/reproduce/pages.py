"""Writes tables and plots to a work directory, or into the project's manual."""

import re
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

import metadeconf as md
from experiments.reproduce.markdown import (
    LEGEND,
    checks_text,
    claims_text,
    each_check_text,
    table_text,
)
from experiments.reproduce.methods import READINGS
from experiments.reproduce.plots import curves_plot, table_plot
from experiments.reproduce.study import Study
from experiments.reproduce.tables import TABLES
from metadeconf.tools import replacing, require

_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# Each plot's file is named by its table, followed by this ending.
_PLOTS = {".png": table_plot, "_curves.png": curves_plot}


def write_pages(study: Study, names: Iterable[str], folder: Path) -> None:
    """Writes `NAME.md` and the plots of each named table, and `claims.md`."""
    heading = f"Budget: `{study.budget}`, with {READINGS[study.reading].label}. {LEGEND}"
    for name in names:
        stem = name if study.reading == "primary" else f"{name}-{study.reading}"
        _write(folder / f"{stem}.md", f"{heading}\n\n{table_text(study, TABLES[name])}\n")
        for ending, plot in _PLOTS.items():
            _save(plot(study, TABLES[name]), folder / f"{stem}{ending}")
    blocks = (text(study) for text in (claims_text, checks_text, each_check_text))
    _write(folder / "claims.md", "\n\n".join(blocks) + "\n")


def regenerated(study: Study, page: str) -> str:
    """Returns the page with fresh text from each `<!-- generated: NAME -->` to `<!-- end -->`."""
    blocks = {"checks": checks_text(study), "legend": LEGEND}
    blocks |= {name: table_text(study, table, whole=False) for name, table in TABLES.items()}

    def filled(match: re.Match[str]) -> str:
        require(match[2] in blocks, f"The page asks for {match[2]!r}, which is no table.")
        return f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}"

    return _GENERATED.sub(filled, page)


def read_manual(path: Path) -> str:
    """Returns a page's text, and refuses one that has no generated tables."""
    try:
        page = path.read_text("utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise md.InputError(f"Cannot read {path} ({error}); check --manual.") from error
    require(_GENERATED.search(page), f"{path} has no generated tables; check --manual.")
    return page


def update_manual(study: Study, path: Path) -> None:
    """Regenerates the page's tables, and the plots that it shows as `plots/NAME.png`."""
    page = read_manual(path)
    _write(path, regenerated(study, page))
    for name, table in TABLES.items():
        for ending, plot in _PLOTS.items():
            if f"(plots/{name}{ending})" in page:
                _save(plot(study, table), path.parent / "plots" / f"{name}{ending}")


def _write(path: Path, text: str) -> None:
    """Writes a text file atomically."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _save(figure: Figure | None, path: Path) -> None:
    """Saves a figure atomically, unless it is None."""
    if figure:
        with replacing(path) as draft:
            figure.savefig(draft, dpi=100)
