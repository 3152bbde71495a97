"""The losses and metrics of predicted distributions on a scoring set.

Most are given for each unit: a task, a group of tasks or a class. Only units are independent of
each other, so standard errors are taken over them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metadeconf.auto.dataset.batches import in_batches
from metadeconf.auto.dataset.episodes import Episodes
from metadeconf.auto.dataset.labels import Target
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.base import Predictor
from metadeconf.gp.distributions import Distribution, Predictive
from metadeconf.gp.likelihoods import Labels, Likelihood, Normal
from metadeconf.gp.likelihoods.several import parts_of

# Methods are judged by their log loss plus this times the logarithm of their mean error. For normal
# labels of even noise, the log loss itself holds ½ of the latter. The value is a judgement of how
# much an accurate mean matters beside a good interval.
ERROR_WEIGHT = 2.0
# A round cap on a label's log loss, in nats, so that one outlier cannot decide a choice.
MOST_LOG_LOSS = 25.0
# A rough figure for how much two fits of one method differ in their mean log loss.
_SEED_EFFECT = 0.007


class Sample(NamedTuple):
    """A random sample of a scoring set's labels, laid out as if they were one task's.

    Attributes:
        distribution: The predictions of those labels.
        shares: Each label's weight. They add up to 1.
        units: Each label's unit.
    """

    distribution: Distribution
    labels: Labels
    shares: np.ndarray
    units: np.ndarray

    @classmethod
    def of(cls, distribution: Distribution, scoring_set: ScoringSet, most: int) -> "Sample":
        """Picks at most about `most` labels, with all the targets of each picked row."""
        y, known = scoring_set.episodes.query.y, scoring_set.known
        targets = y.shape[2] if y.ndim == 3 else 1
        rows = np.flatnonzero(known.reshape(-1, targets).any(1))
        rows = np.random.default_rng(0).permutation(rows)[: max(most // targets, 1)]
        tasks, places = np.divmod(
            (targets * rows[:, None] + np.arange(targets)).ravel(), known.shape[1]
        )

        def picked(values: np.ndarray) -> np.ndarray:
            """Selects the sampled labels: the last axis for numbers, the second for classes."""
            if isinstance(distribution, Predictive):
                return np.ascontiguousarray(values[tasks, ..., places].T[None])
            return values[tasks, places][None]

        shares, units = np.zeros(known.shape), np.zeros(known.shape, int)
        shares[known], units[known] = scoring_set.shares, scoring_set.label_units
        labels = Labels._make(
            None if field is None else picked(field) for field in scoring_set.labels
        )
        sampled = distribution.combined([distribution], lambda arrays: picked(arrays[0]))
        return cls(sampled, labels, picked(shares)[0] / picked(shares).sum(), picked(units)[0])


def predicted(
    predictor: Predictor, dataset: Dataset, episodes: Episodes, stored: np.ndarray | None = None
) -> Distribution:
    """Predicts episodes of row numbers. They refer to the dataset's rows, or to `stored`."""
    batches = in_batches(dataset.schema, dataset.stored if stored is None else stored, episodes)
    parts = list(map(predictor.predict, batches))
    return parts[0].joined(parts)


def log_losses(distribution: Distribution, labels: Labels) -> np.ndarray:
    """Returns each label's negative log probability, on the latent scale for a number."""
    log_probs = (
        distribution.latent_log_prob(labels)
        if isinstance(distribution, Predictive)
        else distribution.log_prob(labels)
    )
    return np.minimum(-log_probs, MOST_LOG_LOSS)


def errors(distribution: Predictive, labels: Labels, mean: np.ndarray | None = None) -> np.ndarray:
    """Returns each label's `deviances` from `mean`, which by default is the distribution's."""
    return deviances(distribution.likelihood, labels, distribution.mean() if mean is None else mean)


