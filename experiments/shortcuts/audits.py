"""Fits plain MAML with and without a shortcut, and counts how often the audit tells the truth."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import metadeconf as md
from experiments.datasets.grouped_tables import GroupedTable
from metadeconf import auto
from metadeconf.tools import without_non_finite, write_json

Record = dict[str, Any]
# Plain MAML takes this many steps in a default fit of a small table.
STEPS = 1200
# A shortcut that raises the error on new tasks by this share should be flagged. The threshold is a
# judgement.
HARMFUL = 0.1
_LIKELIHOODS = {"count": "count", "positive": "positive", "nonnegative": "positive"}


def cached_record(path: Path, compute: Callable[[], Record]) -> Record:
    """Returns the JSON record at `path`, and first computes and writes it if it is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, without_non_finite(compute()))
    return json.loads(path.read_bytes())


def audited_maml(table: GroupedTable, seed: int, steps: int, **options: Any) -> Record:
    """Fits plain MAML on the known tasks. Returns its audit, and its error on the new ones."""
    options |= {"likelihood": _LIKELIHOODS.get(table.kind or "")} | table.roles
    results = auto.fit(table.train, method="maml", steps=steps, seed=seed, verbose=False, **options)
    with warnings.catch_warnings(action="ignore", category=auto.DataWarning):
        predictions = results.predict(
            support=table.support, query=table.query.drop(columns=table.target)
        )
    column = "prediction" if table.positive is None else f"probability_{table.positive}"
    error = table.error(predictions[column].to_numpy(float))
    return {"error": error} | findings(results.audit().report)


def findings(report: md.Report) -> Record:
    """Returns an audit's verdict, the columns that it blames, and the cost that it states."""
    return {
        "verdict": report.verdict,
        "columns": report.columns,
        "cost": report.cost and report.cost._asdict(),
    }


def true_cost(with_shortcut: list[Record], without: list[Record]) -> float:
    """Returns the share by which the shortcut raises the error, averaged over the seeds."""
    errors = [
        np.mean([record["error"] for record in records]) for records in (with_shortcut, without)
    ]
    return float(errors[0] / errors[1] - 1)


def audits_beside_truth(
    with_shortcut: list[Record], without: list[Record], planted: list[str]
) -> list[Record]:
    """Returns a row for each seed, with its audit's findings beside the shortcut's true cost.

    `planted` names the shortcut's columns.
    """
    truth = true_cost(with_shortcut, without)
    return [
        {
            "true cost": truth,
            "verdict": record["verdict"],
            "named first": bool(record["columns"]) and record["columns"][0] in planted,
            **dict(
                zip(
                    ("cost", "low", "high"),
                    md.Effect(**record["cost"]) if record["cost"] else (np.nan,) * 3,
                    strict=True,
                )
            ),
        }
        for record in with_shortcut
    ]


def in_percent(rows: pd.DataFrame) -> str:
    """Formats a table with its fractions as percentages."""
    return rows.to_string(index=False, float_format="{:.0%}".format, na_rep="")


def detection_summary(rows: pd.DataFrame) -> str:
    """Says how often the audit found a harmful shortcut, given rows from `audits_beside_truth`."""
    harmful, stated = rows[rows["true cost"] >= HARMFUL], rows.dropna(subset="cost")
    flagged = harmful[harmful.verdict == "memorized"]
    held = stated["true cost"].between(stated.low, stated.high)
    return (
        f"The shortcut raises the error by {HARMFUL:.0%} or more in {len(harmful)} of {len(rows)} "
        f"fits. Of those, {len(flagged)} are flagged, and {harmful['named first'].sum()} name one "
        f"of its columns first.\nThe stated cost's interval holds the true one in {held.sum()} of "
        f"{len(stated)} fits."
    )
