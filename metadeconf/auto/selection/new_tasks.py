"""Packs new tasks of any size into episodes, and predicts their query rows."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from metadeconf.auto.dataset.batches import in_batches, next_power_of_two, padded, rows_by_task
from metadeconf.auto.predictors.base import LEVEL, Prediction
from metadeconf.auto.selection.ensembles import MANY_SUPPORT_ROWS, sides
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.auto.selection.workers import Workers
from metadeconf.base.episodes import Episodes
from metadeconf.base.errors import require

_MOST_QUERIES, _MOST_PAIRS = 256, 20_000_000
# Support sets are padded to the shots times a power of this, since each size is compiled anew.
_SIZE_RATIO = 4


class Strangeness(NamedTuple):
    """Says how unlike training each query row is, in its time and in its other inputs."""

    undated_share: np.ndarray
    excess: np.ndarray


def predict_rows(
    model: FittedModel,
    support: np.ndarray,
    labels: np.ndarray,
    owners: np.ndarray,
    query: np.ndarray,
    askers: np.ndarray,
) -> tuple[Prediction, Strangeness]:
    """Predicts each row of `query`. It gives NaN where the row's task, in `askers`, is -1.

    Where a row's time is unknown, this averages over the times that it could be.
    """
    stored = np.concatenate([query, support])
    # Query rows get labels of zero, which no predictor reads.
    labels = np.concatenate([np.zeros((len(query), *labels.shape[1:]), labels.dtype), labels])
    column, times = None, np.zeros(len(support))
    guesses: Sequence[np.ndarray | None] = [None]
    if order := model.schema.order:
        column = model.schema.places[order.name][0]
        filled, guesses = order.guesses(support[:, column], owners, query[:, column], askers)
        stored[len(query) :, column], times = filled, filled + support[:, column + 1].astype(float)
    supports = {
        task: len(query) + rows[np.argsort(times[rows], kind="stable")]
        for task, rows in rows_by_task(owners).items()
    }
    batches, made = _packed(model, supports, rows_by_task(askers), labels), []
    predict = functools.partial(model.predict, stored, bounds=True, each=Workers().map)
    # The nearest guess comes last, so that no row counts as strange for a time it may not have.
    for guess in reversed(guesses):
        if guess is not None:
            stored[: len(query), column] = guess
        made.append(Prediction(*_by_row(batches, len(query), predict)))

    def strangeness(episodes: Episodes) -> Iterable[np.ndarray]:
        parts = [
            (model.undated_share(batch)[:real], model.reach.excess(batch.query.x)[:real])
            for batch, real in in_batches(model.schema, stored, episodes)
        ]
        return map(np.concatenate, zip(*parts, strict=True))

    return _averaged(made), Strangeness(*_by_row(batches, len(query), strangeness))


def _packed(
    model: FittedModel,
    supports: dict[int, np.ndarray],
    queries: dict[int, np.ndarray],
    labels: np.ndarray,
) -> list[Episodes]:
    """Returns the tasks in a few batches, each with support sets of about one size."""
    require(queries, "No query row can be read; check the SMILES.")
    most = max(len(supports.get(task, ())) for task in queries)
    groups = defaultdict(list)
    for task, rows in queries.items():
        known, size = supports.get(task, np.zeros(0, int)), model.shots
        while size < len(known):
            size *= _SIZE_RATIO
        groups[min(size, max(most, model.shots)), len(known) > MANY_SUPPORT_ROWS].append(
            (known, rows)
        )
    batches = []
    for (size, many), tasks in groups.items():
        # Each piece of a task's queries adapts anew, which a large support set makes slow.
        longest = max(len(rows) for _, rows in tasks)
        pairs = _MOST_PAIRS // (size * len(model.targets) ** 2)
        length = max(
            min(longest, pairs) if many else min(next_power_of_two(longest), _MOST_QUERIES), 1
        )
        pieces = [
            (known, piece)
            for known, rows in tasks
            for piece in np.split(rows, range(length, len(rows), length))
        ]
        known, asked = zip(*pieces, strict=True)
        batches.append(Episodes(padded(known, size, labels), padded(asked, length, labels)))
    return batches


def _by_row(
    batches: list[Episodes], rows: int, measure: Callable[[Episodes], Iterable[Any]]
) -> list[np.ndarray]:
    """Puts each array `[tasks, rows, ...]` that `measure` gives back in the query's order."""
    results: list[np.ndarray] = []
    for episodes in batches:
        parts, query = [part for part in measure(episodes) if part is not None], episodes.query
        results = results or [np.full((rows, *part.shape[2:]), np.nan) for part in parts]
        for result, part in zip(results, parts, strict=True):
            result[query.x[query.mask]] = part[query.mask]
    return results


def _averaged(guesses: list[Prediction]) -> Prediction:
    """The intervals also take in how much the guesses differ."""
    values = np.array([some.values for some in guesses])
    if guesses[0].bounds is None:
        return Prediction(values.mean(0))
    variances = np.mean(np.square(list(map(sides, guesses))), axis=0)
    variances += np.square(scipy.special.ndtri((1 + LEVEL) / 2)) * values.var(0)[..., None]
    return Prediction(values.mean(0), values.mean(0)[..., None] + np.sqrt(variances) * [-1, 1])
