"""Compares three treatments of FS-Mol's bounded nM measurements: censored, left out, and exact.

python -m experiments.censored_assays --workdir=runs/censored_assays
"""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import metadeconf as md
from experiments.datasets import fsmol
from experiments.datasets.assays import LEAST_QUERIES
from experiments.datasets.downloads import data_folder
from experiments.harness.flags import Flags
from metadeconf import auto
from metadeconf.tools import replacing, require, short_errors

# A concentration above a bound is an activity below it, since activity is −log10 of the former.
_ACTIVITY_RELATIONS = {"=": "=", ">": "<", ">=": "<", ">>": "<", "<": ">", "<=": ">", "<<": ">"}
# Each assay keeps at most this many rows, a round limit on the fits' size.
_MOST_COMPOUNDS = 64
# One assay in this many is held out.
_HELD_OUT_EVERY = 3

# Each treatment rewrites the labelled rows. Only the first keeps the column of relations.
TREATMENTS: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
    "censored": lambda rows: rows,
    "left_out": lambda rows: rows[rows.relation == "="].drop(columns="relation"),
    "exact": lambda rows: rows.drop(columns="relation"),
}


class AssaySplit(NamedTuple):
    """The training assays' rows, and the held-out assays' support rows and query rows."""

    train: pd.DataFrame
    support: pd.DataFrame
    query: pd.DataFrame


def with_activity_relations(measured: pd.DataFrame) -> pd.DataFrame:
    """The nM rows that are exact or bounded, with relations that describe the activity."""
    rows = measured.assign(relation=measured.relation.map(_ACTIVITY_RELATIONS))
    return rows[["assay", "smiles", "relation", "activity"]].dropna()


def sampled(rows: pd.DataFrame, assays: int) -> pd.DataFrame:
    """Draws assays that have bounded rows, and a limited number of each one's rows, shuffled."""
    shuffled = rows.sample(frac=1, random_state=0).groupby("assay").head(_MOST_COMPOUNDS)
    bounded = np.unique(shuffled.assay[shuffled.relation != "="])
    return shuffled[shuffled.assay.isin(np.random.default_rng(0).permutation(bounded)[:assays])]


def one_for_each_compound(rows: pd.DataFrame) -> pd.DataFrame:
    """Keeps each assay's first row for each molecule that RDKit can parse.

    A repeat would put a query compound's answer into the support set.
    """
    named = rows.assign(compound=md.data.fingerprints(rows.smiles.tolist()).compounds)
    first = named[named.compound != ""].drop_duplicates(["assay", "compound"])
    return first.drop(columns="compound")


def split_assays(rows: pd.DataFrame, shots: int) -> AssaySplit:
    """Holds out a third of the assays that are large enough. Their first rows are the support."""
    sizes = rows.groupby("assay").assay.transform("size")
    rows = rows[sizes >= shots + LEAST_QUERIES].reset_index(drop=True)
    assays = np.random.default_rng(0).permutation(np.unique(rows.assay))
    require(
        len(assays) >= _HELD_OUT_EVERY,
        f"Only {len(assays)} of the assays have {shots + LEAST_QUERIES} compounds; "
        "raise --assays or lower --shots.",
    )
    held_out = rows.assay.isin(assays[::_HELD_OUT_EVERY])
    early = rows.groupby("assay").cumcount() < shots
    return AssaySplit(rows[~held_out], rows[held_out & early], rows[held_out & ~early])


def predicted(
    split: AssaySplit, treatment: str, method: str, shots: int, workdir: Path
) -> pd.DataFrame:
    """Fits under one treatment, and returns the query rows with a `prediction` and a `log_score`.

    The rows are stored in `workdir`, so that a run resumes.
    """
    record = workdir / f"{treatment}.csv"
    if not record.exists():
        train, support = (TREATMENTS[treatment](rows) for rows in (split.train, split.support))
        results = auto.fit(
            train,
            workdir=workdir / treatment,
            task="assay",
            target="activity",
            smiles="smiles",
            objective="regression",
            bound="relation" if "relation" in train else None,
            shots=shots,
            method=method,
        )
        with warnings.catch_warnings(action="ignore", category=auto.DataWarning):
            predictions = results.predict(support=support, query=split.query[["assay", "smiles"]])
            scores = results.log_score(support=support, query=split.query, bound="relation")
        rows = split.query.assign(
            prediction=predictions.prediction.to_numpy(), log_score=scores.to_numpy()
        )
        with replacing(record) as draft:
            rows.to_csv(draft, index=False)
    return pd.read_csv(record)


