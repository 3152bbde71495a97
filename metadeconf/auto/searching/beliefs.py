"""Builds the surrogate model's posterior over one task's candidates, as a `Belief`.

A `task` here is an `Episodes` of one task, whose support rows have been measured and whose queries
are the candidates.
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
    Scale,
    SurfacePosterior,
    single_task_hypotheses,
)
from metadeconf.gp.arrays import log_sum_exp, normal_log_density
from metadeconf.gp.distributions import LEAST_CHANCE, Categorical, Predictive
from metadeconf.gp.likelihoods import Labels, Likelihood
from metadeconf.gp.likelihoods.several import parts_of

GOALS = ("max", "min", "learn")
# The prior odds that the fitted model suits a new task, which are 95% to 5%, and how many of the
# task's latest labels update those odds.
_MODEL_ODDS, _TESTING_ROWS = 19, 16
# On the standardised latent scale, a task's labels span about three standard deviations.
_LATENT_SCALE = Scale(level=0.0, level_deviation=1.0, log_range=np.log(3), range_deviation=1.0)
# Ties among discrete labels are no sign of a tiny range, so its prior is then this narrow.
_DISCRETE_RANGE_DEVIATION = 0.3
# A label that is this many ranges worse than the median is clipped to the worst of the others.
_FAILURE_RANGES = 1.5


class SearchGoal(NamedTuple):
    """Says what a search optimises: one of the `GOALS`, and the index of its target or class."""

    goal: str
    place: int = 0

    @property
    def sign(self) -> int:
        """Returns the factor that makes higher values better."""
        return -1 if self.goal == "min" else 1

    def attained(self, support: Rows) -> np.ndarray:
        """Marks the support rows whose label is exact, or a bound that the truth can only beat."""
        sides = 0 if support.sides is None else support.sides[..., self.place]
        return support.mask & ~np.isnan(support.y[..., self.place]) & (self.sign * sides >= 0)


class Surrogates(NamedTuple):
    """Holds the parts of a fit that a search can use as models of its labels.

    Attributes:
        predictor: The fitted model.
        kinds: The prior learned from past searches, if the training tasks were searches.
        guard: Holds a task prior, which gives the covariance between candidates.
    """

    predictor: Predictor
    kinds: Kinds | None
    guard: Guard | None


@dataclasses.dataclass(frozen=True)
class Adviser:
    """Chooses a surrogate model for a task, and conditions it on the task's labels.

    Attributes:
        similarity: The kernel of the single-task Gaussian process, which uses no other tasks.
    """

    surrogates: Surrogates
    similarity: Similarity
    objective: SearchGoal

    def belief(self, task: Episodes) -> Belief:
        """Returns the posterior over the candidates, with the acquisition function for the goal.

        It comes from the `kinds` if there are any and no label is a bound, and else from the
        predictor.
        """
        if self.objective.goal == "learn":
            return self._information(task)
        kinds = self.surrogates.kinds
        if kinds and not (task.support.sides is not None and task.support.sides.any()):
            x, y = self._labelled_then_candidates(task)
            y = self._with_failures_clipped(warped(y, kinds.unit), kinds.common_scale)
            return SurfacePosterior(kinds.hypotheses(x), x, y).improvement(self.objective.sign)
        distribution = self.surrogates.predictor.predict(task)
        if isinstance(distribution, Categorical):
            return self._hits(task, distribution)
        assert isinstance(distribution, Predictive)
        return self._improvement(task, distribution)

    def _improvement(self, task: Episodes, distribution: Predictive) -> Improvement:
        """Returns the belief for a numeric target, to be scored by expected improvement.

        It averages the fitted model and a single-task Gaussian process, each weighted by how well
        it predicted the latest labels. So a task unlike the training tasks can still be searched.
        """
        likelihood, (x, y) = self._likelihood(distribution), self._labelled_then_candidates(task)
        latent, sign = (
            self._with_failures_clipped(likelihood.link(y), _LATENT_SCALE),
            self.objective.sign,
        )
        means, variances = _latent_moments(self._of_objective(distribution))
        best = max(sign * latent, default=-NOTHING_FOUND)
        single_task = self._single_task_posterior(x, latent, likelihood.has_atoms)
        share = 1.0
        if len(y):
            earlier = max(len(y) - _TESTING_ROWS, 0)
            before = self._single_task_posterior(
                x[:earlier], latent[:earlier], likelihood.has_atoms
            )
            densities = _latent_log_densities(self._predicted_in_turn(task), latent[earlier:])
            share = _model_probability(
                densities.sum() - single_task.log_evidence + before.log_evidence
            )
        other = single_task.improvement(sign)

        return Improvement(
            np.r_[share, (1 - share) * other.weights],
            np.vstack([(sign * means - best) / single_task.range, other.gaps]),
            np.vstack([np.sqrt(variances) / single_task.range, other.deviations]),
            functools.partial(self._covariance, task) if share > 0.5 else single_task.covariance,
        )

    def _hits(self, task: Episodes, distribution: Categorical) -> Hits:
        """Returns each candidate's probability of being a hit, for a goal about a class.

        It averages the fitted model and a kernel-weighted vote of the labelled rows, each weighted
        by how well it predicted the latest labels.
        """
        (x, y), place = self._labelled_then_candidates(task), self.objective.place
        chances, count = distribution.probabilities[0, :, place], len(y)
        if count:
            hits = y == place
            # Each labelled row is voted on only by those before it.
            votes = np.square(self.similarity(x, x[:count])) * np.tri(len(x), count, -1)
            rates = np.cumsum(np.r_[0.5, hits]) / np.arange(1, count + 2)
            voted = (votes @ hits + rates[np.arange(len(x)).clip(max=count)]) / (votes.sum(1) + 1)
            tested, last = self._predicted_in_turn(task), y[-_TESTING_ROWS:]
            model_scores = _class_log_chances(tested.probabilities[:, 0, place], last == place)
            share = _model_probability(
                model_scores.sum() - _class_log_chances(voted[:count], hits)[-len(last) :].sum()
            )
            chances = share * chances + (1 - share) * voted[count:]
        sought = chances if self.objective.sign > 0 else 1 - chances
        return Hits(sought, functools.partial(self._covariance, task))

    def _information(self, task: Episodes) -> Information:
        """Returns the belief for the goal "learn", to be scored by the reduction of variance."""
        covariance, noise = self._covariance(task)
        if task.support.y.ndim == 3:
            return Information(covariance, noise)
        # A class's label says little where it is nearly certain already.
        surest = self.surrogates.predictor.predict(task).mean()[0].max(-1)
        doubts = np.sqrt(surest * (1 - surest))
        return Information(np.outer(doubts, doubts) * covariance, doubts**2 * covariance.diagonal())

    def _covariance(self, task: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the covariance of the candidates' noiseless values, and their noise variances."""
        if self.surrogates.guard and task.support.y.shape[2:] == (1,):
            return self.surrogates.guard.covariance(task)
        x, y = self._labelled_then_candidates(task)
        return self._single_task_posterior(x, np.zeros(len(y))).covariance()

    def _single_task_posterior(
        self, x: np.ndarray, latent: np.ndarray, is_discrete: bool = False
    ) -> SurfacePosterior:
        """Conditions a Gaussian process that uses no other tasks on this task's latent labels."""
        narrow = _LATENT_SCALE._replace(range_deviation=_DISCRETE_RANGE_DEVIATION)
        scale = narrow if is_discrete else _LATENT_SCALE
        return SurfacePosterior(
            single_task_hypotheses(1, self.similarity, scale, len(x)), x, latent
        )

    def _predicted_in_turn(self, task: Episodes) -> Any:
        """Predicts each of the latest labelled rows from those before it, in one episode each."""
        support = task.support
        tested = np.flatnonzero(self._is_labelled(support))[-_TESTING_ROWS:]
        given = support.map(lambda field: field.repeat(len(tested), axis=0))
        given = given._replace(mask=given.mask & (np.arange(given.mask.shape[1]) < tested[:, None]))
        query = support.map(lambda field: field[0, tested, None])
        distribution = self.surrogates.predictor.predict(Episodes(given, query))
        return (
            self._of_objective(distribution)
            if isinstance(distribution, Predictive)
            else distribution
        )

    def _with_failures_clipped(self, y: np.ndarray, scale: Scale) -> np.ndarray:
        """Clips labels that are far worse than the rest, such as that of a run that diverged.

        How bad they are does not matter to a search, and they would flatten all the others.
        """
        if not len(y):
            return y
        merits = self.objective.sign * y
        middle = np.quantile(merits, 0.5, method="higher")
        reach = _FAILURE_RANGES * max(merits.max() - middle, np.exp(scale.log_range))
        return self.objective.sign * np.maximum(merits, merits[merits >= middle - reach].min())

    def _labelled_then_candidates(self, task: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """Returns the flat inputs of the labelled rows and then the candidates, and the labels."""
        labelled = self._is_labelled(task.support)
        x = np.concatenate([task.support.x[0, labelled], task.query.x[0]], dtype=float)
        return np.nan_to_num(x.reshape(len(x), -1)), self._labels(task.support)[labelled]

    def _labels(self, support: Rows) -> np.ndarray:
        return support.y[0] if support.y.ndim == 2 else support.y[0, :, self.objective.place]

    def _is_labelled(self, support: Rows) -> np.ndarray:
        return self.objective.attained(support)[0] if support.y.ndim == 3 else support.mask[0]

    def _likelihood(self, distribution: Predictive) -> Likelihood:
        return parts_of(distribution.likelihood)[self.objective.place]

    def _of_objective(self, distribution: Predictive) -> Predictive:
        """Returns the distribution of the objective's target alone."""
        columns = np.s_[..., self.objective.place :: len(parts_of(distribution.likelihood))]
        taken = distribution.combined([distribution], lambda arrays: arrays[0][columns])
        return dataclasses.replace(taken, likelihood=self._likelihood(distribution))


def _model_probability(log_bayes_factor: float) -> float:
    """Returns the posterior probability of the fitted model, against the single-task one."""
    return float(scipy.special.expit(np.log(_MODEL_ODDS) + np.nan_to_num(log_bayes_factor)))


def _latent_moments(distribution: Predictive) -> tuple[np.ndarray, np.ndarray]:
    """Returns one task's latent means and variances, allowing for any zero inflation."""
    (means,), (variances,), (zeros,) = *distribution.moments(), distribution.zeros
    drop = distribution.likelihood.link(np.zeros(1)) - means if zeros.any() else 0
    return means + zeros * drop, (1 - zeros) * (variances + zeros * np.square(drop))


def _latent_log_densities(distribution: Predictive, latent: np.ndarray) -> np.ndarray:
    """Returns the log density of each episode's one label, on the latent scale.

    That makes it comparable with the marginal likelihood of the single-task Gaussian process.
    """
    likelihood, latent = distribution.likelihood, latent[:, None, None]
    rounding = likelihood.site(
        distribution.means, distribution.variances, Labels(likelihood.inverse(latent))
    )[1]
    by_component = normal_log_density(
        latent, distribution.means, distribution.variances + rounding.clip(max=1)
    )
    return log_sum_exp(np.log(distribution.weights + LEAST_CHANCE) + by_component, -2)


def _class_log_chances(chances: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """Returns the Bernoulli log likelihood of each row's outcome."""
    return np.log(np.where(hits, chances, 1 - chances).clip(LEAST_CHANCE))
