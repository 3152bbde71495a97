"""Two ways to improve a fitted task prior with boosted trees, which find steps and interactions.

`Boosted` adds trees to the prior's mean, as in Sigrist, "Gaussian process boosting", JMLR 2022.
`Stacked` lets trees correct the prior's prediction, given a summary of the support set.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from metadeconf.auto.dataset.batches import in_pieces
from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.base import Predictor, Stage, dense_labels
from metadeconf.auto.predictors.prior import ServedPrior
from metadeconf.auto.predictors.trees import Trees, grow_trees, tree_rows
from metadeconf.base.codec import Stored
from metadeconf.gp.distributions import LEAST_CHANCE, Categorical, Distribution, Predictive
from metadeconf.gp.kernels import squared_distances
from metadeconf.gp.likelihoods.several import parts_of

if TYPE_CHECKING:
    from metadeconf.auto.predictors.training_set import TrainingSet


# The boosting rounds after which a stage is scored. Like the other numbers here, they are rules of
# thumb.
ROUNDS = (10, 25, 60, 140)
# LightGBM's settings.
_OPTIONS = {"learning_rate": 0.06, "num_leaves": 20, "feature_fraction": 0.5}
# `Boosted` trains on this many times as many query rows as the tasks have rows.
_PASSES = 2
# `Stacked` aims for at least this many query rows.
_STACKED_ROWS = 60_000
# Neither method aims for more query rows than this.
_MOST_ROWS = 200_000
# `Stacked` draws at most this many episodes, or as many as there are tasks. Where tasks have few
# queries, adapting to enough episodes for `_STACKED_ROWS` would take too long.
_STACKED_EPISODES = 2000
# Residuals are clipped at this many times their 90th percentile, so that no tree fits an outlier.
_WILDEST_RESIDUAL = 10


@dataclasses.dataclass(frozen=True)
class SupportSummary(Stored):
    """Computes features for trees, which compare each query row with its support set.

    Attributes:
        ordered: Whether the support rows are in order of time.
        most_centred: Up to this many inputs are also measured from the support set's mean.
        tie: Rows this close to the nearest one count as nearest too, whatever their order.
    """

    ordered: bool
    most_centred: int = 100
    tie: float = 1e-3

    def __call__(
        self, support: Rows, query_x: np.ndarray, values: np.ndarray, numeric: bool
    ) -> np.ndarray:
        """Returns the features `[tasks, queries, features]`.

        `values` has the queries' predictions, on the scale of `support.y`, where classes are
        one-hot.
        """
        x, y, mask, *_ = support
        real, tasks = mask[..., None], np.arange(len(x))[:, None]
        sizes, shares = real.sum(1, keepdims=True), support.shares[:, None]
        shares = shares / np.where(sizes, shares.sum(-1, keepdims=True), 1)
        mean = shares @ y
        first = y[tasks, mask.argmax(1)[:, None]] if self.ordered else mean
        last = y[tasks, -1 - mask[:, ::-1].argmax(1)[:, None]] if self.ordered else mean
        distances = np.where(mask[:, None], squared_distances(query_x, x), np.finfo(np.float32).max)
        nearest = mask[:, None] & (distances <= distances.min(-1, keepdims=True) + self.tie)
        labels = [mean, last, nearest @ y / np.maximum(nearest.sum(-1, keepdims=True), 1)]
        if numeric:
            labels += [np.where(real, y, mean).min(1, keepdims=True)]
            labels += [np.where(real, y, mean).max(1, keepdims=True)]
        parts = [query_x, values, sizes, last - first, distances.min(-1, keepdims=True)]
        parts += [np.sqrt(shares @ np.square(y - mean)), *(label - values for label in labels)]
        if x.shape[-1] <= self.most_centred:
            parts.append(query_x - shares @ x)
        whole = [np.broadcast_to(part, (*query_x.shape[:2], part.shape[-1])) for part in parts]
        return np.concatenate(whole, axis=-1, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Boosted(Predictor):
    """A task prior whose mean has boosted trees added to it, before it adapts to a support set."""

    prior: ServedPrior
    trees: list[Trees]

    def predict(self, episodes: Episodes) -> Distribution:
        return self.prior.predict(_with_means(self.prior, episodes, self.trees))


@dataclasses.dataclass(frozen=True)
class Stacked(Predictor):
    """A task prior whose adapted predictions are corrected by boosted trees.

    Attributes:
        shots: The size of the largest support set that the trees were trained on.
        summary: Computes the trees' features.
    """

    prior: ServedPrior
    trees: Trees
    shots: int
    summary: SupportSummary

    def predict(self, episodes: Episodes) -> Distribution:
        distribution = self.prior.predict(episodes)
        # The correction fades beyond the trained size, since the prior then needs less of it.
        trust = self.shots / np.maximum(episodes.support.mask.sum(1), self.shots)[:, None, None]
        change = trust * self.trees(
            _stacking_features(self.summary, self.prior, episodes, distribution)
        )
        if isinstance(distribution, Predictive):
            return distribution.moved(change.mT)
        return Categorical(scipy.special.softmax(_logits(distribution) + change, axis=-1))


def train_boosted(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """Yields the stages of a `Boosted` that follow those that are `done`.

    A query's residual after adaptation is the gradient of the Gaussian process's likelihood with
    respect to its mean. So each stage fits trees to those residuals, and adapts again.
    """
    prior = training.foundation
    assert isinstance(prior, ServedPrior)
    if len(done) == len(ROUNDS):
        return
    episodes = training.episodes(min(_PASSES * training.rows, _MOST_ROWS), least=256)
    repeats = episodes.query.mask.sum() / training.rows
    options = _OPTIONS | {"min_data_in_leaf": int(20 * max(repeats, 1))}
    trees = list(done[-1].predictor.trees) if done else []  # type: ignore[attr-defined]
    episodes, x = _with_means(prior, episodes, trees), episodes.query.x[..., : prior.visible]
    for before, rounds in list(itertools.pairwise((0, *ROUNDS)))[len(done) :]:
        rows = _corrections(x, episodes.query, _predicted(prior, episodes))
        grown, cut_short = grow_trees(training, rows, rounds - before, **options)
        trees = [*trees, grown]
        yield Stage(Boosted(prior, trees), rounds, cut_short)
        episodes = _with_means(prior, episodes, [grown])


def train_stacked(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """Yields the stages of a `Stacked` that follow those that are `done`.

    The trees are grown once, and each stage keeps more of them.
    """
    prior = training.foundation
    assert isinstance(prior, ServedPrior)
    if len(done) == len(ROUNDS):
        return
    most = max(_STACKED_EPISODES, training.among.sum())
    episodes = training.episodes(min(max(training.rows, _STACKED_ROWS), _MOST_ROWS), most=most)
    distribution, summary = (
        _predicted(prior, episodes),
        SupportSummary(bool(training.dataset.schema.order)),
    )
    rows = _corrections(
        _stacking_features(summary, prior, episodes, distribution), episodes.query, distribution
    )
    options = _OPTIONS | {
        "min_data_in_leaf": int(np.clip(episodes.query.mask.sum() / 300, 50, 200))
    }
    trees, cut_short = grow_trees(training, rows, ROUNDS[-1], **options)
    shots = episodes.support.mask.shape[1]
    for rounds in ROUNDS[len(done) :]:
        yield Stage(Stacked(prior, trees.first(rounds), shots, summary), rounds, cut_short)


def _with_means(prior: ServedPrior, episodes: Episodes, trees: Sequence[Trees]) -> Episodes:
    """Adds the trees' outputs to the hidden columns that offset the prior's mean."""
    halves = []
    for rows in episodes:
        x = rows.x.copy()
        x[..., list(prior.prior.mean or ())] += sum(part(x[..., : prior.visible]) for part in trees)
        halves.append(rows._replace(x=x))
    return Episodes._make(halves)


def _predicted(prior: ServedPrior, episodes: Episodes) -> Distribution:
    """Returns the prior's distribution for many episodes, a batch at a time."""
    parts = list(map(prior.predict, in_pieces(episodes, prior.visible)))
    return parts[0].joined(parts)


