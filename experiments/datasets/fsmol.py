"""Reads FS-Mol (Stanley et al.), as its publishers ship it or as one table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

import metadeconf as md
from experiments.datasets.assays import Assays, exact, tidy
from experiments.datasets.sources import Arrays, File, Source, damaged, reading
from experiments.datasets.splits import FOLD_PATTERN, FOLDS, Splits
from experiments.datasets.tables import read_columns, small_numbers
from metadeconf.tools import require

_LAYOUT = (
    "fs-mol.tar or its files, {train,valid,test}/<assay>.jsonl.gz; or activities.csv.gz, with the "
    "columns assay_id, fold, smiles, relation and pactivity."
)
# Values up to this may be percentages, which can exceed 100. Like the next limit, it is a rule of
# thumb.
_MOST_PERCENT = 200
# No real −log10 of a molar concentration is this high, so a higher value is in another unit.
_MOST_PACTIVITY = 20


def measurements(place: Path) -> pd.DataFrame:
    """Returns all rows, with `assay`, `fold`, `smiles`, `relation`, `activity` and `active`.

    The last two are NaN where they are unknown.
    """
    with reading(place, _LAYOUT) as source:
        return _table(source)


def _table(source: Source) -> pd.DataFrame:
    """Reads the measurements in either layout, limited to the publishers' list if it is there."""
    file = source.optional(r"activities\.[ct]sv(?:\.gz)?")
    table = _from_table(file) if file else _from_published(source)
    listing = source.optional(r"fsmol-0\.1\.json")
    return _in_listed_folds(table, listing) if listing else table


def _in_listed_folds(table: pd.DataFrame, file: File) -> pd.DataFrame:
    """Keeps the assays that the publishers' list names, in the folds that it gives them."""
    try:
        lists = json.loads(file.read()).items()
        folds = {name.upper(): FOLDS[fold] for fold, names in lists for name in names}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(file.name, error) from error
    listed = table.assay.str.upper().map(folds)
    return table[listed.notna()].assign(fold=listed.dropna().astype(int))


def load(place: Path, least_compounds: int) -> Assays:
    """Returns the exact potencies, tidied into assays of at least `least_compounds` compounds."""
    with reading(place, _LAYOUT) as source:
        table = _table(source)
        first = table.drop_duplicates(["assay", "fold"])
        splits = Splits.of(first.assay.to_numpy(str), first.fold.to_numpy())
        counts: dict[str, int] = {}
        table = exact(table, counts)
        molecules = md.data.fingerprints(table.smiles.tolist())
        return tidy(place, table, molecules, splits, least_compounds, counts)


def _from_table(file: File) -> pd.DataFrame:
    """Reads and checks the layout that has all measurements in one delimited file."""
    columns = ("assay_id", "fold", "smiles", "relation", "pactivity")
    table = read_columns(file, columns, optional=["active"])
    folds = table.fold.str.lower().map(FOLDS)
    wrong = table.index[folds.isna() | (table.assay_id == "")]
    if len(wrong):
        raise md.InputError(
            f"Line {wrong[0]} of {file.name} needs an assay_id and a fold: train, valid or test."
        )
    activities = small_numbers(file, table.pactivity)
    if len(wrong := table.index[activities > _MOST_PACTIVITY]):
        raise md.InputError(
            f"Line {wrong[0]} of {file.name} has a pactivity above {_MOST_PACTIVITY}; give −log10 "
            "of the molar value, not the value."
        )
    return table.assign(
        assay=table.assay_id.str.upper(),
        fold=folds,
        # Spreadsheets and ChEMBL quote a relation, lest it be taken for a formula.
        relation=table.relation.str.strip("'"),
        activity=activities,
        active=small_numbers(file, table.active),
    )


def _from_published(source: Source) -> pd.DataFrame:
    """Reads the publishers' layout, which has a JSON Lines file for each assay."""

    def compute() -> Arrays:
        found = source.find(rf"{FOLD_PATTERN}/([^/]+)\.jsonl(?:\.gz)?")
        require(found, f"{source.place} has no assays laid out as expected.")
        bar = tqdm(found.items(), "Reading assays", leave=False, delay=2, disable=None)
        rows = [
            (assay, FOLDS[fold.lower()], *measurement)
            for (fold, assay), file in bar
            for measurement in _measurements(file)
        ]
        # As one text, since an array of strings is as wide as the longest SMILES.
        return {"json": np.frombuffer(json.dumps(rows).encode(), np.uint8)}

    rows = json.loads(source.cached("fsmol-potencies", compute)["json"].tobytes())
    return pd.DataFrame(rows, columns=["assay", "fold", "smiles", "relation", "activity", "active"])


def _measurements(file: File) -> list[tuple[str, str, float, float]]:
    """Each line's SMILES, relation, −log10 of its molar value or NaN, and 1 if it is active."""
    lines = file.read().splitlines()
    try:
        records = [json.loads(line) for line in lines if line.strip()]
        named = [(str(record["SMILES"]), str(record["Relation"])) for record in records]
        values = np.array([float(record["RegressionProperty"] or "nan") for record in records])
        labels = [float(record.get("Property", "nan")) for record in records]
    except (KeyError, TypeError) as error:
        raise md.InputError(
            f"A line of {file.name} lacks SMILES, Relation or RegressionProperty."
        ) from error
    except ValueError as error:
        raise damaged(file.name, error) from error
    if not records:
        raise damaged(file.name, "it is empty")
    nanomolar = _is_nanomolar(values, np.array(labels))
    activities = 9 - np.log10(np.where(nanomolar & (values > 0), values, np.nan))
    return [
        (*pair, value, label)
        for pair, value, label in zip(named, activities.tolist(), labels, strict=True)
    ]


def _is_nanomolar(values: np.ndarray, labels: np.ndarray) -> bool:
    """Guesses whether an assay's values are in nM and not in percent, since the files give no unit.

    An active molecule has a low concentration, but a high percentage. Without both classes, the
    guess rests on the size of the values.
    """
    inactive, active = (values[(labels == label) & np.isfinite(values)] for label in (0, 1))
    if (values < 0).any():
        return False
    if len(active) and len(inactive):
        return bool(np.median(active) < np.median(inactive))
    return bool((values > _MOST_PERCENT).any())
