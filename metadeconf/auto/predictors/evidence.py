"""Computes the features, called terms, from which `Profiled` predicts a query molecule's label.

They sum up what the support set, and the molecule's results in other tasks (its profile), say about
it. Most are the posterior mean of a Gaussian process. No term names a molecule or a task, so a
model of them holds for any table of known results. Stored fits read the terms by position, so none
may change or move.
"""

import dataclasses
from typing import Any

import numpy as np

from metadeconf.auto.dataset.compounds import Compounds, unit_fingerprints
from metadeconf.base.codec import Stored
from metadeconf.gp.conditioning import ridge_weights
from metadeconf.gp.kernels import squared_distances, tanimoto

Terms = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class EvidenceSettings(Stored):
    """The hyperparameters of the terms. A stored fit keeps those that its trees were trained with.

    Attributes:
        processes: For each Gaussian process, its noise variance, and the factor on a molecule's hit
            rate (its mean result in other tasks) that gives its prior mean.
        kernel_weights: The weight of each kernel that is added to another.
        cautions: Pseudo-counts that are added to denominators, so that few results count for
            little.
        vote_sharpness, near_sharpness: Inverse temperatures for weighing the known tasks: by their
            agreement with the support labels, and by their molecules' similarity to the support
            set's.
        fit_sharpness: The same for that similarity and for their model's fit together.
        related_tasks: How many tasks' results are predicted for each molecule.
        least_chance: For two classes, the trees start from no smaller probability.
    """

    processes: dict[str, list[float]]
    kernel_weights: dict[str, float]
    cautions: dict[str, float]
    vote_sharpness: tuple[float, ...]
    near_sharpness: float
    fit_sharpness: tuple[float, float]
    related_tasks: int
    least_chance: float


# These values are rules of thumb. Stored fits in format 2 rely on them too, so to try others, add a
# second set beside them.
FIRST_SETTINGS = EvidenceSettings(
    processes={
        "fingerprint": [0.3, 0],
        "structure": [0.2, 0],
        "close analogues": [0.1, 0],
        "descriptors": [1.0, 0],
        "trends": [0.5, 0],
        "all": [0.4, 0.5],
        "profile": [0.7, 0.4],
        "selectivity": [0.7, 0.4],
        "selectivity and hit rate": [0.7, 0.9],
        "tested together": [0.5, 0],
        "agreeing tasks": [0.7, 0.4],
        "predicted profile": [0.3, 0],
    },
    kernel_weights={
        "constant": 0.3,
        "descriptors": 0.2,
        "together": 0.3,
        "structure": 0.5,
        "predicted": 2,
    },
    cautions={
        "level": 0.2,
        "spread": 0.5,
        "distance": 0.05,
        "profile": 1,
        "selectivity": 2,
        "vote": 0.05,
        "fit": 0.1,
    },
    vote_sharpness=(0.15, 0.4, 1),
    near_sharpness=20,
    fit_sharpness=(10, 1.5),
    related_tasks=24,
    least_chance=0.05,
)


