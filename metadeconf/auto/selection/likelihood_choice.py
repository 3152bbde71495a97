"""Chooses the likelihood of a numeric label, by the log score on held-out tasks.

A kind of likelihood, such as "count", may have several forms. A quick model screens every form that
could have given the labels. The task prior then decides between kinds that are close.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metadeconf.auto.dataset.episodes import joined
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.base import distribution_around
from metadeconf.auto.predictors.boosting import SupportSummary
from metadeconf.auto.predictors.calibration import adjusted
from metadeconf.auto.selection.calibrating import latent_settings
from metadeconf.auto.selection.scoring import Sample, as_numbers, is_clearly_lower
from metadeconf.base.errors import require
from metadeconf.gp.distributions import Predictive
from metadeconf.gp.likelihoods import Count, Likelihood, Normal, Rating
from metadeconf.gp.likelihoods.several import combined

# The quick model sees at most this many episodes and inputs, and is scored on this many labels.
# Like the other numbers here, they are rules of thumb.
_EPISODES, _MOST_INPUTS, _MOST_LABELS = 600, 40, 6000
# LightGBM's settings for the quick model.
_TREES = {"objective": "l2", "num_leaves": 12, "learning_rate": 0.15, "num_iterations": 40}
_TREES |= {"verbosity": -1, "num_threads": 1, "deterministic": True, "max_bin": 63}
# A kind whose log score is within this many nats per label of the quick model's choice may be tried
# with the prior too.
_CLOSE = 0.02
# A kind is ruled out if it gives more than this probability to values outside a range that holds
# all the labels. A rating's range is only that of the labels seen, so it tolerates ten times as
# much.
_OUTSIDE = 1e-3


class Contender(NamedTuple):
    """A likelihood with its held-out score.

    Attributes:
        scores: The mean log score in each unit, which is a task, group or class.
        overreaches: Whether it gives too much probability to labels that seem impossible.
    """

    likelihood: Likelihood
    scores: np.ndarray
    overreaches: bool


@dataclasses.dataclass(frozen=True)
class Judge:
    """Scores likelihoods for one target on equal terms.

    Attributes:
        target: The target's index.
        forms: All likelihoods that could have given the labels, fitted to the training rows.
        step: The labels' resolution. A label's score is the log probability of a cell this wide,
            which compares continuous kinds with discrete ones.
    """

    dataset: Dataset
    target: int
    forms: list[Likelihood]
    step: float

    @classmethod
    def of(cls, dataset: Dataset, target: int = 0, name: str | None = None) -> "Judge":
        """Builds the judge for one target. With a `name`, only that kind's forms compete."""
        tasks, column = dataset.tasks, dataset.tasks.targets[target]
        y = column.on_scale(tasks.answers.y) if column.ways else tasks.answers.y[:, target]
        known = (tasks.owners >= 0) & ~np.isnan(y)
        training = y[known & tasks.rows_in(tasks.folds >= 0)]
        kinds = [Likelihood.kinds[name]] if name else Likelihood.kinds.values()
        forms = [form.fitted(training) for kind in kinds for form in kind.candidates(y[known])]
        require(
            forms,
            f"The labels of {column.name!r}, from {y[known].min():g} to {y[known].max():g}, do not "
            f"suit the likelihood {name}; choose another, or leave out --likelihood.",
        )
        distinct = np.unique(training)
        return cls(
            dataset, target, forms, max(np.diff(distinct).min(initial=np.inf), 1e-7 * column.spread)
        )

    def screened(self) -> list[Contender]:
        """Returns the best form of each kind under the quick model, in order of preference."""
        scoring_set = ScoringSet.joined(
            [
                fold.first(_EPISODES // len(folds))
                for folds in [self.dataset.fold_scoring_sets]
                for fold in folds
            ]
        )
        best: dict[str, Contender] = {}
        for form in self.forms:
            contender = self.contender(*self._quick_model(form, scoring_set))
            rival = best.setdefault(form.name, contender)
            best[form.name] = max(
                rival, contender, key=lambda entry: (not entry.overreaches, entry.scores.mean())
            )
        return sorted(best.values(), key=lambda entry: _preference(entry.likelihood))

    def contender(self, distribution: Predictive, scoring_set: ScoringSet) -> Contender:
        """Scores a held-out distribution, and checks it for probability on impossible labels."""
        sample, (y, sides), shares, units = Sample.of(distribution, scoring_set, _MOST_LABELS)
        assert isinstance(sample, Predictive)
        sides = 0 if sides is None else sides
        above = np.where(sides > 0, 1, sample.cdf(y + self.step / 2))
        chances = above - np.where(sides < 0, 0, sample.cdf(y - self.step / 2))
        floor = 1e-6 * self.step / self.dataset.tasks.targets[self.target].spread
        sums = (np.bincount(units, shares * values) for values in (np.log(chances[0] + floor), 1))
        scores = np.divide(*(total[np.bincount(units, shares) > 0] for total in sums))
        outside = {
            (form.lowest, form.highest): _OUTSIDE * (10 if isinstance(form, Rating) else 1)
            for form in self.forms
        }
        overreaches = any(
            shares @ self._outside(sample, *ends) > share for ends, share in outside.items()
        )
        return Contender(distribution.likelihood, scores, overreaches)

    def _outside(self, distribution: Predictive, lowest: float, highest: float) -> np.ndarray:
        """Returns each label's predicted probability of lying outside a range."""
        ends = (lowest - self.step / 2, highest + self.step / 2)
        below, within = (
            distribution.cdf(np.full(distribution.zeros.shape, end))
            if np.isfinite(end)
            else float(end > 0)
            for end in ends
        )
        return (distribution.zeros * 0 + below + 1 - within)[0]

    def _quick_model(
        self, form: Likelihood, scoring_set: ScoringSet
    ) -> tuple[Predictive, ScoringSet]:
        """Returns calibrated held-out predictions under `form`, and the scoring set for the target.

        Each half of the units is predicted from the other, by ridge regression and a few trees.
        """
        import lightgbm  # Slow to import.

        scoring_set = as_numbers(scoring_set, self.dataset).of_target(self.target)
        x, level = self._quick_features(form, scoring_set)
        known, values = scoring_set.known, level.copy()
        residuals = np.clip(form.link(scoring_set.labels.values) - level, -6, 6)
        for half in (0, 1):
            held_out = scoring_set.units % 2 == half
            if not (fitted := known & ~held_out).any() or not held_out.any():
                continue
            gram = x[fitted].T @ x[fitted] + np.eye(x.shape[-1]) * fitted.sum() / 300
            line = x @ np.linalg.solve(gram, x[fitted].T @ residuals[fitted])
            trees = lightgbm.train(_TREES, lightgbm.Dataset(x[fitted], (residuals - line)[fitted]))
            values[held_out] += line[held_out] + trees.predict(x[held_out], num_threads=1)
        distribution = dataclasses.replace(distribution_around(values[..., None]), likelihood=form)
        return adjusted(
            distribution, latent_settings(distribution, scoring_set, False)[None]
        ), scoring_set

    def _quick_features(
        self, form: Likelihood, scoring_set: ScoringSet
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the quick model's inputs for each query, and its support set's latent mean."""
        dataset, target = self.dataset, self.dataset.tasks.targets[0]
        idle = dataset.schema.inputs_of(dataset.identity.idle(dataset.schema))
        inputs = np.setdiff1d(np.arange(dataset.schema.row_shape[0]), idle)[:_MOST_INPUTS]
        support, query = dataset.shared(
            "screened episodes",
            lambda: joined(
                [
                    type(batch)._make(rows._replace(x=rows.x[..., inputs]) for rows in batch)
                    for batch in dataset.batches(scoring_set.episodes)
                ]
            ),
        )
        y = target.on_scale(support.y) if target.ways else support.y[..., self.target]
        support = support._replace(y=np.nan_to_num(form.link(y))[..., None], mask=~np.isnan(y))
        level = support.y.sum(1) / np.maximum(support.mask.sum(1, keepdims=True), 1)
        level = np.broadcast_to(level, query.mask.shape)
        summary = SupportSummary(bool(dataset.schema.order))(
            support, query.x, level[..., None], True
        )
        return np.dstack([summary.clip(-10, 10), np.ones(level.shape)]), level


class Screening(NamedTuple):
    """The result of `screen`: the likelihoods worth cross-validating, and each kind's log score."""

    shortlist: list[Likelihood]
    log_scores: dict[str, float]


def screen(dataset: Dataset, name: str | None) -> Screening:
    """Screens the kinds of likelihood, or only the forms of the one that has this `name`."""
    targets = dataset.tasks.targets
    if targets[0].ways:
        return Screening(Judge.of(dataset, 0, Rating.name).forms if targets[0].values else [], {})
    judges = [Judge.of(dataset, target, name) for target in range(len(targets))]
    if all(len(judge.forms) == 1 for judge in judges):
        return Screening([combined([judge.forms[0] for judge in judges])], {})
    contenders = [judge.screened() for judge in judges]
    if len(targets) > 1:
        return Screening([combined([choose(of_target).likelihood for of_target in contenders])], {})
    log_scores = {
        contender.likelihood.name: float(contender.scores.mean()) for contender in contenders[0]
    }
    return Screening(shortlist(contenders[0]), log_scores)


def choose(contenders: Sequence[Contender]) -> Contender:
    """Returns the best contender, where a later one must clearly beat the best before it.

    Those that overreach are left out, unless all do.
    """
    best, *others = [
        contender for contender in contenders if not contender.overreaches
    ] or contenders
    for other in others:
        best = other if is_clearly_lower(-other.scores, -best.scores) else best
    return best


def shortlist(contenders: Sequence[Contender]) -> list[Likelihood]:
    """Returns the quick model's choice and at most one close rival, in order of preference."""
    chosen = choose(contenders)
    rivals = [
        contender
        for contender in contenders
        if contender is not chosen and contender.scores.mean() > chosen.scores.mean() - _CLOSE
    ]
    rivals = [
        rival
        for rival in rivals
        if rival.scores.mean() > chosen.scores.mean()
        or _preference(rival.likelihood) < _preference(chosen.likelihood)
    ]
    closest = sorted(rivals, key=lambda rival: -rival.scores.mean())[:1]
    return sorted((contender.likelihood for contender in (chosen, *closest)), key=_preference)


def holds_counts(dataset: Dataset) -> bool:
    """Tells whether numbered classes are better seen as counts than as ratings."""
    judge = Judge.of(dataset)
    forms: list[Likelihood] = [form for form in judge.forms if isinstance(form, Count | Rating)]
    return isinstance(choose(dataclasses.replace(judge, forms=forms).screened()).likelihood, Count)


def _preference(likelihood: Likelihood) -> int:
    """Ranks the kinds, the simplest first. A user's own kind comes last."""
    order = [Count.name, Normal.name, "positive", "proportion", Rating.name]
    return order.index(likelihood.name) if likelihood.name in order else len(order)
