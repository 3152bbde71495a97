"""Sums up what a support set of molecules, and other tasks' results, say about each query molecule.

No term names a molecule or a task, so a model of them holds for any table of known results. Most
are the mean of a Gaussian process. Stored fits read them by place, so none may change or move.
"""

from typing import Any

import numpy as np

from metadeconf.auto.dataset.compounds import Compounds, unit_fingerprints
from metadeconf.auto.predictors.kernels import squared_distances

Terms = dict[str, Any]
_CONSTANT = 0.3
_RELATED_TASKS = 24


class Evidence:
    """Holds one task. Every array has the support rows first, and then the queries.

    Attributes:
        level, spread: About the support labels' mean and standard deviation, even if they are few.
    """

    def __init__(
        self, compounds: Compounds, rows: np.ndarray, y: np.ndarray, visible: np.ndarray
    ) -> None:
        """`y` has the support rows' labels, and `visible` marks the known tasks that count."""
        self._compounds, self._rows, self._visible, self._shots = compounds, rows, visible, len(y)
        self._places = compounds.places[rows]
        self.level = y.sum() / (len(y) + 0.2)
        self.spread = np.sqrt((np.square(y - self.level).sum() + 0.5) / (len(y) + 0.5))
        self._y = (y - self.level) / self.spread

    def terms(self) -> np.ndarray:
        """Returns `[queries, terms]`. The first is the best guess, in spreads from the level."""
        kernel, structure = self._structure()
        terms = self._profiles(kernel) | structure | self._predicted_profiles(kernel)
        terms |= {"level": self.level, "spread": self.spread, "shots": self._shots}
        table = np.empty((len(self._rows), len(terms)), np.float32)
        for place, term in enumerate(terms.values()):
            table[:, place] = term
        return table[self._shots :]

    def _structure(self) -> tuple[np.ndarray, Terms]:
        described, shots = self._compounds.described, self._shots
        bits = np.unpackbits(described.counts[self._places], axis=-1).astype("f4").swapaxes(0, 1)
        shared, sizes = bits @ bits[:, :shots].mT, bits.sum(-1, keepdims=True)
        tanimoto = shared / (sizes + sizes[:, :shots].mT - shared).clip(1)
        x = self._centred(described.descriptors[self._places])
        distances = squared_distances(x[None], x[None, :shots])[0] / x.shape[1]
        smooth = np.exp(-distances / (self._mean(self._mean(distances)) + 0.05))
        kernel = tanimoto.mean(0) + 0.2 * smooth
        terms = {f"fingerprint {at}": self._process(some, 0.3) for at, some in enumerate(tanimoto)}
        terms |= {f"descriptor {at}": some for at, some in enumerate(x.T)}
        return kernel, terms | {
            "structure": self._process(kernel, 0.2),
            "close analogues": self._process(np.square(tanimoto[0]), 0.1),
            "descriptors": self._process(smooth, 1.0),
            "trends": self._process(x @ x[:shots].T / x.shape[1], 0.5),
            "nearest": tanimoto[0].max(1, initial=0),
            "typical": self._centred(self._mean(tanimoto[-1].T)),
            "series": self._mean(self._mean(tanimoto[0])),
        }

    def _profiles(self, structure: np.ndarray) -> Terms:
        compounds, shots = self._compounds, self._shots
        sparse = compounds.known.profiles[compounds.profile_rows[self._rows]]
        tasks = np.unique(sparse.indices)
        results = sparse[:, tasks[self._visible[tasks]]].toarray()
        tested = (results != 0).astype(np.float32)
        count = tested.sum(1)
        hit_rate, logarithm = results.sum(1) / (count + 1), np.log1p(count)
        alike, together = _cosines(results, shots, 1), _cosines(tested, shots, 1)
        selective = _cosines(results - hit_rate[:, None] * tested, shots, 2)
        half = structure / 2
        return {
            "all": self._process(structure + alike + 0.3 * together, 0.4, hit_rate / 2),
            "profile": self._process(alike, 0.7, 0.4 * hit_rate),
            "selectivity": self._process(half + selective, 0.7, 0.4 * hit_rate),
            "selectivity and hit rate": self._process(half + selective, 0.7, 0.9 * hit_rate),
            "tested together": self._process(together, 0.5),
            "most tested with": together.max(1, initial=0),
            "hit rate": hit_rate,
            "tested": count,
            "support tested": self._mean(logarithm),
            **self._against_support("hit rate", hit_rate),
            **self._against_support("tested", logarithm),
            **self._agreeing_tasks(results, tested, half, hit_rate),
        }

    def _agreeing_tasks(
        self, results: np.ndarray, tested: np.ndarray, structure: np.ndarray, hit_rate: np.ndarray
    ) -> Terms:
        """Weighs each known task by how well its results go with the support labels."""
        y, shots = self._y, self._shots
        overlap = tested[:shots].sum(0) + 1
        agreement = y @ results[:shots] - results[:shots].sum(0) * (y @ tested[:shots]) / overlap
        best, terms = agreement.max(initial=0), {}
        for sharpness in (0.15, 0.4, 1):
            weights = np.exp(sharpness * (agreement - best))
            terms[f"vote {sharpness}"] = results @ weights / (tested @ weights + 0.05)
        weights = np.square(agreement.clip(0)) / (overlap + 1)
        kernel = (results * weights) @ results[:shots].T / (weights.sum() + 1)
        return terms | {
            "agreeing tasks": self._process(kernel + structure, 0.7, 0.4 * hit_rate),
            "best agreement": (agreement / np.sqrt(overlap)).max(initial=0),
            "own best agreement": (tested * agreement).max(1, initial=0),
        }

    def _predicted_profiles(self, structure: np.ndarray) -> Terms:
        """Predicts a molecule's results in the tasks whose molecules are most like the support
        set's, as in Martin et al., "Profile-QSAR 2.0", J. Chem. Inf. Model. 2017."""
        known, shots = self._compounds.known, self._shots
        x = unit_fingerprints(self._compounds.described.packed[self._places])
        centre = self._mean(x).astype(np.float32)
        likeness = known.centres @ centre / (known.centre_lengths * np.linalg.norm(centre) + 1e-9)
        likeness = np.where(self._visible, likeness, 0)
        tasks = np.argsort(-likeness, kind="stable")[: min(_RELATED_TASKS, (likeness > 0).sum())]
        models = np.reshape([known.model(task) for task in tasks], (len(tasks), x.shape[1]))
        predicted, best = self._centred(x @ models.T), likeness.max(initial=0)
        fits = self._y @ predicted[:shots] / np.sqrt(np.square(predicted[:shots]).sum(0) + 0.1)
        near, fitting = _shares(20 * likeness[tasks]), _shares(10 * likeness[tasks] + 1.5 * fits)
        kernel = 2 * (predicted * near) @ predicted[:shots].T
        return {
            "predicted profile": self._process(structure + kernel, 0.3),
            "near tasks": predicted @ near,
            "fitting tasks": predicted @ fitting,
            "related tasks": predicted.sum(1),
            "likeness": best,
            "fit of near tasks": fits @ near,
            "best fit": fits.max(initial=0),
        }

    def _process(self, kernel: np.ndarray, noise: float, mean: Any = 0.0) -> np.ndarray:
        """Returns a Gaussian process's mean at all rows. `kernel` is `[rows, support rows]`."""
        shots, kernel = self._shots, kernel + _CONSTANT
        residuals = self._y - np.broadcast_to(mean, len(kernel))[:shots]
        return mean + kernel @ np.linalg.solve(kernel[:shots] + noise * np.eye(shots), residuals)

    def _against_support(self, name: str, values: np.ndarray) -> Terms:
        centred = self._centred(values)
        return {
            f"{name}, centred": centred,
            f"{name}, its spread": np.sqrt(self._mean(np.square(centred))),
            f"{name}, with the labels": self._mean(centred[: self._shots] * self._y),
        }

    def _mean(self, values: np.ndarray) -> np.ndarray:
        return values[: self._shots].sum(0) / max(self._shots, 1)

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - self._mean(values)


def _cosines(rows: np.ndarray, shots: int, caution: float) -> np.ndarray:
    """`caution` is added to each squared length, so that one shared result counts for little."""
    scaled = rows / np.sqrt(np.square(rows).sum(1, keepdims=True) + caution)
    return scaled @ scaled[:shots].T


def _shares(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(initial=0))
    return weights / (weights.sum() or 1)