class TaskEvidence:
    """Computes the terms for one task. Every array has the support rows first, then the queries.

    Attributes:
        level, spread: The support labels' mean and standard deviation, shrunk toward 0 and 1.
    """

    def __init__(
        self,
        settings: EvidenceSettings,
        compounds: Compounds,
        rows: np.ndarray,
        y: np.ndarray,
        visible: np.ndarray,
    ) -> None:
        """Takes the numbers of all `rows`, and the labels `y` of the support rows among them.

        `visible` marks the known tasks whose results may be read.
        """
        self._compounds, self._rows, self._visible, self._shots = compounds, rows, visible, len(y)
        self._places, self._settings = compounds.places[rows], settings
        self._weights, self._cautions = settings.kernel_weights, settings.cautions
        caution = self._cautions["spread"]
        self.level = y.sum() / (len(y) + self._cautions["level"])
        self.spread = np.sqrt((np.square(y - self.level).sum() + caution) / (len(y) + caution))
        self._y = (y - self.level) / self.spread

    def terms(self) -> np.ndarray:
        """Returns the terms `[queries, terms]`.

        The first is the best single guess of the label, as `(label - level) / spread`.
        """
        kernel, structure = self._structure()
        terms = self._profiles(kernel) | structure | self._predicted_profiles(kernel)
        terms |= {"level": self.level, "spread": self.spread, "shots": self._shots}
        table = np.empty((len(self._rows), len(terms)), np.float32)
        for place, term in enumerate(terms.values()):
            table[:, place] = term
        return table[self._shots :]

    def _structure(self) -> tuple[np.ndarray, Terms]:
        """Returns a kernel on chemical structure, and the terms that need only the structure."""
        described, shots = self._compounds.described, self._shots
        bits = np.unpackbits(described.counts[self._places], axis=-1).astype("f4").swapaxes(0, 1)
        similar = tanimoto(bits, bits[:, :shots])
        x = self._centred(described.descriptors[self._places])
        distances = squared_distances(x, x[:shots]) / x.shape[1]
        smooth = np.exp(
            -distances
            / (self._support_mean(self._support_mean(distances)) + self._cautions["distance"])
        )
        kernel = similar.mean(0) + self._weights["descriptors"] * smooth
        terms = {
            f"fingerprint {index}": self._process("fingerprint", similarity)
            for index, similarity in enumerate(similar)
        }
        terms |= {f"descriptor {index}": descriptor for index, descriptor in enumerate(x.T)}
        return kernel, terms | {
            **self._processes(
                {
                    "structure": kernel,
                    "close analogues": np.square(similar[0]),
                    "descriptors": smooth,
                    "trends": x @ x[:shots].T / x.shape[1],
                }
            ),
            "nearest": similar[0].max(1, initial=0),
            "typical": self._centred(self._support_mean(similar[-1].T)),
            "series": self._support_mean(self._support_mean(similar[0])),
        }

    def _profiles(self, structure: np.ndarray) -> Terms:
        """Returns the terms that compare molecules by their measured results in other tasks."""
        compounds, shots = self._compounds, self._shots
        sparse = compounds.known.profiles[compounds.profile_rows[self._rows]]
        tasks = np.unique(sparse.indices)
        results = sparse[:, tasks[self._visible[tasks]]].toarray()
        tested = (results != 0).astype(np.float32)
        count = tested.sum(1)
        hit_rate, logarithm = results.sum(1) / (count + 1), np.log1p(count)
        alike, together = (
            _cosines(matrix, shots, self._cautions["profile"]) for matrix in (results, tested)
        )
        selective = _cosines(
            results - hit_rate[:, None] * tested, shots, self._cautions["selectivity"]
        )
        half = structure * self._weights["structure"]
        kernels = {
            "all": structure + alike + self._weights["together"] * together,
            "profile": alike,
            "selectivity": half + selective,
            "selectivity and hit rate": half + selective,
            "tested together": together,
        }
        return {
            **self._processes(kernels, hit_rate),
            "most tested with": together.max(1, initial=0),
            "hit rate": hit_rate,
            "tested": count,
            "support tested": self._support_mean(logarithm),
            **self._against_support("hit rate", hit_rate),
            **self._against_support("tested", logarithm),
            **self._agreeing_tasks(results, tested, half, hit_rate),
        }

    def _agreeing_tasks(
        self, results: np.ndarray, tested: np.ndarray, structure: np.ndarray, hit_rate: np.ndarray
    ) -> Terms:
        """Returns terms that weigh each known task by how its results covary with the labels."""
        y, shots = self._y, self._shots
        overlap = tested[:shots].sum(0) + 1
        agreement = y @ results[:shots] - results[:shots].sum(0) * (y @ tested[:shots]) / overlap
        best, terms = agreement.max(initial=0), {}
        for sharpness in self._settings.vote_sharpness:
            weights = np.exp(sharpness * (agreement - best))
            terms[f"vote {sharpness}"] = (
                results @ weights / (tested @ weights + self._cautions["vote"])
            )
        weights = np.square(agreement.clip(0)) / (overlap + 1)
        kernel = (results * weights) @ results[:shots].T / (weights.sum() + 1)
        return terms | {
            **self._processes({"agreeing tasks": kernel + structure}, hit_rate),
            "best agreement": (agreement / np.sqrt(overlap)).max(initial=0),
            "own best agreement": (tested * agreement).max(1, initial=0),
        }

    def _predicted_profiles(self, structure: np.ndarray) -> Terms:
        """Returns terms from a molecule's predicted results in the most closely related tasks.

        Those are the tasks whose molecules are most like the support set's. The idea is from Martin
        et al., "Profile-QSAR 2.0", J. Chem. Inf. Model. 2017.
        """
        known, shots = self._compounds.known, self._shots
        x = unit_fingerprints(self._compounds.described.packed[self._places])
        centre = self._support_mean(x).astype(np.float32)
        likeness = known.centres @ centre / (known.centre_lengths * np.linalg.norm(centre) + 1e-9)
        likeness = np.where(self._visible, likeness, 0)
        tasks = np.argsort(-likeness, kind="stable")[
            : min(self._settings.related_tasks, (likeness > 0).sum())
        ]
        models = np.reshape([known.model(task) for task in tasks], (len(tasks), x.shape[1]))
        predicted, best = self._centred(x @ models.T), likeness.max(initial=0)
        fits = (
            self._y
            @ predicted[:shots]
            / np.sqrt(np.square(predicted[:shots]).sum(0) + self._cautions["fit"])
        )
        near = _softmax(self._settings.near_sharpness * likeness[tasks])
        fitting = _softmax(np.dot(self._settings.fit_sharpness, [likeness[tasks], fits]))
        kernel = self._weights["predicted"] * (predicted * near) @ predicted[:shots].T
        return {
            **self._processes({"predicted profile": structure + kernel}),
            "near tasks": predicted @ near,
            "fitting tasks": predicted @ fitting,
            "related tasks": predicted.sum(1),
            "likeness": best,
            "fit of near tasks": fits @ near,
            "best fit": fits.max(initial=0),
        }

    def _processes(self, kernels: Terms, hit_rate: Any = 0.0) -> Terms:
        return {name: self._process(name, kernel, hit_rate) for name, kernel in kernels.items()}

    def _process(self, name: str, kernel: np.ndarray, hit_rate: Any = 0.0) -> np.ndarray:
        """Returns a Gaussian process's mean at all rows. `kernel` is `[rows, support rows]`."""
        (noise, share), shots = self._settings.processes[name], self._shots
        mean, kernel = share * hit_rate, kernel.astype(float) + self._weights["constant"]
        residuals = self._y - np.broadcast_to(mean, len(kernel))[:shots]
        return mean + kernel @ ridge_weights(kernel[:shots], residuals, noise)

    def _against_support(self, name: str, values: np.ndarray) -> Terms:
        """Returns `values` centred on the support set, their spread, and their label covariance."""
        centred = self._centred(values)
        return {
            f"{name}, centred": centred,
            f"{name}, its spread": np.sqrt(self._support_mean(np.square(centred))),
            f"{name}, with the labels": self._support_mean(centred[: self._shots] * self._y),
        }

    def _support_mean(self, values: np.ndarray) -> np.ndarray:
        """Averages over the support rows, and gives 0 if there are none."""
        return values[: self._shots].sum(0) / max(self._shots, 1)

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - self._support_mean(values)


def _cosines(rows: np.ndarray, shots: int, caution: float) -> np.ndarray:
    """Returns the cosine similarity of each row with each of the first `shots` rows.

    `caution` is added to each squared length, so that one shared result counts for little.
    """
    scaled = rows / np.sqrt(np.square(rows).sum(1, keepdims=True) + caution)
    return scaled @ scaled[:shots].T


def _softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the softmax of the `logits`, which may be empty."""
    weights = np.exp(logits - logits.max(initial=0))
    return weights / (weights.sum() or 1)
