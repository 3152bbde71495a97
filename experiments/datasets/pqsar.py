"""Reads the pQSAR assays of Martin et al. (2019), in the four splits of Yao et al. (2021)."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

import metadeconf as md
from experiments.datasets.assays import BITS, LEAST_QUERIES, Assays, exact, tidy
from experiments.datasets.pickles import as_array, as_text, entries, read_pickle
from experiments.datasets.sources import Arrays, File, Source, reading, warn
from experiments.datasets.splits import Splits
from metadeconf.tools import require

_LAYOUT = (
    "ci9b00375_si_002.txt, with lines of compound, assay, measured and predicted pIC50 and TRN or "
    "TST; drug_split_id_group<N>.pickle, a dict of train, val and test assay ids; and "
    "compound_fp.npy or ci9b00375_si_003.txt, with lines of compound,SMILES."
)
_DASHES = str.maketrans(dict.fromkeys("‐‑‒–—−", "-"))
_NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_MEASUREMENT = re.compile(
    rf"(CHEMBL\d+)\s+(\d+)\s+([<>~]?=?)\s*({_NUMBER}|nan?)\s+\S+\s+([a-z]{{3,}})", re.IGNORECASE
)
# The files were copied out of a PDF. A stray byte before a number stays, since it may be a minus.
_STRAY_BYTES = re.compile(r"\ufffd(?!\d+\.)")
_PAGE_FURNITURE = re.compile("Page|Table|SMILE")


def load(place: Path, group: int) -> Assays:
    """Returns the tidied assays of one of the four splits, numbered from 1."""
    counts: dict[str, int] = {}
    with reading(place, _LAYOUT) as source:
        listing = source.required(f"drug_split_id_group{group}.pickle")
        splits = _splits(listing)
        activities = source.required("ci9b00375_si_002.txt")
        table, listed = _measurements(activities), np.concatenate(splits)
        absent = np.setdiff1d(listed, table.assay.unique().astype(str))
        require(
            not absent.size,
            f"{activities.name} lacks {absent.size} assays that {listing.name} lists, such as "
            f"{''.join(absent[:1])}; it may be cut short.",
        )
        table = exact(table[table.assay.isin(listed)], counts)
        molecules = _molecules(source, table.compound)
        return tidy(place, table, molecules, splits, LEAST_QUERIES + 1, counts)


def _splits(file: File) -> Splits:
    """Reads the training, validation and test assay ids from a split's pickle."""
    lists = entries(file, read_pickle(file), "train", "val", "test")
    return Splits._make(
        np.unique(as_array(file, "assay ids", ids, (None,)).astype(int).astype(str))
        for ids in lists
    )


def _lines(file: File) -> list[str]:
    """Returns a text file's lines, with stray bytes removed and all dashes made plain."""
    text = _STRAY_BYTES.sub("", file.read().decode("utf-8-sig", "replace")).translate(_DASHES)
    if not text.endswith(("\n", "\r")):
        warn(f"{file.name} ends within a line; is it whole?")
    return [line.strip() for line in text.splitlines()]


def _measurements(file: File) -> pd.DataFrame:
    """Parses the file of activities into a row for each measurement."""
    rows = []
    for number, line in enumerate(_lines(file), start=1):
        if not re.search(r"CHEMBL\d", line, re.IGNORECASE):
            continue
        if not (match := _MEASUREMENT.fullmatch(line)):
            raise md.InputError(
                f"Line {number} of {file.name} is not a measurement: {line[:60]!r}."
            )
        compound, assay, relation, value, flag = match.groups()
        activity = np.nan if value.isalpha() else float(value)
        in_support = flag.upper() == "TRN"
        rows.append((compound.upper(), str(int(assay)), relation or "=", activity, in_support))
    require(rows, f"{file.name} has no measurements in UTF-8 text.")
    return pd.DataFrame(rows, columns=["compound", "assay", "relation", "activity", "in_support"])


def _molecules(source: Source, compounds: pd.Series) -> "md.data.Fingerprints":
    """Returns the published fingerprints if they are there, and otherwise those of the SMILES."""
    stored = source.optional(r"compound_fp\.npy")
    if stored is None:
        file = source.required("ci9b00375_si_003.txt")
        smiles = _smiles(file)
        return md.data.fingerprints(
            np.array([*smiles.values()], object)[_rows(file, [*smiles], compounds)]
        )
    arrays = source.cached("pqsar", lambda: _packed(stored))
    rows = _rows(stored, arrays["compounds"], compounds)
    return md.data.Fingerprints(arrays["packed"][rows], arrays["compounds"][rows])


def _rows(file: File, known: list[str] | np.ndarray, compounds: pd.Series) -> np.ndarray:
    """Returns each compound's index in `known`, and refuses a file that lacks any."""
    rows = pd.Index(known).get_indexer(compounds)
    absent = compounds[rows < 0].unique()
    require(
        not len(absent),
        f"{file.name} lacks {len(absent)} measured compounds, such as {''.join(absent[:1])}; it "
        "may be cut short.",
    )
    return rows


def _smiles(file: File) -> dict[str, str]:
    """Parses the file of structures into a SMILES for each compound id."""
    pieces: dict[str, list[str]] = {}
    current: list[str] = []
    for line in _lines(file):
        if match := re.fullmatch(r"(CHEMBL\d+)\s*[,;\t]\s*(.*)", line, re.IGNORECASE):
            current = [match[2]]
            pieces.setdefault(match[1].upper(), current)
        elif not _PAGE_FURNITURE.search(line):
            current.append(line)  # A long SMILES runs on over several lines.
    return {compound: "".join(lines) for compound, lines in pieces.items()}


def _packed(file: File) -> Arrays:
    """Reads the published fingerprints as packed bits, with their compound ids."""
    content = read_pickle(file)
    require(isinstance(content, dict), f"{file.name} is not a dict of fingerprints.")
    packed = np.empty((len(content), BITS // 8), np.uint8)
    for row, values in enumerate(content.values()):
        bits = as_array(file, "fingerprints", values, (BITS,))
        require(((bits == 0) | (bits == 1)).all(), f"{file.name} has values other than 0 and 1.")
        packed[row] = np.packbits(bits.astype(bool))
    return {"packed": packed, "compounds": np.array([as_text(name).upper() for name in content])}