def concordance(rows: pd.DataFrame) -> float:
    """Harrell's C: of the pairs whose order is certain, the share that the predictions get right.

    Tied predictions count a half. A bound excludes its own value, so "<5" lies below an exact 5.
    The result is NaN if no pair's order is certain.
    """
    activity, prediction = rows.activity.to_numpy(), rows.prediction.to_numpy()
    below, above = ((rows.relation == mark).to_numpy() for mark in "<>")
    # The entry [i, j] of each matrix says something about row i being less active than row j.
    smaller, equal = activity[:, None] < activity, activity[:, None] == activity
    certain = ~above[:, None] & ~below & (smaller | (equal & (below[:, None] | above)))
    credit = (1 + np.sign(prediction - prediction[:, None])) / 2
    return float(credit[certain].mean()) if certain.any() else np.nan


def assay_scores(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    """Returns each assay's mean log score, and its concordance where the labels define one."""
    assays = [assay for _, assay in rows.groupby("assay")]
    # Whether a pair is certain depends on the labels alone, so all treatments rank the same assays.
    ranked = [assay for assay in assays if not np.isnan(concordance(assay.assign(prediction=0)))]
    return {
        "log score": np.array([assay.log_score.to_numpy().mean() for assay in assays]),
        "concordance": np.array([concordance(assay) for assay in ranked]),
    }


def summary(predictions: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Each treatment's scores, and the paired lead of censoring, with 95% intervals over assays."""
    scores = {treatment: assay_scores(rows) for treatment, rows in predictions.items()}
    table: dict[str, dict[str, str]] = {treatment: {} for treatment in scores}
    for name, censored in scores["censored"].items():
        for treatment, row in table.items():
            values = scores[treatment][name]
            row[f"{name} ({len(values)} assays)"] = _with_interval(values)
            lead = "" if treatment == "censored" else _with_interval(censored - values)
            row[f"censored's lead in {name}"] = lead
    return pd.DataFrame.from_dict(table, orient="index")


def _with_interval(values: np.ndarray) -> str:
    """Formats the mean with the half-width of its 95% interval."""
    estimate = md.Estimate.of(values)
    return f"{estimate.mean:.4f} ± {estimate.ci95:.4f}"


def main(arguments: Sequence[str]) -> None:
    """Fits under each treatment, and prints their scores on the same held-out assays."""
    define = Flags("censored_assays")
    define.path(
        "workdir", "Holds the fits and predictions, so that a run resumes.", "runs/censored_assays"
    )
    define.path("data_dir", "FS-Mol's folder, as in experiments.fsmol.")
    define.count("assays", "How many assays with bounded rows to draw; a third is held out.", 400)
    define.text("method", "As in metadeconf fit.", "prior")
    define.count("shots", "Support compounds, bounded ones included.", 16)
    with short_errors():
        flags = define.parse(arguments, __doc__)
        rows = with_activity_relations(fsmol.measurements(data_folder(flags.data_dir, "fsmol")))
        require(rows.relation.ne("=").any(), "No nM measurement in the data is a bound.")
        split = split_assays(one_for_each_compound(sampled(rows, flags.assays)), flags.shots)
        workdir = Path(flags.workdir, f"{flags.method}-{flags.assays}_assays-{flags.shots}_shots")
        predictions = {
            treatment: predicted(split, treatment, flags.method, flags.shots, workdir)
            for treatment in TREATMENTS
        }
        print(summary(predictions).to_string())
