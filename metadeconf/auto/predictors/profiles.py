"""A meta-learner for molecules: trees that learn from many tasks to weigh the `Evidence`."""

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
from metadeconf.auto.predictors.base import Predictor, Stage, around
from metadeconf.auto.predictors.evidence import FIRST_SETTINGS, Evidence, EvidenceSettings
from metadeconf.auto.predictors.trees import Trees, grow_trees, tree_rows
from metadeconf.base.codec import TRANSIENT, Node, replace_all
from metadeconf.gp.distributions import Categorical, Distribution

if TYPE_CHECKING:
    from metadeconf.auto.predictors.training_set import TrainingSet


_QUERIES, _MOST_ROUNDS = 32, 400
_ROWS_FOR_AN_EPISODE, _LEAST_EPISODES, _MOST_EPISODES = 15, 500, 20_000
# Support sets have these multiples of the shots, with these chances.
_SIZES = {0: 0.03, 0.3: 0.05, 1: 0.72, 2: 0.1, 4: 0.1}
_MOST_SUPPORT_ROWS = 128
# A task is drawn in proportion to its rows, up to this many. Small ones would soon repeat.
_AMPLE_ROWS = 160
# This share of the episodes sees no other task, as with --known=none.
_BLIND_SHARE = 0.05
# The others miss up to this share of the tasks. A profile that lacked only its own task would give
# that label away, to trees that have learned the molecule's total.
_MOST_HIDDEN = 0.3
_OPTIONS = {"learning_rate": 0.07, "num_leaves": 31, "feature_fraction": 0.4}
_OPTIONS |= {"min_data_in_leaf": 300}


@dataclasses.dataclass(frozen=True)
class Profiled(Predictor):
    """A row's last input is its number in the `compounds`, and the trees read the others too."""

    trees: Trees
    ways: int | None
    settings: EvidenceSettings
    compounds: Compounds | None = dataclasses.field(default=None, metadata=TRANSIENT)

    def predict(self, episodes: Episodes) -> Distribution:
        assert self.compounds
        sighted = np.ones(len(episodes.query.x), bool)
        x, start = _inputs(self.compounds, self.settings, episodes, self.ways, sighted)
        scores = start + self.trees(x)
        return Categorical(scipy.special.softmax(scores, axis=-1)) if self.ways else around(scores)


def with_compounds(tree: Node, compounds: Compounds | None) -> Node:
    """Returns a copy whose predictors look their rows' molecules up there, if they need to.

    The compounds are never stored, since they hold training rows.
    """
    return replace_all(tree, Profiled, lambda own: dataclasses.replace(own, compounds=compounds))


def train_profiled(training: TrainingSet, done: Sequence[Stage]) -> Iterator[Stage]:
    """Trains on most tasks, for as long as that helps on the others."""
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


def _tree_rows(training: TrainingSet, compounds: Compounds, deadline: float, effort: float) -> Any:
    ways = training.preparation.ways
    count = np.clip(training.rows / _ROWS_FOR_AN_EPISODE, _LEAST_EPISODES, _MOST_EPISODES)
    random, parts = np.random.default_rng(training.seed), []
    for batch in training.prepared(_drawn(training, int(effort * count), random)):
        blind, share = random.random((2, len(batch.query.x), 1))
        hidden = np.where(blind < _BLIND_SHARE, 1, share * _MOST_HIDDEN)
        sighted = random.random((len(hidden), len(compounds.usable))) > hidden
        x, start = _inputs(compounds, FIRST_SETTINGS, batch, ways, sighted)
        parts.append((batch.query._replace(x=x), start))
        training.check_in()
        if time.monotonic() > deadline:
            break
    queries, starts = zip(*parts, strict=True)
    query = concatenated(queries)
    return tree_rows(query.x, query, np.concatenate(starts))


def _drawn(training: TrainingSet, count: int, random: np.random.Generator) -> Episodes:
    """Draws support sets of many sizes, so that the trees suit whatever a new task brings."""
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
    sighted: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what the trees read, and the numbers or logits that they add to."""
    (shown, y, real, *_), (asked, _, wanted, *_) = episodes
    labels, parts = 2.0 * y - 1 if ways else y[..., 0], []
    guesses = np.zeros(wanted.shape)
    for task, own in enumerate(wanted):
        rows = np.r_[shown[task, real[task], -1], asked[task, own, -1]].astype(int)
        visible = compounds.visible_to(int(asked[task, 0, -1])) & sighted[task]
        evidence = Evidence(settings, compounds, rows, labels[task, real[task]], visible)
        parts.append(evidence.terms())
        guesses[task, own] = evidence.level + evidence.spread * parts[-1][:, 0]
    terms = np.zeros((*wanted.shape, parts[0].shape[1]), np.float32)
    terms[wanted] = np.concatenate(parts)
    x = np.concatenate([terms, asked[..., :-1]], axis=-1, dtype=np.float32)
    if not ways:
        return x, guesses[..., None]
    least = settings.least_chance
    return x, np.log(np.clip((1 + guesses[..., None] * [-1, 1]) / 2, least, 1 - least))
