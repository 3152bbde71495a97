"""Scores predictions on a scoring set, with a value for each task, group or class."""

from collections.abc import Sequence

import numpy as np

from metadeconf.auto.dataset.draws import ScoringSet
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.predictors.base import LEAST_CHANCE, dense_labels


def metric_name(targets: Sequence[Target]) -> str:
    return "accuracy" if targets[0].ways else "mse" if len(targets) == 1 else "scaled mse"


def metric_scores(
    values: np.ndarray, scoring_set: ScoringSet, targets: Sequence[Target]
) -> np.ndarray:
    """Returns the accuracy, or the mean squared error in the labels' own units.

    The errors of several targets are each divided by their labels' variance.
    """
    y = scoring_set.episodes.query.y
    if targets[0].ways:
        return scoring_set.by_unit(
            np.where(np.isfinite(values).all(-1), values.argmax(-1) == y, np.nan)
        )
    scale = targets[0].spread ** 2 if len(targets) == 1 else 1
    return scale * scoring_set.by_unit(_over_targets(np.square(values - y, dtype=float), y))


def losses(values: np.ndarray, scoring_set: ScoringSet, targets: Sequence[Target]) -> np.ndarray:
    """Returns the loss that methods are chosen by: the squared error, or for classes the log
    loss."""
    if not targets[0].ways:
        return metric_scores(values, scoring_set, targets)
    chances = np.take_along_axis(values, scoring_set.episodes.query.y[..., None], axis=-1)[..., 0]
    return scoring_set.by_unit(-np.log(np.maximum(chances, LEAST_CHANCE)))


def typical_loss(values: np.ndarray, scoring_set: ScoringSet, targets: Sequence[Target]) -> float:
    """Returns the loss that decides how long to train.

    For numbers it is the mean of each episode's root mean squared error, since a few unlucky
    support sets would otherwise decide alone.
    """
    if targets[0].ways and values.shape[-1] > 1:
        return float(losses(values, scoring_set, targets).mean())
    _, y, mask, *_ = scoring_set.episodes.query
    if ratings := targets[0].values:
        y = targets[0].scaled(np.array(ratings))[y]
    squares = _over_targets(np.square(values - y, dtype=float), y)
    return float(np.sqrt(squares.mean(1, where=mask)).mean())


def brier_scores(chances: np.ndarray, scoring_set: ScoringSet) -> np.ndarray:
    """Returns half the squared distance to the one-hot label, which for two classes is the usual
    score."""
    labels = dense_labels(scoring_set.episodes.query.y, chances.shape[-1])
    return scoring_set.by_unit(np.square(chances - labels).sum(-1) / 2)


def area_under_curve(chances: np.ndarray, scoring_set: ScoringSet) -> float:
    """Returns the AUC over all rows.

    With more than two classes, the mean of each against the rest. It is NaN if the rows have one
    class only.
    """
    from sklearn.metrics import roc_auc_score  # Slow to import.

    query, (shares, _) = scoring_set.episodes.query, scoring_set.shares()
    y, chances = query.y[query.mask], np.nan_to_num(chances[query.mask])
    if len(present := np.unique(y)) < 2:
        return np.nan
    return float(
        np.mean([roc_auc_score(y == one, chances[:, one], sample_weight=shares) for one in present])
    )


def coverage(bounds: np.ndarray, scoring_set: ScoringSet) -> np.ndarray:
    y = scoring_set.episodes.query.y
    return scoring_set.by_unit(_over_targets((bounds[..., 0] <= y) & (y <= bounds[..., 1]), y))


def _over_targets(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    known = ~np.isnan(y)
    return np.where(known, scores, 0).sum(-1) / np.maximum(known.sum(-1), 1)
