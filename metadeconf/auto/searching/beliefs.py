"""Turns a model and one task's labelled rows into a `Belief` about its candidates.

Each function takes `Episodes` of one task, whose queries are the candidates.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import scipy

from metadeconf.auto.dataset.episodes import Episodes, Rows
from metadeconf.auto.predictors.base import Predictor
from metadeconf.auto.predictors.guard import Guard
from metadeconf.auto.searching.acquisition import Belief, Hits, Improvement, Information
from metadeconf.auto.searching.kinds import Kinds, warped
from metadeconf.auto.searching.similarity import Similarity
from metadeconf.auto.searching.surfaces import (
    NOTHING_FOUND,
    Posterior,
    Scale,
    single_task_hypotheses,
)
from metadeconf.gp.arrays import log_sum_exp, normal_log_density
from metadeconf.gp.distributions import LEAST_CHANCE, Categorical, Predictive
from metadeconf.gp.likelihoods import Labels, Likelihood
from metadeconf.gp.likelihoods.several import parts_of

GOALS = ("max", "min", "learn")
# The prior odds that the fitted model suits a new task. This many of its last labels test that.
_MODEL_ODDS, _TESTING_ROWS = 19, 16
# On the standardised latent scale, a task's labels span about three standard deviations.
_LATENT_SCALE = Scale(level=0.0, level_deviation=1.0, log_range=np.log(3), range_deviation=1.0)
# Ties among discrete labels are no sign of a tiny range, so its prior is then this narrow.
_DISCRETE_RANGE_DEVIATION = 0.3
# A label that is this many ranges worse than the median counts only as the worst of the others.
_FAILURE_RANGES = 1.5


class Objective(NamedTuple):
    """Holds one of the `GOALS`, and the place of the target or the class that it concerns."""

    goal: str
    place: int = 0

    @property
    def sign(self) -> int:
        return -1 if self.goal == "min" else 1

    def attained(self, support: Rows) -> np.ndarray:
        """Marks the rows whose number is known to be at least as good as it is written."""
        sides = 0 if support.sides is None else support.sides[..., self.place]
        return support.mask & ~np.isnan(support.y[..., self.place]) & (self.sign * sides >= 0)


@dataclasses.dataclass(frozen=True)
class Adviser:
    """Holds all that a search draws on.

    Attributes:
        predictor: The fitted model.
        kinds: The surfaces of past searches, if the table was one of them.
        guard: Its task prior says how the candidates' labels go together.
        similarity: A kernel that knows nothing of other tasks.
    """

    predictor: Predictor
    kinds: Kinds | None
    guard: Guard | None
    similarity: Similarity
    objective: Objective

    def belief(self, task: Episodes) -> Belief:
        """Asks the kinds where there are any, unless a label is a bound; and else the predictor."""
        if self.objective.goal == "learn":
            return self._information(task)
        if self.kinds and not (task.support.sides is not None and task.support.sides.any()):
            x, y = self._labelled_then_candidates(task)
            y = self._with_failures_clipped(warped(y, self.kinds.unit), self.kinds.common_scale)
            return Posterior(self.kinds.hypotheses(x), x, y).improvement(self.objective.sign)
        made = self.predictor.predict(task)
        if isinstance(made, Categorical):
            return self._hits(task, made)
        assert isinstance(made, Predictive)
        return self._improvement(task, made)

    def _improvement(self, task: Episodes, made: Predictive) -> Improvement:
        """Mixes the model with a cold process, by how well each has predicted the last labels."""
        likelihood, (x, y) = self._likelihood(made), self._labelled_then_candidates(task)
        latent, sign = (
            self._with_failures_clipped(likelihood.link(y), _LATENT_SCALE),
            self.objective.sign,
        )
        means, variances = _latent_moments(self._of_objective(made))
        best = max(sign * latent, default=-NOTHING_FOUND)
        cold = self._single_task_posterior(x, latent, likelihood.has_atoms)
        share = 1.0
        if len(y):
            earlier = max(len(y) - _TESTING_ROWS, 0)
            before = self._single_task_posterior(
                x[:earlier], latent[:earlier], likelihood.has_atoms
            )
            densities = _latent_log_densities(self._predicted_in_turn(task), latent[earlier:])
            share = _model_probability(densities.sum() - cold.log_evidence + before.log_evidence)
        other = cold.improvement(sign)

        return Improvement(
            np.r_[share, (1 - share) * other.weights],
            np.vstack([(sign * means - best) / cold.range, other.gaps]),
            np.vstack([np.sqrt(variances) / cold.range, other.deviations]),
            functools.partial(self._covariance, task) if share > 0.5 else cold.covariance,
        )

    def _hits(self, task: Episodes, made: Categorical) -> Hits:
        """Mixes the model with a vote of similar rows, by how well each has predicted the last."""
        (x, y), place = self._labelled_then_candidates(task), self.objective.place
        chances, count = made.probabilities[0, :, place], len(y)
        if count:
            hits = y == place
            # Each labelled row is voted on only by those before it.
            votes = np.square(self.similarity(x, x[:count])) * np.tri(len(x), count, -1)
            rates = np.cumsum(np.r_[0.5, hits]) / np.arange(1, count + 2)
            voted = (votes @ hits + rates[np.arange(len(x)).clip(max=count)]) / (votes.sum(1) + 1)
            tested, last = self._predicted_in_turn(task), y[-_TESTING_ROWS:]
            theirs = _class_log_chances(tested.probabilities[:, 0, place], last == place)
            share = _model_probability(
                theirs.sum() - _class_log_chances(voted[:count], hits)[-len(last) :].sum()
            )
            chances = share * chances + (1 - share) * voted[count:]
        sought = chances if self.objective.sign > 0 else 1 - chances
        return Hits(sought, functools.partial(self._covariance, task))

    def _information(self, task: Episodes) -> Information:
        covariance, noise = self._covariance(task)
        if task.support.y.ndim == 3:
            return Information(covariance, noise)
        # A class's label says little where it is nearly certain already.
        surest = self.predictor.predict(task).mean()[0].max(-1)
        doubts = np.sqrt(surest * (1 - surest))
        return Information(np.outer(doubts, doubts) * covariance, doubts**2 * covariance.diagonal())

    def _covariance(self, task: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the covariance of the candidates' noiseless values, and their noise variances."""
        if self.guard and task.support.y.shape[2:] == (1,):
            return self.guard.covariance(task)
        x, y = self._labelled_then_candidates(task)
        return self._single_task_posterior(x, np.zeros(len(y))).covariance()

    def _single_task_posterior(
        self, x: np.ndarray, latent: np.ndarray, is_discrete: bool = False
    ) -> Posterior:
        narrow = _LATENT_SCALE._replace(range_deviation=_DISCRETE_RANGE_DEVIATION)
        scale = narrow if is_discrete else _LATENT_SCALE
        return Posterior(single_task_hypotheses(1, self.similarity, scale, len(x)), x, latent)

    def _predicted_in_turn(self, task: Episodes) -> Any:
        """Predicts each of the last labelled rows from those before it, as a task of its own."""
        support = task.support
        tested = np.flatnonzero(self._is_labelled(support))[-_TESTING_ROWS:]
        given = support.map(lambda field: field.repeat(len(tested), axis=0))
        given = given._replace(mask=given.mask & (np.arange(given.mask.shape[1]) < tested[:, None]))
        asked = support.map(lambda field: field[0, tested, None])
        made = self.predictor.predict(Episodes(given, asked))
        return self._of_objective(made) if isinstance(made, Predictive) else made

    def _with_failures_clipped(self, y: np.ndarray, scale: Scale) -> np.ndarray:
        """Draws in labels that are far worse than the rest, such as that of a run that diverged.

        How bad they are does not matter to a search, and they would flatten all the others.
        """
        if not len(y):
            return y
        merits = self.objective.sign * y
        middle = np.quantile(merits, 0.5, method="higher")
        reach = _FAILURE_RANGES * max(merits.max() - middle, np.exp(scale.log_range))
        return self.objective.sign * np.maximum(merits, merits[merits >= middle - reach].min())

    def _labelled_then_candidates(self, task: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the flat inputs of both, and the labels of the first."""
        labelled = self._is_labelled(task.support)
        x = np.concatenate([task.support.x[0, labelled], task.query.x[0]], dtype=float)
        return np.nan_to_num(x.reshape(len(x), -1)), self._labels(task.support)[labelled]

    def _labels(self, support: Rows) -> np.ndarray:
        return support.y[0] if support.y.ndim == 2 else support.y[0, :, self.objective.place]

    def _is_labelled(self, support: Rows) -> np.ndarray:
        return self.objective.attained(support)[0] if support.y.ndim == 3 else support.mask[0]

    def _likelihood(self, made: Predictive) -> Likelihood:
        return parts_of(made.likelihood)[self.objective.place]

    def _of_objective(self, made: Predictive) -> Predictive:
        """Returns the distribution of the target that is aimed at."""
        own = np.s_[..., self.objective.place :: len(parts_of(made.likelihood))]
        taken = made.combined([made], lambda arrays: arrays[0][own])
        return dataclasses.replace(taken, likelihood=self._likelihood(made))


def _model_probability(log_bayes_factor: float) -> float:
    return float(scipy.special.expit(np.log(_MODEL_ODDS) + np.nan_to_num(log_bayes_factor)))


def _latent_moments(made: Predictive) -> tuple[np.ndarray, np.ndarray]:
    """Returns one task's latent means and variances, with any extra zeros among its labels."""
    (means,), (variances,), (zeros,) = *made.moments(), made.zeros
    drop = made.likelihood.link(np.zeros(1)) - means if zeros.any() else 0
    return means + zeros * drop, (1 - zeros) * (variances + zeros * np.square(drop))


def _latent_log_densities(made: Predictive, latent: np.ndarray) -> np.ndarray:
    """Scores each task's one label as a plain latent number, as a cold process does."""
    likelihood, latent = made.likelihood, latent[:, None, None]
    rounding = likelihood.site(made.means, made.variances, Labels(likelihood.inverse(latent)))[1]
    each = normal_log_density(latent, made.means, made.variances + rounding.clip(max=1))
    return log_sum_exp(np.log(made.weights + LEAST_CHANCE) + each, -2)


def _class_log_chances(chances: np.ndarray, hits: np.ndarray) -> np.ndarray:
    return np.log(np.where(hits, chances, 1 - chances).clip(LEAST_CHANCE))