def _logits(distribution: Distribution) -> np.ndarray:
    """Returns the log probability of each class."""
    return np.log(np.maximum(distribution.mean(), LEAST_CHANCE))


def _stacking_features(
    summary: SupportSummary, prior: ServedPrior, episodes: Episodes, distribution: Distribution
) -> np.ndarray:
    """Returns the features of `Stacked`'s trees, given the prior's predicted `distribution`."""
    support, query_x = episodes.support, episodes.query.x[..., : prior.visible]
    if isinstance(distribution, Predictive):
        y, values = (
            distribution.likelihood.link(support.y[..., 0])[..., None],
            distribution.moments()[0][..., None],
        )
    else:
        y, values = dense_labels(support.y, prior.ways), distribution.mean()
    # Padding may hold the labels that an episode with fewer support rows must not see.
    support = support._replace(x=support.x[..., : prior.visible], y=y * support.mask[..., None])
    return summary(support, query_x, values, not prior.ways)


def _corrections(x: np.ndarray, query: Rows, distribution: Distribution) -> Any:
    """Returns the LightGBM dataset on which trees learn to correct the latent predictions.

    For numbers it has the working residuals and weights of a generalised linear model, so the trees
    lower the likelihood's deviance.
    """
    if not isinstance(distribution, Predictive):
        return tree_rows(x, query, _logits(distribution))
    labels, likelihood, mean, step = (
        query.labels,
        distribution.likelihood,
        distribution.mean(),
        0.01,
    )
    moved = distribution.moved(step).mean()
    rise = np.maximum(moved - mean, 1e-9 * np.abs(moved - mean).mean() + 1e-300)
    residuals, weights = step * (labels.values - mean) / rise, likelihood.deviance(mean, moved)
    if labels.sides is not None:  # A censored label's residual is its expected latent residual.
        latent, variance = distribution.moments()
        value, extra = likelihood.site(latent, variance, labels)
        expected = (value - latent) * variance / (variance + extra)
        residuals = np.where(labels.sides == 0, residuals, expected)
    count = len(parts_of(likelihood))
    mean_weights = [weights[:, at::count][query.mask[:, at::count]].mean() for at in range(count)]
    weights = np.maximum(
        weights / np.tile(np.nan_to_num(mean_weights, nan=1), len(weights[0]) // count), 1e-9
    )
    sizes = np.abs(residuals) * np.sqrt(weights)
    limit = _WILDEST_RESIDUAL * np.quantile(sizes[query.mask], 0.9) / np.sqrt(weights)
    return tree_rows(x, query._replace(y=np.clip(residuals, -limit, limit)), factors=weights)
