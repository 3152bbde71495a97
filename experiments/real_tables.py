"""Scores the default `metadeconf fit` and its rivals on real tables of many small tasks.

python -m experiments.real_tables --data_dir=DIR --workdir=runs/real_tables
"""

import json
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.benchmarks.rivals import RIVALS
from experiments.datasets.downloads import data_folder
from experiments.datasets.grouped_tables import GroupedTable, grouped_tables
from experiments.harness.flags import Flags
from experiments.timing.processes import in_own_process
from metadeconf import auto
from metadeconf.base.errors import require_choice, short_errors
from metadeconf.base.files import write_json


def study_rivals(table: GroupedTable, folder: Path) -> dict[str, Any]:
    predictions = {name: rival(table) for name, rival in RIVALS.items()}
    return {name: table.error(made) for name, made in predictions.items() if made is not None}


def study_fit(table: GroupedTable, folder: Path) -> dict[str, Any]:
    """Fits on the known tasks alone, and then predicts the new ones."""
    shutil.rmtree(folder, ignore_errors=True)  # A fit that resumes could not be timed.
    started = time.perf_counter()
    results = auto.fit(table.train, workdir=folder, verbose=False, **table.roles)
    seconds = time.perf_counter() - started
    with warnings.catch_warnings(action="ignore", category=auto.DataWarning):
        made = results.predict(support=table.support, query=table.query.drop(columns=table.target))
    if table.positive is None:
        covered = table.query[table.target].between(made.prediction_low, made.prediction_high)
        scores = {"fit": table.error(made.prediction.to_numpy())}
        scores["coverage"] = table.mean_over_tasks(covered.to_numpy())
    else:
        scores = {"fit": table.error(made[f"probability_{table.positive}"].to_numpy())}
        scores["base rate"] = table.error(table.labels(table.train).mean())
    return scores | {"seconds": round(seconds), "MAML's audit": results.audits["maml"]["verdict"]}


def study_shortcut(table: GroupedTable, folder: Path) -> dict[str, Any]:
    """The same, with a random code for each task among the inputs."""
    scores = study_fit(table.with_shortcut(), folder)
    return {f"{name}, with a code": scores[name] for name in ("fit", "MAML's audit")}


STUDIES: dict[str, Callable[[GroupedTable, Path], dict[str, Any]]] = {
    "rivals": study_rivals,
    "fit": study_fit,
    "shortcut": study_shortcut,
}


def summary(scores: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """A row for each table, with the comparisons that the finished studies allow."""
    rows = pd.DataFrame.from_dict(scores, orient="index")
    if "fit" in rows and (rivals := [name for name in RIVALS if name in rows]):
        rows["lead over the best rival"] = 1 - rows.fit / rows[rivals].min(axis=1)
    if "fit" in rows and "fit, with a code" in rows:
        rows["rise with a code"] = rows["fit, with a code"] / rows.fit - 1
    return rows


def main(arguments: Sequence[str]) -> None:
    define = Flags("real_tables")
    define.path("data_dir", "The folder of the tables; see experiments/README.md.")
    define.path(
        "workdir", "Holds each fit and its score, so that a run resumes.", "runs/real_tables"
    )
    define.words("tables", "A comma list of names; all tables if unset.")
    define.words("studies", f"A comma list of {', '.join(STUDIES)}.", "rivals,fit")
    with short_errors():
        flags = define.parse(arguments, __doc__)
        tables = grouped_tables(data_folder(flags.data_dir, "tables"))
        scores: dict[str, dict[str, Any]] = {name: {} for name in flags.tables or tables}
        for name in scores:
            require_choice("table", name, tables)
        for study in flags.studies:
            require_choice("study", study, STUDIES)
        for study in flags.studies:
            for name in scores:
                record = Path(flags.workdir, f"{name}-{study}.json")
                if not record.exists():
                    write_json(
                        record, in_own_process(STUDIES[study], tables[name], record.with_suffix(""))
                    )
                scores[name] |= json.loads(record.read_bytes())
        print(summary(scores).to_string(float_format="{:.4g}".format, na_rep=""))


if __name__ == "__main__":
    main(sys.argv[1:])
