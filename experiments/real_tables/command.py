"""Scores the default `metadeconf fit` and its rivals on real tables of many small tasks.

python -m experiments.real_tables --data_dir=DIR --workdir=runs/real_tables
"""

import functools
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from scipy import stats

from experiments.datasets.downloads import data_folder
from experiments.datasets.grouped_tables import SHORTCUTS, Forecast, GroupedTable, grouped_tables
from experiments.harness.flags import Flags
from experiments.harness.isolation import in_own_process
from experiments.real_tables.rivals.chronos_series import UnavailableError
from experiments.real_tables.rivals.forecasts import FORECAST_RIVALS
from experiments.real_tables.rivals.points import POINT_RIVALS
from experiments.shortcuts.audits import (
    STEPS,
    Record,
    audited_maml,
    audits_beside_truth,
    cached_record,
    detection_summary,
    in_percent,
    true_cost,
)
from metadeconf import auto
from metadeconf.tools import require_choice, short_errors

STUDIES = ("rivals", "fit", "shortcut", "unaudited", "audit")
# Each score's title, and what follows a method's name in the key under which it is recorded.
SCORES = {"error": "", "interval score": ", interval", "error with no support rows": ", no support"}
_RIVALS = list(POINT_RIVALS | FORECAST_RIVALS)
_RATIO = "fit / best rival"


def study_point_rivals(table: GroupedTable) -> Record:
    """Scores all rivals on a table that states no kind of label."""
    predictions = {name: rival(table) for name, rival in POINT_RIVALS.items()}
    return {name: table.error(means) for name, means in predictions.items() if means is not None}


def study_forecast_rival(table: GroupedTable, name: str) -> Record:
    """Scores one rival with the new tasks' support rows, and again without them."""
    started = time.perf_counter()
    if (forecast := FORECAST_RIVALS[name](table)) is None:
        return {}
    timed = {f"{name}'s seconds": round(time.perf_counter() - started, 1)}
    unaided = FORECAST_RIVALS[name](table.without_support())
    return timed | _scores(table, name, forecast.mean, forecast.ends, unaided and unaided.mean)


def study_fit(table: GroupedTable, folder: Path) -> Record:
    """Fits on the known tasks alone, and then predicts the new ones."""
    shutil.rmtree(folder, ignore_errors=True)  # A fit that resumes could not be timed.
    started = time.perf_counter()
    results = auto.fit(table.train, workdir=folder, verbose=False, **table.roles)
    seconds = time.perf_counter() - started
    query = table.query.drop(columns=table.target)
    with warnings.catch_warnings(action="ignore", category=auto.DataWarning):
        predictions = results.predict(support=table.support, query=query)
        unaided = results.predict(query=query)
    return prediction_scores(table, predictions, unaided) | {
        "likelihood": results.likelihood,
        "seconds": round(seconds, 1),
        "blend": " ".join(results.weights),
        "audit": results.audits.get(results.method, {}).get("verdict"),
        "MAML's audit": results.audits.get("maml", {}).get("verdict"),
    }


def prediction_scores(
    table: GroupedTable, predictions: pd.DataFrame, unaided: pd.DataFrame
) -> Record:
    """Scores what `predict` returned with the support rows, and what it returned without them."""
    if table.positive is not None:
        chances = [
            rows[f"probability_{table.positive}"].to_numpy() for rows in (predictions, unaided)
        ]
        base_rate = table.error(table.labels(table.train).mean())
        return _scores(table, "fit", chances[0], None, chances[1]) | {"base rate": base_rate}
    columns = ["prediction", "prediction_low", "prediction_high"]
    adapted, prior = (Forecast(*rows[columns].to_numpy(float).T) for rows in (predictions, unaided))
    scores = _scores(table, "fit", adapted.mean, adapted.ends, prior.mean)
    impossible = table.impossible(*adapted, *prior)
    return scores | table.interval_shares(*adapted.ends) | {"impossible": impossible}


def study_shortcut(table: GroupedTable, folder: Path) -> Record:
    """Repeats the `fit` study with a random code for each task among the inputs."""
    scores = study_fit(table.with_shortcut(), folder)
    return {f"{name}, with a code": scores[name] for name in ("fit", "MAML's audit")}


def study_unaudited(table: GroupedTable, folder: Path) -> Record:
    """Times the `fit` study again without its audit."""
    with mock.patch("metadeconf.auto.evaluation.final_scores._audits", return_value={}):
        return {"seconds without the audit": study_fit(table, folder)["seconds"]}