def deviances(likelihood: Likelihood, labels: Labels, mean: np.ndarray) -> np.ndarray:
    """Returns each label's deviance from `mean`, which generalises the squared error.

    It is 0 where `mean` satisfies a bound. With several targets, each is divided by the deviance
    between the latent values 2 and -2, so that their units do not matter.
    """
    ends = (likelihood.inverse(np.full(labels.values.shape[-1], at)) for at in (2.0, -2.0))
    scale = likelihood.deviance(*ends) + 1e-300 if len(parts_of(likelihood)) > 1 else 1
    return likelihood.error(labels, mean) / scale


def objective(distribution: Distribution, labels: Labels, shares: np.ndarray) -> float:
    """Returns the loss by which methods are calibrated and blended. The `shares` add up to 1."""
    loss = (shares * log_losses(distribution, labels)).sum()
    if not isinstance(distribution, Predictive):
        return float(loss)
    return float(
        loss + ERROR_WEIGHT * np.log((shares * errors(distribution, labels)).sum() + 1e-300)
    )


def losses(distribution: Distribution, scoring_set: ScoringSet) -> np.ndarray:
    """Returns each unit's mean error, or for classes its mean log loss."""
    labels = scoring_set.labels
    return scoring_set.by_unit(
        errors(distribution, labels)
        if isinstance(distribution, Predictive)
        else log_losses(distribution, labels)
    )


def typical_loss(
    distribution: Distribution, scoring_set: ScoringSet, knows_variance: bool
) -> float:
    """Returns the loss that decides how long to train.

    For numbers it is like the `objective`, but it averages each episode's root mean error, since a
    few unlucky support sets would otherwise decide alone. The log loss is left out unless the
    method `knows_variance`, since other methods get theirs only from calibration.
    """
    known, labels = scoring_set.known, scoring_set.labels
    log_loss = (
        scoring_set.by_unit(log_losses(distribution, labels)).mean() if knows_variance else 0.0
    )
    if not isinstance(distribution, Predictive):
        return float(log_loss)
    episode_errors = errors(distribution, labels).sum(1, where=known) / np.maximum(known.sum(1), 1)
    return float(log_loss + 2 * ERROR_WEIGHT * np.log(np.sqrt(episode_errors).mean() + 1e-300))


def metric_name(targets: Sequence[Target]) -> str:
    """Returns the name of what `metric_scores` measures for these targets."""
    return "accuracy" if targets[0].ways else "mse" if len(targets) == 1 else "scaled mse"


def metric_scores(
    distribution: Distribution, scoring_set: ScoringSet, targets: Sequence[Target]
) -> np.ndarray:
    """Returns each unit's accuracy, or its mean squared error in the labels' own units.

    The errors of several targets are each divided by their labels' variance. A prediction that
    satisfies a bound has no error.
    """
    return scoring_set.by_unit(label_scores(distribution.mean(), scoring_set, targets))


def label_scores(
    mean: np.ndarray, scoring_set: ScoringSet, targets: Sequence[Target]
) -> np.ndarray:
    """Returns each label's part in `metric_scores`, from a distribution's mean."""
    labels = scoring_set.labels
    if targets[0].ways:
        return np.where(np.isfinite(mean).all(-1), mean.argmax(-1) == labels.values, np.nan)
    spreads = np.resize([target.spread for target in targets], mean.shape[1])
    return Normal().error(labels, mean) / (spreads**2 if len(targets) > 1 else 1)


def as_numbers(scoring_set: ScoringSet, dataset: Dataset) -> ScoringSet:
    """Returns the same set, with each class that is a rating replaced by its number."""
    target, y = dataset.tasks.targets[0], scoring_set.episodes.query.y
    return scoring_set.with_labels(target.on_scale(y)[..., None]) if target.ways else scoring_set


def is_clearly_lower(log_losses: np.ndarray, others: np.ndarray) -> bool:
    """Tells whether `log_losses` are significantly lower than `others`, paired by unit.

    The gain must be two standard errors beyond what a change of seed could give.
    """
    gains = others - log_losses - _SEED_EFFECT
    return bool(gains.mean() > 2 * gains.std() / np.sqrt(max(len(gains) - 1, 1)))
