"""Two ways to improve a fitted task prior with boosted trees, which find steps and interactions.

`Boosted` adds trees to the prior's mean, as in Sigrist, "Gaussian process boosting", JMLR 2022.
`Stacked` lets trees correct the prior's prediction, given a summary of the support set.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import scipy

from metadeconf.auto.predictors.base import LEAST_CHANCE, Prediction, Stage, dense_labels
from metadeconf.auto.predictors.kernels import squared_distances
from metadeconf.auto.predictors.networks import Network
from metadeconf.auto.predictors.training_set import TrainingSet
from metadeconf.auto.predictors.trees import Trees, grow_trees, tree_rows
from metadeconf.base.episodes import Episodes

ROUNDS = (10, 25, 60, 140)
_OPTIONS = {"learning_rate": 0.06, "num_leaves": 20, "feature_fraction": 0.5}
_PASSES, _STACKED_ROWS, _MOST_ROWS = 2, 60_000, 200_000
_FEWER_SHOTS_SHARE = 0.15
_MOST_CENTRED_INPUTS = 100
_TASKS_AT_ONCE = 64
_TIE = 1e-3


@dataclasses.dataclass(frozen=True)
class Boosted:
    prior: Network
    trees: list[Trees]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Boosted":
        return cls(Network.from_dict(stored["prior"]), list(map(Trees, stored["trees"])))

    def to_dict(self) -> dict[str, Any]:
        return {"prior": self.prior.to_dict(), "trees": [some.text for some in self.trees]}

    def __call__(self, episodes: Episodes, bounds: bool = False) -> Prediction:
        return self.prior(_with_means(episodes, episodes, self.trees), bounds)


@dataclasses.dataclass(frozen=True)
class Stacked:
    """The trees were trained on support sets of at most `shots` rows, in order if `ordered`."""

    prior: Network
    trees: Trees
    shots: int
    ordered: bool

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Stacked":
        built: dict[str, Any] = {
            "prior": Network.from_dict(stored["prior"]),
            "trees": Trees(stored["trees"]),
        }
        return cls(**stored | built)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"prior": self.prior.to_dict(), "trees": self.trees.text}

    def __call__(self, episodes: Episodes, bounds: bool = False) -> Prediction:
        values, ends = self.prior(episodes, bounds)
        ways, sizes = self.prior.architecture.ways, episodes.support.mask.sum(1)
        # More support rows than the trees ever saw leave the prior less to be corrected for.
        trust = ((sizes > 0) * self.shots / np.maximum(sizes, self.shots))[:, None, None]
        change = trust * self.trees(_summaries(episodes, values, ways, self.ordered))
        if ways:
            return Prediction(scipy.special.softmax(_scores(values, ways) + change, axis=-1))
        return Prediction(values + change, None if ends is None else ends + change[..., None])


def train_boosted(prior: Network, training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """What is left of a query's label after adaptation is the gradient of the process's likelihood
    with respect to its mean. So each stage fits trees to that, and adapts again."""
    if len(done) == len(ROUNDS):
        return
    ways, wanted = training.preparation.ways, min(_PASSES * training.rows, _MOST_ROWS)
    plain = training.episodes(wanted, least=256)
    repeats = plain.query.mask.sum() / training.rows
    options = _OPTIONS | {"min_data_in_leaf": int(20 * max(repeats, 1))}
    trees = list(done[-1].predictor.trees) if done else []  # type: ignore[attr-defined]
    shifted = _with_means(plain, plain, trees)
    for before, rounds in list(itertools.pairwise((0, *ROUNDS)))[len(done) :]:
        rows = tree_rows(*plain.query[:3], _scores(_in_batches(prior, shifted), ways))
        grown, cut_short = grow_trees(training, rows, rounds - before, **options)
        trees = [*trees, grown]
        yield Stage(Boosted(prior, trees), rounds, cut_short)
        shifted = _with_means(shifted, plain, [grown])


def train_stacked(prior: Network, training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    if len(done) == len(ROUNDS):
        return
    ways = training.preparation.ways
    support, query = training.episodes(min(max(training.rows, _STACKED_ROWS), _MOST_ROWS))
    (count, shots), random = support.mask.shape, np.random.default_rng(training.seed)
    hidden = random.integers(shots, size=count) * (random.random(count) < _FEWER_SHOTS_SHARE)
    mask = support.mask & (np.arange(shots) >= hidden[:, None])
    episodes = Episodes(support._replace(mask=mask), query)
    values = _in_batches(prior, episodes)
    ordered = training.dataset.schema.order is not None
    rows = tree_rows(
        _summaries(episodes, values, ways, ordered), query.y, query.mask, _scores(values, ways)
    )
    options = _OPTIONS | {"min_data_in_leaf": 200}
    trees, cut_short = grow_trees(training, rows, ROUNDS[-1], **options)
    for rounds in ROUNDS[len(done) :]:
        yield Stage(Stacked(prior, trees.first(rounds), shots, ordered), rounds, cut_short)


def _with_means(episodes: Episodes, plain: Episodes, trees: Sequence[Trees]) -> Episodes:
    """Adds the trees' values at the `plain` inputs to the spare inputs of `episodes`."""
    sides = []
    for rows, read in zip(episodes, plain, strict=True):
        x = rows.x.copy()
        for mean in (some(read.x) for some in trees):
            x[..., -mean.shape[-1] :] += mean
        sides.append(rows._replace(x=x))
    return Episodes._make(sides)


