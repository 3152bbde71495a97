"""Scores the default `metadeconf fit` and its rivals on real tables of many small tasks.

python -m experiments.real_tables --data_dir=DIR --workdir=runs/real_tables
"""

import functools
import json
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from experiments.benchmarks.rivals.chronos_series import UnavailableError
from experiments.benchmarks.rivals.forecasts import FORECAST_RIVALS
from experiments.benchmarks.rivals.points import POINT_RIVALS
from experiments.datasets.downloads import data_folder
from experiments.datasets.grouped_tables import Forecast, GroupedTable, grouped_tables
from experiments.harness.flags import Flags
from experiments.timing.processes import in_own_process
from metadeconf import auto
from metadeconf.base.errors import require_choice, short_errors
from metadeconf.base.files import without_non_finite, write_json

Record = dict[str, Any]

STUDIES = ("rivals", "fit", "shortcut")
# Each score's title, and what follows a method's name in the key under which it is recorded.
SCORES = {"error": "", "interval score": ", interval", "error with no support rows": ", no support"}
_RIVALS = list(POINT_RIVALS | FORECAST_RIVALS)
_RATIO = "fit / best rival"


def study_point_rivals(table: GroupedTable) -> Record:
    """Scores all rivals on a table that states no kind of label."""
    predictions = {name: rival(table) for name, rival in POINT_RIVALS.items()}
    return {name: table.error(made) for name, made in predictions.items() if made is not None}


def study_forecast_rival(table: GroupedTable, name: str) -> Record:
    """Scores one rival with the new tasks' support rows, and again without them."""
    made, unaided = (FORECAST_RIVALS[name](part) for part in (table, table.without_support()))
    if made is None:
        return {}
    return _scores(table, name, made.mean, made.ends, None if unaided is None else unaided.mean)


def study_fit(table: GroupedTable, folder: Path) -> Record:
    """Fits on the known tasks alone, and then predicts the new ones."""
    shutil.rmtree(folder, ignore_errors=True)  # A fit that resumes could not be timed.
    started = time.perf_counter()
    results = auto.fit(table.train, workdir=folder, verbose=False, **table.roles)
    seconds = time.perf_counter() - started
    query = table.query.drop(columns=table.target)
    with warnings.catch_warnings(action="ignore", category=auto.DataWarning):
        made = results.predict(support=table.support, query=query)
        unaided = results.predict(query=query)
    return prediction_scores(table, made, unaided) | {
        "likelihood": results.likelihood,
        "seconds": round(seconds),
        "MAML's audit": results.audits.get("maml", {}).get("verdict"),
    }


def prediction_scores(table: GroupedTable, made: pd.DataFrame, unaided: pd.DataFrame) -> Record:
    """Scores what `predict` returned with the support rows, and what it returned without them."""
    if table.positive is not None:
        chances = [rows[f"probability_{table.positive}"].to_numpy() for rows in (made, unaided)]
        base_rate = table.error(table.labels(table.train).mean())
        return _scores(table, "fit", chances[0], None, chances[1]) | {"base rate": base_rate}
    columns = ["prediction", "prediction_low", "prediction_high"]
    adapted, prior = (Forecast(*rows[columns].to_numpy(float).T) for rows in (made, unaided))
    scores = _scores(table, "fit", adapted.mean, adapted.ends, prior.mean)
    impossible = table.impossible(*adapted, *prior)
    return scores | table.interval_shares(*adapted.ends) | {"impossible": impossible}


def study_shortcut(table: GroupedTable, folder: Path) -> Record:
    """Repeats the `fit` study with a random code for each task among the inputs."""
    scores = study_fit(table.with_shortcut(), folder)
    return {f"{name}, with a code": scores[name] for name in ("fit", "MAML's audit")}


def recorded(study: str, table: GroupedTable, name: str, workdir: Path) -> Record:
    """A study's scores on the table of that name. It runs only the parts that have no record."""
    stem = f"{name}-{study}"
    parts: dict[str, Callable[[], Record]]
    if study != "rivals":
        run = study_fit if study == "fit" else study_shortcut
        parts = {stem: functools.partial(in_own_process, run, table, workdir / stem)}
    elif table.kind is None:
        parts = {stem: functools.partial(study_point_rivals, table)}
    else:
        parts = {
            f"{stem}-{rival.replace(' ', '_')}": functools.partial(
                study_forecast_rival, table, rival
            )
            for rival in FORECAST_RIVALS
        }
    scores: Record = {}
    for part, compute in parts.items():
        record = workdir / f"{part}.json"
        try:
            if not record.exists():
                write_json(record, without_non_finite(compute()))
        except UnavailableError as error:
            print(f"Skipped {part}, so the best rival may be missing: {error}", file=sys.stderr)
        else:
            scores |= json.loads(record.read_bytes())
    return scores


