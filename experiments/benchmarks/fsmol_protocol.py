"""Scores `metadeconf fit` by the protocol of Stanley et al., "FS-Mol", NeurIPS 2021.

python -m experiments.fsmol --protocol=published --workdir=runs/fsmol_protocol

It fits the training assays' binary labels as one CSV file. Each held-out assay is then split again
and again into a support set, in the assay's own ratio of classes, and all other molecules. ΔAUPRC
is the average precision on those, minus their share of actives.
"""

import resource
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import metadeconf as md
from experiments.datasets import fsmol
from experiments.datasets.downloads import data_folder
from experiments.datasets.splits import FOLDS
from experiments.harness.flags import Flags
from experiments.harness.isolation import in_own_process, peak_bytes
from metadeconf import auto
from metadeconf.auto.io.writing import writer_for
from metadeconf.sources.molecules import descriptions
from metadeconf.tools import require, short_errors, write_json

_COLUMNS = ["assay", "smiles", "active"]
# The fit is told this support size, which is the smaller of the two that are scored by default.
_FITTED_SHOTS = 16
# The Gaussian process takes whichever of these noise variances does best on validation assays.
NOISES = (0.03, 0.1, 0.3, 1.0)
# An assay counts as one of new molecules if less than this share of its molecules are in the
# training assays. The threshold is a judgement.
_MOST_KNOWN_SHARE = 0.1
FIT, PROCESS = "fit", "Tanimoto Gaussian process"
# Maps the support rows' bits, their labels as ±1, and the query rows' bits to scores.
Rival = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def episodes(rows: pd.DataFrame, shots: int, draws: int) -> pd.DataFrame:
    """Splits each assay `draws` times into a stratified support set and the remaining query rows.

    The rows are repeated for each draw. The column `episode` names the draw, and `support` marks
    its support set.
    """
    from sklearn.model_selection import StratifiedShuffleSplit  # Slow to import.

    parts = []
    for assay, molecules in rows.groupby("assay"):
        require(len(molecules) > shots + 1, f"{assay} has too few molecules for {shots} shots.")
        splitter = StratifiedShuffleSplit(
            draws, train_size=shots, test_size=len(molecules) - shots, random_state=0
        )
        for draw, (support, _) in enumerate(splitter.split(molecules, molecules.active)):
            marks = np.isin(np.arange(len(molecules)), support)
            parts.append(molecules.assign(episode=f"{assay}/{draw}", support=marks))
    return pd.concat(parts, ignore_index=True)


def delta_auprc(query: pd.DataFrame, scores: np.ndarray) -> pd.Series:
    """Returns each assay's average precision less its share of actives, averaged over its draws."""
    from sklearn.metrics import average_precision_score  # Slow to import.

    gains = {
        names: average_precision_score(episode.active, episode.score) - episode.active.mean()
        for names, episode in query.assign(score=scores).groupby(["assay", "episode"])
    }
    return pd.Series(gains).groupby(level=0).mean()


def tanimoto_process(noise: float) -> Rival:
    """Returns a rival that scores by the posterior mean of a Tanimoto Gaussian process."""

    def scores(known: np.ndarray, y: np.ndarray, asked: np.ndarray) -> np.ndarray:
        def kernel(x: np.ndarray) -> np.ndarray:
            shared = x @ known.T
            return 0.3 + shared / (x.sum(1)[:, None] + known.sum(1) - shared).clip(1)

        return kernel(asked) @ np.linalg.solve(kernel(known) + noise * np.eye(len(y)), y)

    return scores