def _in_batches(prior: Network, episodes: Episodes) -> np.ndarray:
    """Batches of the usual size share the prior's compiled program."""
    count = len(episodes.query.x)
    size = min(_TASKS_AT_ONCE, count)
    batches = np.arange(count + -count % size).reshape(-1, size) % count
    parts = [prior(jax.tree.map(lambda leaf, at=at: leaf[at], episodes)).values for at in batches]
    return np.concatenate(parts)[:count]


def _scores(values: np.ndarray, ways: int | None) -> np.ndarray:
    return np.log(np.maximum(values, LEAST_CHANCE)) if ways else values


def _summaries(
    episodes: Episodes, values: np.ndarray, ways: int | None, ordered: bool
) -> np.ndarray:
    """Returns each query row's inputs, the prior's prediction, and how the support set compares."""
    (x, y, mask, *_), asked = episodes.support, episodes.query.x
    y, real, tasks = dense_labels(y, ways), mask[..., None], np.arange(len(x))[:, None]
    sizes = real.sum(1, keepdims=True)
    shares = (real / np.maximum(sizes, 1)).mT
    mean = shares @ y
    first = y[tasks, mask.argmax(1)[:, None]] if ordered else mean
    last = y[tasks, -1 - mask[:, ::-1].argmax(1)[:, None]] if ordered else mean
    distances = np.where(mask[:, None], squared_distances(asked, x), np.finfo(np.float32).max)
    # Rows that tie for nearest all count, so that their order does not.
    nearest = mask[:, None] & (distances <= distances.min(-1, keepdims=True) + _TIE)
    labels = [mean, last, nearest @ y / np.maximum(nearest.sum(-1, keepdims=True), 1)]
    if not ways:
        labels += [np.where(real, y, mean).min(1, keepdims=True)]
        labels += [np.where(real, y, mean).max(1, keepdims=True)]
    parts = [asked, values, sizes, last - first, distances.min(-1, keepdims=True)]
    parts += [np.sqrt(shares @ np.square(y - mean)), *(some - values for some in labels)]
    if x.shape[-1] <= _MOST_CENTRED_INPUTS:
        parts.append(asked - shares @ x)
    whole = [np.broadcast_to(part, (*asked.shape[:2], part.shape[-1])) for part in parts]
    return np.concatenate(whole, axis=-1, dtype=np.float32)
