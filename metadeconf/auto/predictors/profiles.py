"""A meta-learner for molecules: trees that learn from many tasks to weigh the `TaskEvidence`."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from metadeconf.auto.dataset.batches import rows_by_task
from metadeconf.auto.dataset.compounds import Compounds
from metadeconf.auto.dataset.episodes import Episodes, concatenated
from metadeconf.auto.predictors.base import Predictor, Stage, distribution_around
from metadeconf.auto.predictors.evidence import FIRST_SETTINGS, EvidenceSettings, TaskEvidence
from metadeconf.auto.predictors.trees import Trees, grow_trees, tree_rows
from metadeconf.base.codec import TRANSIENT, Node, replace_all
from metadeconf.gp.distributions import Categorical, Distribution

if TYPE_CHECKING:
    from metadeconf.auto.predictors.training_set import TrainingSet


# The numbers below are rules of thumb.
# The query rows in a training episode, and the limit on boosting rounds.
_QUERIES, _MOST_ROUNDS = 32, 400
# The number of episodes is that of the training rows divided by this, within these limits.
_ROWS_FOR_AN_EPISODE, _LEAST_EPISODES, _MOST_EPISODES = 15, 500, 20_000
# Support sets have these multiples of the shots, with these probabilities, up to a limit.
_SIZES = {0: 0.03, 0.3: 0.05, 1: 0.72, 2: 0.1, 4: 0.1}
_MOST_SUPPORT_ROWS = 128
# A task is drawn in proportion to its rows, up to this many. Small ones would soon repeat.
_AMPLE_ROWS = 160
# This share of the episodes sees no other task, as with --known=none.
_BLIND_SHARE = 0.05
# The other episodes miss up to this share of the tasks. If a profile lacked only the episode's
# task, trees that have learned the molecule's total over all tasks could infer the label.
_MOST_HIDDEN = 0.3
# LightGBM's settings.
_OPTIONS = {"learning_rate": 0.07, "num_leaves": 31, "feature_fraction": 0.4}
_OPTIONS |= {"min_data_in_leaf": 300}


@dataclasses.dataclass(frozen=True)
class Profiled(Predictor):
    """Predicts a molecule's label by boosted trees on the terms of `TaskEvidence`.

    A row's last input is its row number in `compounds`. The trees read its other inputs too.
    """

    trees: Trees
    ways: int | None
    settings: EvidenceSettings
    compounds: Compounds | None = dataclasses.field(default=None, metadata=TRANSIENT)

    def predict(self, episodes: Episodes) -> Distribution:
        assert self.compounds
        readable = np.ones(len(episodes.query.x), bool)
        x, start = _inputs(self.compounds, self.settings, episodes, self.ways, readable)
        scores = start + self.trees(x)
        return (
            Categorical(scipy.special.softmax(scores, axis=-1))
            if self.ways
            else distribution_around(scores)
        )


def with_compounds(tree: Node, compounds: Compounds | None) -> Node:
    """Returns a copy of `tree` in which every `Profiled` looks its molecules up in `compounds`.

    The compounds are never stored, since they hold training rows.
    """
    return replace_all(
        tree, Profiled, lambda profiled: dataclasses.replace(profiled, compounds=compounds)
    )


def train_profiled(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """Yields the only stage: trees grown on most tasks, with early stopping on the others."""
    if done:
        return
    most, others = training.split()
    compounds, deadline = most.compounds, time.monotonic() + training.seconds / 2
    assert compounds
    validation = _tree_rows(others, compounds, deadline - training.seconds * 0.4, 0.5)
    rows = _tree_rows(most, compounds, deadline, 1.25)
    rest = dataclasses.replace(training, seconds=training.seconds / 2)
    hurried = time.monotonic() > deadline
    trees, cut_short = grow_trees(rest, rows, _MOST_ROUNDS, validation, **_OPTIONS)
    profiled = Profiled(trees, training.preparation.ways, FIRST_SETTINGS)
    yield Stage(profiled, cut_short=cut_short or hurried)


def _tree_rows(
    training: TrainingSet, compounds: Compounds, deadline: float, multiple: float
) -> Any:
    """Computes the features of random episodes until the `deadline`, as a LightGBM dataset.

    `multiple` scales the number of episodes.
    """
    ways = training.preparation.ways
    count = np.clip(training.rows / _ROWS_FOR_AN_EPISODE, _LEAST_EPISODES, _MOST_EPISODES)
    random, parts = np.random.default_rng(training.seed), []
    for batch in training.prepared(_drawn(training, int(multiple * count), random)):
        blind, share = random.random((2, len(batch.query.x), 1))
        hidden = np.where(blind < _BLIND_SHARE, 1, share * _MOST_HIDDEN)
        readable = random.random((len(hidden), len(compounds.usable))) > hidden
        x, start = _inputs(compounds, FIRST_SETTINGS, batch, ways, readable)
        parts.append((batch.query._replace(x=x), start))
        training.check_in()
        if time.monotonic() > deadline:
            break
    queries, starts = zip(*parts, strict=True)
    query = concatenated(queries)
    return tree_rows(query.x, query, np.concatenate(starts))


def _drawn(training: TrainingSet, count: int, random: np.random.Generator) -> Episodes:
    """Draws episodes with support sets of many sizes, so that the trees suit any new task."""
    tasks = training.dataset.tasks
    members = rows_by_task(np.where(tasks.rows_in(training.among), tasks.owners, -1)[tasks.rows])
    chances = np.minimum(list(map(len, members.values())), _AMPLE_ROWS)
    sizes = tasks.shots * random.choice(list(_SIZES), count, p=list(_SIZES.values()))
    sizes = np.minimum(sizes, max(tasks.shots, _MOST_SUPPORT_ROWS)).astype(int)
    support, query = [], []
    for task, size in zip(
        random.choice(list(members), count, p=chances / chances.sum()), sizes, strict=True
    ):
        rows = tasks.rows[members[task]]
        size = min(size, max(tasks.shots, len(rows) - _QUERIES // 2))
        rows = random.permutation(rows) if tasks.times is None else rows
        support.append(rows[:size])
        query.append(random.permutation(rows[size:])[:_QUERIES])
    longest = max(1, *map(len, support))
    return Episodes(tasks.answers.padded(support, longest), tasks.answers.padded(query, _QUERIES))


def _inputs(
    compounds: Compounds,
    settings: EvidenceSettings,
    episodes: Episodes,
    ways: int | None,
    readable: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the trees' features for each query, and the numbers or logits that the trees add to.

    `readable` marks, for each episode, the known tasks whose results it may read.
    """
    (support_x, y, support_mask, *_), (query_x, _, query_mask, *_) = episodes
    labels, parts = 2.0 * y - 1 if ways else y[..., 0], []
    guesses = np.zeros(query_mask.shape)
    for task, is_query in enumerate(query_mask):
        rows = np.r_[support_x[task, support_mask[task], -1], query_x[task, is_query, -1]].astype(
            int
        )
        visible = compounds.visible_to(int(query_x[task, 0, -1])) & readable[task]
        evidence = TaskEvidence(
            settings, compounds, rows, labels[task, support_mask[task]], visible
        )
        parts.append(evidence.terms())
        guesses[task, is_query] = evidence.level + evidence.spread * parts[-1][:, 0]
    terms = np.zeros((*query_mask.shape, parts[0].shape[1]), np.float32)
    terms[query_mask] = np.concatenate(parts)
    x = np.concatenate([terms, query_x[..., :-1]], axis=-1, dtype=np.float32)
    if not ways:
        return x, guesses[..., None]
    least = settings.least_chance
    return x, np.log(np.clip((1 + guesses[..., None] * [-1, 1]) / 2, least, 1 - least))