def nearest_class_mean(known: np.ndarray, y: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Scores normalised fingerprints along the line from the inactives' mean to the actives'."""
    known, asked = (x / np.sqrt(x.sum(1, keepdims=True).clip(1)) for x in (known, asked))
    return asked @ (known[y > 0].mean(0) - known[y < 0].mean(0))


def rival_scores(rival: Rival, drawn: pd.DataFrame) -> pd.Series:
    """Returns each assay's ΔAUPRC for a rival that sees only the support set's Morgan counts."""
    described, places = descriptions(drawn.smiles.tolist(), cache=True)
    scores, marks, y = (
        np.zeros(len(drawn)),
        drawn.support.to_numpy(),
        2 * drawn.active.to_numpy() - 1,
    )
    for rows in drawn.groupby("episode").indices.values():
        x, known = (
            np.unpackbits(described.counts[places[rows], 0], axis=1).astype("f4"),
            marks[rows],
        )
        scores[rows[~known]] = rival(x[known], y[rows[known]], x[~known])
    return delta_auprc(drawn[~marks], scores[~marks])


def fit_scores(folder: Path, drawn: pd.DataFrame, known: str | None = None) -> pd.Series:
    """Returns each assay's ΔAUPRC for the fit that is stored in `folder`.

    A molecule that RDKit cannot parse still counts, with a probability of a half.
    """
    support, query = drawn[drawn.support], drawn[~drawn.support]
    named = (
        rows[["episode", "smiles", "active"]].rename(columns={"episode": "assay"})
        for rows in (support, query)
    )
    with warnings.catch_warnings(action="ignore", category=auto.DataWarning):
        predictions = auto.predict(
            folder, support=next(named), query=next(named).drop(columns="active"), known=known
        )
    return delta_auprc(query, predictions.probability_1.fillna(0.5).to_numpy())


def compare(table: pd.DataFrame, split: str, shots: int, draws: int, folder: Path) -> pd.DataFrame:
    """Returns each assay's ΔAUPRC, with a column for each method."""
    tuning, rows = (table[table.fold == FOLDS[name]][_COLUMNS] for name in ("validation", split))
    drawn, tuned_on = (episodes(part, shots, draws) for part in (rows, tuning))
    noise = max(NOISES, key=lambda noise: rival_scores(tanimoto_process(noise), tuned_on).mean())
    return pd.DataFrame(
        {
            FIT: fit_scores(folder, drawn),
            "fit, --known=none": fit_scores(folder, drawn, "none"),
            "fit, no support set": fit_scores(
                folder, rows.assign(episode=rows.assay, support=False)
            ),
            PROCESS: rival_scores(tanimoto_process(noise), drawn),
            "nearest class mean": rival_scores(nearest_class_mean, drawn),
        }
    )


def summary(scores: pd.DataFrame, is_new: pd.Series) -> dict[str, dict[str, str]]:
    """Gives means with standard errors, and the fit's paired lead with its 95% interval."""
    groups = {
        "all": scores,
        "of known molecules": scores[~is_new],
        "of new molecules": scores[is_new],
    }
    return {
        f"{name} ({len(group)} assays)": {
            **{
                method: f"{gains.mean():.3f} ± {gains.sem():.3f}" for method, gains in group.items()
            },
            "lead over that process, 95%": str(
                md.Estimate.of((group[FIT] - group[PROCESS]).to_numpy())
            ),
        }
        for name, group in groups.items()
    }


def _fit(file: Path, folder: Path, method: str) -> str:
    """Runs `auto.fit`, and returns its summary, audit, time and peak memory as text."""
    started = time.perf_counter()
    roles = {"task": "assay", "smiles": "smiles", "target": "active", "shots": _FITTED_SHOTS}
    results = auto.fit(file, workdir=folder, method=method, **roles)  # type: ignore[arg-type]
    seconds, peak = (
        time.perf_counter() - started,
        peak_bytes(resource.getrusage(resource.RUSAGE_SELF)),
    )
    cost = f"The fit took {seconds:.0f} s and {peak / 1e9:.1f} GB."
    return f"{results}\n\n{results.audit().report}\n\n{cost}"


def fit_training_assays(
    data: Path, workdir: Path, method: str
) -> tuple[pd.DataFrame, Path, pd.Series]:
    """Fits the training assays, unless that is done.

    Returns all measurements, the fit's folder, and which assays are of new molecules.
    """
    table = fsmol.measurements(data).dropna(subset="active")
    require(len(table), "This copy of FS-Mol has no labels; it needs Property, or active.")
    table = table.astype({"active": int})
    train = table[table.fold == FOLDS["train"]]
    file, folder = workdir / "assays.csv", workdir / "fit"
    writer_for(file)(train[_COLUMNS])
    print(in_own_process(_fit, file, folder, method), flush=True)
    known_share = table.smiles.isin(train.smiles).groupby(table.assay).mean()
    return table, folder, known_share < _MOST_KNOWN_SHARE


def main(arguments: Sequence[str]) -> None:
    """Fits the training assays, and prints each method's ΔAUPRC at each support size."""
    define = Flags("fsmol_protocol")
    define.path("workdir", "Holds the file, the fit and the scores.", "runs/fsmol_protocol")
    define.path("data_dir", "FS-Mol's folder, as without --protocol.")
    define.text("method", "As in metadeconf fit.", "auto")
    define.words("shots", "A comma list of the support sets' sizes.", "16,64")
    define.count("draws", "Support sets for each assay.", 10)
    define.choice("split", "The assays to score.", ["test", "validation"])
    with short_errors():
        flags = define.parse(arguments, __doc__)
        require(all(map(str.isdecimal, flags.shots)), "--shots takes whole numbers, as in 16,64.")
        data = data_folder(flags.data_dir, "fsmol")
        table, folder, is_new = fit_training_assays(data, Path(flags.workdir), flags.method)
        for shots in map(int, flags.shots):
            started = time.perf_counter()
            scores = compare(table, flags.split, shots, flags.draws, folder)
            write_json(Path(flags.workdir, f"{flags.split}-{shots}.json"), scores.to_dict())
            lines = pd.DataFrame(summary(scores, is_new[scores.index])).to_string()
            seconds = time.perf_counter() - started
            print(f"\nΔAUPRC at {shots} shots, in {seconds:.0f} s\n{lines}", flush=True)
