"""Picks the next rows to measure for one task, from a pool of candidates of any size."""

import dataclasses
import math

import numpy as np

from metadeconf.auto.dataset.batches import on_all_cores
from metadeconf.auto.dataset.episodes import Answers, Episodes
from metadeconf.auto.dataset.schema import Schema
from metadeconf.auto.predictors.ensembles import MANY_SUPPORT_ROWS
from metadeconf.auto.searching.beliefs import Adviser, SearchGoal, Surrogates
from metadeconf.auto.searching.similarity import Similarity

# To bound the memory, a pool is scored in pieces of at most this many rows and input values.
_ROWS_AT_ONCE, _VALUES_AT_ONCE = 4096, 2_000_000
# A batch is picked from a shortlist of this many candidates, or of this many for each pick if that
# is more. The shortlist's whole covariance matrix is needed.
_SHORTLIST, _FOR_EACH_PICK = 400, 3
# At most this many rows of the pool set the length scale of the single-task Gaussian process.
_SAMPLED_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Campaign:
    """Picks the next candidates of a search. `support` and `pool` are row numbers in `stored`.

    Attributes:
        stored, answers: Each row's inputs and labels.
        identities: An id for each row, which rows of the same candidate share.
    """

    schema: Schema
    stored: np.ndarray
    answers: Answers
    identities: np.ndarray
    surrogates: Surrogates
    objective: SearchGoal

    def picks(self, support: np.ndarray, pool: np.ndarray, count: int) -> np.ndarray:
        """Returns up to `count` rows of the `pool`, given the rows that have been measured."""
        support, size = self._best_and_sample(support), max(_SHORTLIST, _FOR_EACH_PICK * count)
        firsts = np.sort(np.unique(self.identities[pool], return_index=True)[1])
        pool = pool[firsts] if len(firsts) >= count else pool
        if len(pool) > size and self.objective.goal == "learn":
            pool = np.sort(np.random.default_rng(0).choice(pool, size, replace=False))
        elif count == 1:
            return pool[[self.gains(support, pool).argmax()]]
        elif len(pool) > size:
            pool = pool[_shortlist(self.gains(support, pool), size)]
        belief = self._adviser(pool).belief(self._task(support, pool))
        return pool[belief.batch(count, self.identities[pool])]

    def gains(self, support: np.ndarray, pool: np.ndarray) -> np.ndarray:
        """Returns the acquisition value of each row of the `pool`, if it alone is measured next."""
        adviser, fitting = self._adviser(pool), _VALUES_AT_ONCE // math.prod(self.schema.row_shape)
        pieces = np.array_split(pool, math.ceil(len(pool) / np.clip(fitting, 1, _ROWS_AT_ONCE)))
        gains = on_all_cores(lambda rows: adviser.belief(self._task(support, rows)).gains(), pieces)
        return np.nan_to_num(np.concatenate(list(gains)))

    def _adviser(self, pool: np.ndarray) -> Adviser:
        """Returns an `Adviser` whose single-task kernel suits the spread of the `pool`."""
        x = self._task(pool[:0], pool[:: math.ceil(len(pool) / _SAMPLED_ROWS)]).query.x[0]
        x, width = np.nan_to_num(x.reshape(len(x), -1)), math.prod(self.schema.row_shape)
        similarity = Similarity.of_rows(x, width, self.schema.bits)
        return Adviser(self.surrogates, similarity, self.objective)

    def _task(self, support: np.ndarray, pool: np.ndarray) -> Episodes:
        """Returns one episode, with the rows of the `pool` as its queries."""
        halves = (self.answers.padded([rows], max(len(rows), 1)) for rows in (support, pool))
        return self.schema.inputs(self.stored, Episodes._make(halves))

    def _best_and_sample(self, support: np.ndarray) -> np.ndarray:
        """Of very many labelled rows, keeps the best quarter and an even sample of the others."""
        if len(support) <= MANY_SUPPORT_ROWS:
            return support
        y, objective = self.answers.y[support], self.objective
        merits = objective.sign * (y[:, objective.place] if y.ndim == 2 else y == objective.place)
        best, others = np.split(np.argsort(-merits, kind="stable"), [MANY_SUPPORT_ROWS // 4])
        spaced = np.linspace(0, len(others) - 1, MANY_SUPPORT_ROWS - len(best)).astype(int)
        return support[np.sort(np.r_[best, others[spaced]])]


def _shortlist(gains: np.ndarray, size: int) -> np.ndarray:
    """Returns the indices of `size` candidates: half are the best, and half spread over the ranks.

    The latter's ranks grow geometrically. In a dense pool the best are all neighbours, and a batch
    needs good candidates from elsewhere.
    """
    later = np.geomspace(1, len(gains) - size + 1, size - size // 2).astype(int) - 1
    ranks = np.arange(size) + np.r_[np.zeros(size // 2, int), later]
    return np.argsort(-gains, kind="stable")[ranks]
