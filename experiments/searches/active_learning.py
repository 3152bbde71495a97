"""Scores `suggest` where it picks support rows to learn from, and where it screens molecules."""

from pathlib import Path

import numpy as np
import pandas as pd

import metadeconf as md
from experiments.benchmarks import fsmol_protocol
from experiments.datasets.grouped_tables import GroupedTable
from experiments.datasets.splits import FOLDS
from experiments.shortcuts.audits import Record
from metadeconf import auto
from metadeconf.sources.molecules import descriptions

# Each task's error with random support sets is averaged over this many draws, a round choice.
_DRAWS = 10
# A screen tests this many batches of this many molecules in each assay. Both are round choices.
_ROUNDS, _BATCH = 6, 8
SUGGEST, UNAIDED = "suggest", "no-support ranking"


def study_learning(table: GroupedTable, folder: Path) -> Record:
    """Compares the support rows that `suggest` picks with random ones, by the query error.

    Picks each new task's support rows from half of its rows, and scores on the other half.
    """
    results = auto.fit(table.train, workdir=folder, verbose=False, **table.roles)
    rows = pd.concat([table.support, table.query]).sample(frac=1, random_state=0)
    by_task = rows.groupby(table.task)
    rows = rows[by_task[table.target].transform("size") > 2 * table.shots]
    in_pool = rows.groupby(table.task).cumcount() % 2 == 0
    pool, query = rows[in_pool], rows[~in_pool]

    def errors(support: pd.DataFrame) -> pd.Series:
        predictions = results.predict(support=support, query=query, intervals=False)
        return (
            np.square(predictions.prediction - predictions[table.target])
            .groupby(predictions[table.task])
            .mean()
        )

    unlabelled = pool.drop(columns=table.target)
    picked = results.suggest(candidates=unlabelled, count=table.shots, goal="learn")
    chosen = errors(pool.loc[picked.index])
    draws = (pool.groupby(table.task).sample(table.shots, random_state=at) for at in range(_DRAWS))
    random = pd.concat(map(errors, draws), axis=1).mean(axis=1)
    saving = md.Estimate.of(((random - chosen) / random.mean()).to_numpy())
    scores = {"tasks": len(chosen), "chosen": chosen.mean(), "random": random.mean()}
    return scores | {"share saved": saving.mean, "its 95% margin": saving.ci95}


def study_screening(data: Path, folder: Path, split: str) -> Record:
    """Counts the actives that a few batches find in each assay, starting from no labels."""
    table, fit, is_new = fsmol_protocol.fit_training_assays(data, folder, "auto")
    table = table.drop_duplicates(["assay", "smiles"])
    tuning, rows = (
        table.loc[table.fold == FOLDS[name], ["assay", "smiles", "active"]]
        for name in ("validation", split)
    )
    noise = max(
        fsmol_protocol.NOISES, key=lambda noise: _actives_found_by_process(tuning, noise).mean()
    )
    results, pool = auto.load(fit), rows.drop(columns="active")
    tried = rows[:0]
    for _ in range(_ROUNDS):
        picked = results.suggest(support=tried, candidates=pool, count=_BATCH)
        tried = pd.concat([tried, rows.loc[picked.index]])
    ranked = results.predict(query=pool).sort_values("probability_1", ascending=False)
    first = rows.loc[ranked.groupby("assay").head(_ROUNDS * _BATCH).index]
    found = pd.DataFrame(
        {
            SUGGEST: tried.groupby("assay").active.sum(),
            UNAIDED: first.groupby("assay").active.sum(),
            fsmol_protocol.PROCESS: _actives_found_by_process(rows, noise),
            "random": _ROUNDS * _BATCH * rows.groupby("assay").active.mean(),
        }
    )
    new = is_new[found.index]
    groups = {"all": found, "of known molecules": found[~new], "of new molecules": found[new]}
    return {
        f"{name} ({len(counts)} assays)": _screening_summary(counts)
        for name, counts in groups.items()
    }


def _actives_found_by_process(rows: pd.DataFrame, noise: float) -> pd.Series:
    """Counts the actives that a greedy Tanimoto Gaussian process finds in each assay.

    Its first batch is random, and each later one has the highest posterior means.
    """
    described, places = descriptions(rows.smiles.tolist(), cache=True)
    scores, random, found = fsmol_protocol.tanimoto_process(noise), np.random.default_rng(0), {}
    for assay, assay_rows in rows.groupby("assay").indices.items():
        assay_rows = random.permutation(assay_rows)
        x = np.unpackbits(described.counts[places[assay_rows], 0], axis=1).astype("f4")
        y, tried = 2 * rows.active.to_numpy()[assay_rows] - 1, np.arange(len(assay_rows)) < _BATCH
        for _ in range(_ROUNDS - 1):
            tried[np.argsort(np.where(tried, np.inf, -scores(x[tried], y[tried], x)))[:_BATCH]] = (
                True
            )
        found[assay] = (y[tried] > 0).sum()
    return pd.Series(found)


def _screening_summary(found: pd.DataFrame) -> dict[str, str]:
    """Formats each policy's mean count of actives, and the paired leads of `suggest`."""
    leads = {
        f"lead over {name}": str(md.Estimate.of((found[SUGGEST] - found[name]).to_numpy(float)))
        for name in (UNAIDED, fsmol_protocol.PROCESS)
    }
    return {name: f"{counts.mean():.1f}" for name, counts in found.items()} | leads
