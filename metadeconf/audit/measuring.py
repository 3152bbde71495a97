"""The one measurement behind every audit: models score tasks that they did and did not train on.

With one trained model, those are different tasks. With folds, every task is scored both ways.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.audit.effects import Effect, typical_ratio

CONDITIONS = {
    "before": "before adaptation",
    "after": "after adaptation",
    "swapped": "on another task's support",
    "constant": "a constant prediction",
}
BEFORE, AFTER, SWAPPED, CONSTANT = range(len(CONDITIONS))
# The built-in `map`, or one that works in parallel.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Trial(NamedTuple):
    """A request to score a model: the episodes, and the condition under which it answers.

    Attributes:
        supports: For each episode, the index of the episode whose support set it is given.
        adapts: Whether the model may read that support set's labels.
        subsets: Masks `[episodes, rows]` of query rows, each of which is also scored on its own.
    """

    episodes: Any
    supports: np.ndarray
    adapts: bool = True
    subsets: Sequence[np.ndarray] = ()


# Returns each task's metric and error, `[1 + subsets, tasks, 2]`, with NaN for a task without rows.
Scorer = Callable[[Trial], np.ndarray]


class TrainedOn(NamedTuple):
    """A model that was trained on a fold's tasks.

    Attributes:
        score: Scores the model.
        withheld: Marks the query rows that were kept out of its training, `[episodes, rows]`.
    """

    score: Scorer
    withheld: np.ndarray | None = None


class Fold(NamedTuple):
    """A set of tasks, with the models that are scored on it.

    Attributes:
        donors: For each episode, the index of an episode of another task, to swap data with.
        names: Each task's name. A task may have several episodes.
        constant: Each task's metric and error under a constant prediction, `[tasks, 2]`.
        seen_by: The models that were trained on these tasks.
        held_out_by: The model that was not, if there is one.
    """

    episodes: Any
    donors: np.ndarray
    names: Sequence[Any]
    constant: np.ndarray
    seen_by: Sequence[TrainedOn] = ()
    held_out_by: Scorer | None = None

    def trial(self, condition: int = AFTER) -> Trial:
        """Returns the trial for `AFTER`, `BEFORE` or `SWAPPED`.

        `BEFORE` also gets another task's support set, so that its inputs cannot reveal the task.
        """
        supports = np.arange(len(self.donors)) if condition == AFTER else self.donors
        return Trial(self.episodes, supports, adapts=condition != BEFORE)


@dataclasses.dataclass(frozen=True)
class Measurements:
    """The scores of all folds' tasks, with NaN where a task was not scored in some way.

    Attributes:
        seen, held_out: The metric and the error under each of the `CONDITIONS`, by a model that was
            trained on the task and by one that was not, `[conditions, tasks, 2]`.
        is_seen, is_held_out: Mark the tasks that have those scores.
        adapted: The error after adaptation of each model that saw the task, `[tasks, models]`.
        withheld: Errors on the query rows that were withheld from each such model, `[3, tasks,
            models]`. The first axis has a model that was trained on those rows, the model that they
            were withheld from, and the model that held the whole task out.
        folds: Each task's fold.
    """

    seen: np.ndarray
    held_out: np.ndarray
    is_seen: np.ndarray
    is_held_out: np.ndarray
    adapted: np.ndarray
    withheld: np.ndarray
    folds: np.ndarray
    names: list[Any]

    @property
    def is_paired(self) -> bool:
        """Tells whether any task was scored both as a training task and as a held-out one."""
        return bool((self.is_seen & self.is_held_out).any())

    @property
    def scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `seen` and `held_out` without the tasks that lack them."""
        return self.seen[:, self.is_seen], self.held_out[:, self.is_held_out]

    @functools.cached_property
    def least(self) -> float:
        """Returns the error that counts as perfect: 0, or the least one if some are negative."""
        errors = (self.seen[..., 1], self.held_out[..., 1], self.adapted, self.withheld)
        return min(np.min(part, initial=0, where=np.isfinite(part)) for part in errors)

    @functools.cached_property
    def floor(self) -> float:
        """Returns the `floor` for `typical_ratio`: the median error on held-out tasks.

        Two lower bounds keep it above 0 where most tasks have no error.
        """
        errors = self.scores[1][..., 1] - self.least
        return max(np.median(errors[AFTER]), 0.1 * errors[AFTER].mean(), 1e-9 * errors.mean())

    def ratio(self, higher: np.ndarray, lower: np.ndarray) -> Effect:
        """Compares two errors of a typical task."""
        return typical_ratio(self.above_least(higher), self.above_least(lower), self.floor)

    def above_least(self, errors: np.ndarray) -> np.ndarray:
        """Shifts errors so that a perfect one is 0, as ratios need."""
        return np.maximum(errors - self.least, 0)


