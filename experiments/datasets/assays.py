"""Tidies activity measurements into assays to learn from, and counts what it leaves out."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import metadeconf as md
from experiments.datasets.splits import Splits

# The length of a fingerprint, in the published pQSAR files and from `md.data.fingerprints`.
BITS = 1024
# A correlation needs two points.
LEAST_QUERIES = 2


class Assays(NamedTuple):
    """Tidied measurements, as arrays with one entry for each compound of each assay.

    Attributes:
        packed: The compound's fingerprint, as packed bits.
        in_support: Whether it is in the assay's given support set, where there is one.
        counts: How many measurements and assays were read, left out and kept.
    """

    packed: np.ndarray
    activities: np.ndarray
    assays: np.ndarray
    in_support: np.ndarray | None
    splits: Splits
    counts: dict[str, int]


def exact(table: pd.DataFrame, counts: dict[str, int]) -> pd.DataFrame:
    """Keeps the rows with a numeric `activity` and the relation "=", and tallies in `counts`."""
    valued, equal = table.activity.notna(), table.relation == "="
    counts["measurements"] = len(table)
    counts["without_potency"] = int((~valued).sum())
    counts["bounds_or_inexact"] = int((valued & ~equal).sum())
    return table[valued & equal]


def tidy(
    place: Path,
    table: pd.DataFrame,
    molecules: "md.data.Fingerprints",
    splits: Splits,
    least_compounds: int,
    counts: dict[str, int],
) -> Assays:
    """Merges repeated compounds, and drops unparsed SMILES and assays that are small or constant.

    `table` has the columns `assay`, `activity` and perhaps `in_support`, and matches `molecules`
    row for row. `place` names the data in error messages.
    """
    given = "in_support" in table
    table = table.assign(compound=molecules.compounds, row=np.arange(len(table)))
    parsed = table[table.compound != ""]
    # A compound that is in both sets stays in the support set alone, so no answer is given away.
    merges = {"activity": "mean", "row": "first"} | ({"in_support": "any"} if given else {})
    merged = parsed.groupby(["assay", "compound"], as_index=False).agg(merges)

    by_assay = merged.groupby("assay")
    sizes = by_assay.size()
    large = sizes >= least_compounds
    if given:
        shots = by_assay.in_support.sum()
        large &= (shots > 0) & (sizes - shots >= LEAST_QUERIES)
    varied = ~np.isclose(by_assay.activity.min(), by_assay.activity.max(), rtol=1e-9, atol=0)
    usable = sizes.index[large & varied].to_numpy(str)
    kept = merged[merged.assay.isin(usable)]
    counts = counts | {
        "unparsed_smiles": len(table) - len(parsed),
        "repeats_merged": len(parsed) - len(merged),
        "assays_too_small": sum(map(len, splits)) - int(large.sum()),
        "assays_with_constant_labels": int((large & ~varied).sum()),
        "compounds_kept": len(kept),
    }
    advice = f"an assay needs {least_compounds} compounds, and the counts are {in_words(counts)}"
    left = Splits._make(np.intersect1d(names, usable) for names in splits)
    return Assays(
        molecules.packed[kept.row.to_numpy()],
        kept.activity.to_numpy(),
        kept.assay.to_numpy(str),
        kept.in_support.to_numpy(bool) if given else None,
        left.checked("assay", place, advice),
        counts,
    )


def in_words(counts: dict[str, int]) -> str:
    """Formats the counts as a phrase, such as "measurements 1,200, repeats merged 3"."""
    return ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