def study_audit(tables: dict[str, GroupedTable], seeds: int, workdir: Path) -> str:
    """Audits plain MAML on each table as it is, and with each kind of shortcut planted in it.

    A table that is flagged as it is gets fitted again without the named columns.
    """

    def fits(name: str, kind: str, ignore: Sequence[str] = ()) -> list[Record]:
        table = tables[name].with_shortcut(kind) if kind in SHORTCUTS else tables[name]
        return [
            cached_record(
                workdir / f"{name}-audit-{kind}-{seed}.json",
                functools.partial(audited_maml, table, seed, STEPS, ignore=ignore),
            )
            for seed in range(seeds)
        ]

    plain, planted = [], []
    for name, table in tables.items():
        as_it_is = fits(name, "plain")
        first = audits_beside_truth(as_it_is, as_it_is, [])[0] | {"true cost": np.nan}
        if first["verdict"] == "memorized":
            first["true cost"] = true_cost(as_it_is, fits(name, "without", as_it_is[0]["columns"]))
        plain.append(
            {"table": name} | first | {"named first": ", ".join(as_it_is[0]["columns"][:3])}
        )
        for kind in SHORTCUTS:
            added = list(table.with_shortcut(kind).train.columns.difference(table.train.columns))
            rows = audits_beside_truth(fits(name, kind), as_it_is, added)
            planted += [{"table": f"{name}:{kind}"} | row for row in rows]
    frames = pd.DataFrame(plain), pd.DataFrame(planted)
    listing = "As they are\n{}\n\nWith a shortcut\n{}\n\n".format(*map(in_percent, frames))
    return listing + detection_summary(frames[1])


def study_scores(study: str, table: GroupedTable, name: str, workdir: Path) -> Record:
    """Returns a study's scores on one table, and runs only the parts that have no stored record."""
    stem = f"{name}-{study}"
    parts: dict[str, Callable[[], Record]]
    if study != "rivals":
        run = {"fit": study_fit, "shortcut": study_shortcut, "unaudited": study_unaudited}[study]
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
        try:
            scores |= cached_record(workdir / f"{part}.json", compute)
        except UnavailableError as error:
            print(f"Skipped {part}, so the best rival may be missing: {error}", file=sys.stderr)
    return scores


def comparison(rows: pd.DataFrame, suffix: str) -> pd.DataFrame:
    """Tabulates one score by table and method, with the ratio of `fit` to the best rival."""
    methods = {name + suffix: name for name in (*_RIVALS, "fit")}
    scores = rows.filter(items=methods).rename(columns=methods).astype(float)
    if len((rivals := scores.filter(items=_RIVALS)).columns):
        scores["best rival"] = rivals.min(axis=1)
        if "fit" in scores:
            scores[_RATIO] = scores.fit / scores["best rival"]
    return scores


def summary(scores: dict[str, Record]) -> str:
    """Formats a table for each score, and one of all else that the finished studies recorded."""
    rows = pd.DataFrame.from_dict(scores, orient="index")
    sections = []
    for title, suffix in SCORES.items():
        compared = comparison(rows, suffix)
        if not compared.empty:
            sections.append(f"{title.capitalize()}\n{_formatted(compared)}{_verdict(compared)}")
    scored = [name + suffix for name in (*_RIVALS, "fit") for suffix in SCORES.values()]
    details = rows.drop(columns=scored, errors="ignore")
    if "fit" in rows and "fit, with a code" in rows:
        details["rise with a code"] = rows["fit, with a code"] / rows.fit - 1
    if not details.empty:
        sections.append(f"Details of fit\n{_formatted(details)}")
    return "\n\n".join(sections)


def _scores(
    table: GroupedTable,
    method: str,
    means: np.ndarray,
    ends: tuple[np.ndarray, np.ndarray] | None,
    unaided_means: np.ndarray | None,
) -> Record:
    """Returns a method's `SCORES`, leaving out those whose predictions are None."""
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


def _formatted(rows: pd.DataFrame) -> str:
    """Formats a table with four significant digits."""
    return rows.to_string(float_format="{:.4g}".format, na_rep="")


def main(arguments: Sequence[str]) -> None:
    """Runs the chosen studies on the chosen tables, and prints the comparison."""
    define = Flags("real_tables")
    define.path("data_dir", "The folder of the tables; see experiments/README.md.")
    define.path(
        "workdir", "Holds each fit and its score, so that a run resumes.", "runs/real_tables"
    )
    define.words("tables", "A comma list of names; all tables if unset.")
    define.words("studies", f"A comma list of {', '.join(STUDIES)}.", "rivals,fit")
    define.count("seeds", "The seeds under which the audit study fits each table.", 2)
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
            if study == "audit":
                print(study_audit({name: tables[name] for name in scores}, flags.seeds, workdir))
                continue
            for name in scores:
                scores[name] |= study_scores(study, tables[name], name, workdir)
        print(summary(scores))
