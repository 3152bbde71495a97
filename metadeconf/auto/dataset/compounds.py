"""Reads a table's molecules, and each one's results in other tasks: its activity profile."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy

from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.task_names import in_real_tasks, read_tasks
from metadeconf.auto.io.table import Table
from metadeconf.auto.io.text import as_text
from metadeconf.base.codec import Stored
from metadeconf.gp.conditioning import ridge_weights
from metadeconf.sources.cache import digest
from metadeconf.sources.molecules import BITS, Descriptions, descriptions

# The entry in `Schema.habits` for a table of salts or mixtures, whose SMILES keep every part.
WHOLE_MOLECULES = "whole molecules"
# Only tables above this round size are cached. Smaller ones are quick, and would litter the cache.
_CACHED_ROWS = 1000
# The fewest labels that must match a known task's results to show that it is a copy: if they all
# differ, and if some are equal, as classes are. Both are rules of thumb for ruling out chance.
_LEAST_DISTINCT_MATCHES, _LEAST_TIED_MATCHES = 5, 24


@dataclasses.dataclass(frozen=True)
class ResultSettings(Stored):
    """Holds the settings by which known results are summarised. A stored fit keeps them.

    Attributes:
        wildest: Results are clipped to this many of their task's standard deviations.
        tested: Replaces a standardised result of 0, which in a sparse matrix would mean untested.
        ridge: The penalty of the ridge regression that is fitted to each known task.
        most_fitted: The most molecules that such a regression is fitted on.
    """

    wildest: float = 2.5
    tested: float = 1e-6
    ridge: float = 0.3
    most_fitted: int = 300


@dataclasses.dataclass(frozen=True, eq=False)
class KnownResults:
    """Holds each compound's result in each task, standardised within that task.

    Attributes:
        profiles: The results, as a sparse `[compounds + 1, tasks]`. The last row is empty, and
            serves for unknown compounds.
        packed: Each compound's fingerprint, with its bits packed into bytes.
        digest: A hash of the table's content, which does not depend on the order of its rows.
    """

    compounds: pd.Index
    tasks: pd.Index
    profiles: Any
    packed: np.ndarray
    digest: str
    settings: ResultSettings = dataclasses.field(default_factory=ResultSettings)
    _models: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @staticmethod
    def can_hold(targets: Sequence[Target]) -> bool:
        """Tells whether there is one target, and it holds numbers, ratings or two classes."""
        return len(targets) == 1 and ((targets[0].ways or 0) <= 2 or bool(targets[0].values))

    @classmethod
    def empty(cls) -> "KnownResults":
        none, packed = pd.Index([], str), np.zeros((0, BITS // 8), np.uint8)
        return cls(none, none, scipy.sparse.csr_array((1, 0), dtype=np.float32), packed, "")

    @classmethod
    def read(
        cls, table: Table, task: str, smiles: str, target: Target, settings: ResultSettings
    ) -> "KnownResults":
        """Reads the results in every labelled row, even of tasks too small to be trained on."""
        owners, names = read_tasks(table, task)
        labels, _, labelled = target.read(table, in_real_tasks(owners))
        described, places = _described(table, smiles)
        rows = pd.DataFrame({"molecule": places, "task": owners, "value": target.on_scale(labels)})
        rows = rows[labelled & (owners >= 0)]
        texts = as_text(table.cells(smiles)).to_numpy()[rows.index]
        content = digest(names, sorted(zip(rows.task, texts, rows.value, strict=True)))
        rows = rows[read_molecules(table, smiles)[1][rows.index]]
        compounds, first, codes = np.unique(described.compounds, True, True)
        means = rows.value.groupby([codes[rows.molecule], rows.task]).mean()
        by_task = means.groupby(level=1)
        scores = ((means - by_task.transform("mean")) / by_task.transform("std", ddof=0)).fillna(0)
        scores = scores.clip(-settings.wildest, settings.wildest)
        scores = scores.mask(scores.abs() < settings.tested, settings.tested)
        where = tuple(means.index.get_level_values(level) for level in (0, 1))
        shape = (len(compounds) + 1, len(names))
        profiles = scipy.sparse.csr_array((scores.to_numpy(np.float32), where), shape)
        packed = described.packed[first]
        return cls(pd.Index(compounds), pd.Index(names), profiles, packed, content, settings)

    @functools.cached_property
    def centres(self) -> np.ndarray:
        """Returns each task's mean of `unit_fingerprints`."""
        means = np.zeros((len(self.tasks), BITS), np.float32)
        for task in np.flatnonzero(np.diff(self._by_task.indptr)).tolist():
            means[task] = self._results(task)[0].mean(0)
        return means

    @functools.cached_property
    def centre_lengths(self) -> np.ndarray:
        return np.linalg.norm(self.centres, axis=1)

    def model(self, task: int) -> np.ndarray:
        """Returns the weights of a ridge regression of a task's results on centred fingerprints."""
        if task not in self._models:
            x, y = self._results(task)
            x -= self.centres[task]
            self._models[task] = x.T @ ridge_weights(x @ x.T, y, self.settings.ridge)
        return self._models[task]

    @functools.cached_property
    def _by_task(self) -> Any:
        return self.profiles.tocsc()

    def _results(self, task: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns unit fingerprints and results for up to `most_fitted` of a task's compounds."""
        # Compounds are in the order of their hashes, so the first ones are a random sample.
        start, end = self._by_task.indptr[task : task + 2]
        sample = slice(start, min(end, start + self.settings.most_fitted))
        return unit_fingerprints(self.packed[self._by_task.indices[sample]]), self._by_task.data[
            sample
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class Compounds:
    """Links each row, by its number, to its molecule and to the known results that it may read.

    Attributes:
        places, profile_rows: Each row's index in `described`, and in `known.profiles`.
        row_tasks: Each row's task, as an index in `known.tasks`, or -1 if it is not a known task.
        groups: For each known task, a number that it shares with those in its group.
        usable: Marks the known tasks whose results may be read at all.
    """

    described: Descriptions
    known: KnownResults
    places: np.ndarray
    profile_rows: np.ndarray
    row_tasks: np.ndarray
    groups: np.ndarray
    usable: np.ndarray

    @classmethod
    def of(
        cls,
        tables: Sequence[Table],
        smiles: str,
        known: KnownResults,
        names: Sequence[str],
        owners: np.ndarray,
    ) -> "Compounds":
        """Builds it for the rows of all `tables` in turn. `owners` has their tasks in `names`."""
        parts, places = zip(*(_described(table, smiles) for table in tables), strict=True)
        starts = np.cumsum([0, *(len(part.packed) for part in parts)])
        described = Descriptions._make(map(np.concatenate, zip(*parts, strict=True)))
        joined = np.concatenate(list(map(np.add, places, starts)))
        profile_rows = known.compounds.get_indexer(described.compounds) % known.profiles.shape[0]
        row_tasks, count = np.append(known.tasks.get_indexer(names), -1)[owners], len(known.tasks)
        usable = np.ones(count, bool)
        return cls(
            described, known, joined, profile_rows[joined], row_tasks, np.arange(count), usable
        )

    def without(self, names: Sequence[str]) -> "Compounds":
        """Returns a copy that hides the results of the named tasks, and of their groups."""
        hidden = np.isin(self.groups, self.groups[self.known.tasks.isin(names)])
        return dataclasses.replace(self, usable=self.usable & ~hidden)

    def copy_of(self, rows: np.ndarray, labels: np.ndarray) -> int:
        """Returns the known task whose results match these labels too exactly for chance, or -1."""
        distinct = len(np.unique(labels))
        if distinct < 2 or len(rows) < (
            _LEAST_DISTINCT_MATCHES if distinct == len(rows) else _LEAST_TIED_MATCHES
        ):
            return -1
        results = self.known.profiles[self.profile_rows[rows]]
        for task in np.flatnonzero(np.bincount(results.indices) == len(rows)):
            task_results = results[:, [task]].toarray()[:, 0]
            unclipped = np.abs(task_results) < self.known.settings.wildest
            is_testable = (
                unclipped.sum() >= _LEAST_DISTINCT_MATCHES - 1
                and np.ptp(task_results[unclipped])
                and np.ptp(labels[unclipped])
            )
            if (
                is_testable
                and np.corrcoef(task_results[unclipped], labels[unclipped])[0, 1] > 1 - 1e-9
            ):
                return int(task)
        return -1

    def visible_to(self, row: int) -> np.ndarray:
        """Marks the known tasks that a row may read. Its task and group would leak its label."""
        task = self.row_tasks[row]
        return self.usable if task < 0 else self.usable & (self.groups != self.groups[task])


def read_molecules(
    table: Table, smiles: str | None, standard: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's packed fingerprint, and a mask of the rows whose SMILES parsed.

    If `smiles` is None, the fingerprints have no width and every row is marked.
    """
    if smiles is None:
        return np.zeros((len(table), 0), np.uint8), np.ones(len(table), bool)
    described, places = _described(table, smiles, standard)
    parsed = (described.compounds != "")[places]
    table.count(table.cells(smiles), ~parsed, "whose SMILES is empty or does not parse, not used")
    return described.packed[places], parsed


def compound_names(table: Table, smiles: str, standard: bool) -> np.ndarray:
    """Returns a name for each row's molecule, which is the same however its SMILES is written."""
    described, places = _described(table, smiles, standard)
    return described.compounds[places]


def holds_mixtures(smiles: pd.Series) -> bool:
    """Tells whether most SMILES have several parts, as salts and mixtures do."""
    return bool(as_text(smiles).str.contains(r"^\S*\.").mean() > 0.5)


def with_row_numbers(stored: np.ndarray) -> np.ndarray:
    """Adds each row's number as a last column. Float32 is exact up to the limit on rows."""
    return np.column_stack([stored, np.arange(len(stored), dtype=stored.dtype)])


def unit_fingerprints(packed: np.ndarray) -> np.ndarray:
    """Unpacks fingerprints and scales each to unit length."""
    bits = np.unpackbits(packed, axis=-1).astype(np.float32)
    return bits / np.sqrt(bits.sum(-1, keepdims=True).clip(1))


def _described(table: Table, smiles: str, standard: bool = True) -> tuple[Descriptions, np.ndarray]:
    """Returns the descriptions of a column's distinct molecules, and each row's index in them.

    The table keeps the result, so that RDKit parses a column only once.
    """
    if (smiles, standard) not in table.molecules:
        texts = as_text(table.cells(smiles)).tolist()
        whole = WHOLE_MOLECULES in (*table.shown, *table.habits)
        cache = len(texts) > _CACHED_ROWS
        table.molecules[smiles, standard] = descriptions(texts, cache, standard, whole)
    return table.molecules[smiles, standard]