def comparison(rows: pd.DataFrame, suffix: str) -> pd.DataFrame:
    """One score of each method on each table, the best rival's, and that of `fit` over it."""
    methods = {name + suffix: name for name in (*_RIVALS, "fit")}
    scores = rows.filter(items=methods).rename(columns=methods).astype(float)
    if len((rivals := scores.filter(items=_RIVALS)).columns):
        scores["best rival"] = rivals.min(axis=1)
        if "fit" in scores:
            scores[_RATIO] = scores.fit / scores["best rival"]
    return scores


def summary(scores: dict[str, Record]) -> str:
    """A table for each score, and one of all else that the finished studies recorded."""
    rows = pd.DataFrame.from_dict(scores, orient="index")
    sections = []
    for title, suffix in SCORES.items():
        compared = comparison(rows, suffix)
        if not compared.empty:
            sections.append(f"{title.capitalize()}\n{_printed(compared)}{_verdict(compared)}")
    scored = [name + suffix for name in (*_RIVALS, "fit") for suffix in SCORES.values()]
    details = rows.drop(columns=scored, errors="ignore")
    if "fit" in rows and "fit, with a code" in rows:
        details["rise with a code"] = rows["fit, with a code"] / rows.fit - 1
    if not details.empty:
        sections.append(f"Details of fit\n{_printed(details)}")
    return "\n\n".join(sections)


def _scores(
    table: GroupedTable,
    method: str,
    means: np.ndarray,
    ends: tuple[np.ndarray, np.ndarray] | None,
    unaided_means: np.ndarray | None,
) -> Record:
    values = (
        table.error(means),
        None if ends is None else table.interval_score(*ends),
        None if unaided_means is None else table.error(unaided_means),
    )
    pairs = zip(SCORES.values(), values, strict=True)
    return {method + suffix: value for suffix, value in pairs if value is not None}


def _verdict(compared: pd.DataFrame) -> str:
    """A line on the ratios of `fit` to the best rival, or nothing if there are none."""
    if _RATIO not in compared:
        return ""
    # A score that was not finite is recorded as null, and must not improve the mean.
    ratios = compared[_RATIO][compared["best rival"].notna()].fillna(np.inf)
    return (
        f"\n{_RATIO}: geometric mean {stats.gmean(ratios):.3f}; "
        f"worst {ratios.max():.3f}, on {ratios.idxmax()}"
    )


def _printed(rows: pd.DataFrame) -> str:
    return rows.to_string(float_format="{:.4g}".format, na_rep="")


def main(arguments: Sequence[str]) -> None:
    define = Flags("real_tables")
    define.path("data_dir", "The folder of the tables; see experiments/README.md.")
    define.path(
        "workdir", "Holds each fit and its score, so that a run resumes.", "runs/real_tables"
    )
    define.words("tables", "A comma list of names; all tables if unset.")
    define.words("studies", f"A comma list of {', '.join(STUDIES)}.", "rivals,fit")
    define.choice(
        "split",
        "The tasks to score: the new ones, or a third of the known.",
        ("test", "validation"),
    )
    with short_errors():
        flags = define.parse(arguments, __doc__)
        tables = grouped_tables(data_folder(flags.data_dir, "tables"))
        scores: dict[str, Record] = {name: {} for name in flags.tables or tables}
        for name in scores:
            require_choice("table", name, tables)
        for study in flags.studies:
            require_choice("study", study, STUDIES)
        workdir = Path(flags.workdir)
        if flags.split == "validation":
            tables = {name: table.for_validation() for name, table in tables.items()}
            workdir /= "validation"
        for study in flags.studies:
            for name in scores:
                scores[name] |= recorded(study, tables[name], name, workdir)
        print(summary(scores))


if __name__ == "__main__":
    main(sys.argv[1:])