def measure(folds: Sequence[Fold], run: Map = map) -> Measurements:
    """Scores every fold under every condition. `run` may work on several folds at once."""
    models = max(len(fold.seen_by) for fold in folds)
    parts = zip(*run(functools.partial(_measure_fold, models), folds), strict=True)
    seen, held_out, adapted, withheld = (np.concatenate(part, axis=-2) for part in parts)
    places = np.repeat(np.arange(len(folds)), [len(fold.names) for fold in folds])
    is_seen, is_held_out = np.array(
        [(bool(fold.seen_by), bool(fold.held_out_by)) for fold in folds]
    )[places].T
    names = [name for fold in folds for name in fold.names]
    return Measurements(seen, held_out, is_seen, is_held_out, adapted, withheld, places, names)


def errors_in(
    folds: Sequence[Fold],
    scorers: Sequence[Scorer | None],
    trial: Callable[[Fold], Trial] = Fold.trial,
    run: Map = map,
) -> np.ndarray:
    """Returns each task's error under its fold's scorer, or NaN in a fold that has no scorer."""

    def errors(pair: tuple[Fold, Scorer | None]) -> np.ndarray:
        fold, score = pair
        return score(trial(fold))[0, :, 1] if score else np.full(len(fold.names), np.nan)

    return np.concatenate(list(run(errors, zip(folds, scorers, strict=True))))


def _measure_fold(models: int, fold: Fold) -> tuple[np.ndarray, ...]:
    """Returns one fold's part of `seen`, `held_out`, `adapted` and `withheld` in `Measurements`.

    `models` is the most models that saw any fold. A fold with fewer is padded with NaN.
    """
    tasks = len(fold.names)
    subsets = [model.withheld for model in fold.seen_by if model.withheld is not None]
    trial = fold.trial()._replace(subsets=subsets)
    seen = [model.score(trial) for model in fold.seen_by]
    held_out = fold.held_out_by(trial) if fold.held_out_by else None

    def conditions(score: Scorer | None, after: np.ndarray | None) -> np.ndarray:
        if score is None or after is None:
            return np.full((len(CONDITIONS), tasks, 2), np.nan)
        before, swapped = (score(fold.trial(condition))[0] for condition in (BEFORE, SWAPPED))
        return np.stack([before, after[0], swapped, fold.constant])

    adapted, withheld = np.full((tasks, models), np.nan), np.full((3, tasks, models), np.nan)
    for place, scores in enumerate(seen):
        adapted[:, place] = scores[0, :, 1]
        if subsets and held_out is not None:
            # The model before this one withheld other rows, and so was trained on these.
            trained = seen[place - 1] if len(seen) > 1 else np.full(scores.shape, np.nan)
            withheld[..., place] = [
                by_model[1 + place, :, 1] for by_model in (trained, scores, held_out)
            ]
    first = (fold.seen_by[0].score, seen[0]) if seen else (None, None)
    return conditions(*first), conditions(fold.held_out_by, held_out), adapted, withheld
