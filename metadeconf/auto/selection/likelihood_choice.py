"""Chooses the kind of a numeric label, by the log score on held-out tasks.

A quick model screens every form of every likelihood that could have given the labels. The task
prior then decides between those that are close.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from metadeconf.auto.dataset.episodes import joined
from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.base import around
from metadeconf.auto.predictors.boosting import SupportSummary
from metadeconf.auto.predictors.calibration import adjusted
from metadeconf.auto.selection.calibrating import latent_settings
from metadeconf.auto.selection.scoring import Sample, as_numbers, is_clearly_lower
from metadeconf.base.errors import require
from metadeconf.gp.distributions import Predictive
from metadeconf.gp.likelihoods import Count, Likelihood, Normal, Rating
from metadeconf.gp.likelihoods.several import combined

# The quick model sees at most this many episodes and inputs, and is scored on this many labels.
_EPISODES, _MOST_INPUTS, _MOST_LABELS = 600, 40, 6000
_TREES = {"objective": "l2", "num_leaves": 12, "learning_rate": 0.15, "num_iterations": 40}
_TREES |= {"verbosity": -1, "num_threads": 1, "deterministic": True, "max_bin": 63}
# A kind within this many nats for a label of the quick model's choice is tried with the prior.
_CLOSE = 0.02
# A kind is ruled out if it expects more than this share of the labels outside a range that none
# left. A rating's range is only that of the labels seen, so it tolerates ten times as much.
_OUTSIDE = 1e-3


class Contender(NamedTuple):
    """Holds a likelihood's log score in each unit, and whether it expects impossible labels."""

    likelihood: Likelihood
    scores: np.ndarray
    overreaches: bool


@dataclasses.dataclass(frozen=True)
class Judge:
    """Scores likelihoods for one target on equal terms.

    Attributes:
        forms: All that could have given the labels, fitted to the training rows.
        step: The labels' resolution. A label's score is the log probability of a cell this wide,
            which compares continuous kinds with discrete ones.
    """

    dataset: Dataset
    target: int
    forms: list[Likelihood]
    step: float

    @classmethod
    def of(cls, dataset: Dataset, target: int = 0, name: str | None = None) -> "Judge":
        """With a `name`, only that kind's forms compete."""
        tasks, own = dataset.tasks, dataset.tasks.targets[target]
        y = own.on_scale(tasks.answers.y) if own.ways else tasks.answers.y[:, target]
        known = (tasks.owners >= 0) & ~np.isnan(y)
        training = y[known & tasks.rows_in(tasks.folds >= 0)]
        kinds = [Likelihood.kinds[name]] if name else Likelihood.kinds.values()
        forms = [form.fitted(training) for kind in kinds for form in kind.candidates(y[known])]
        require(
            forms,
            f"The labels of {own.name!r}, from {y[known].min():g} to {y[known].max():g}, do not "
            f"suit the likelihood {name}; choose another, or leave out --likelihood.",
        )
        distinct = np.unique(training)
        return cls(
            dataset, target, forms, max(np.diff(distinct).min(initial=np.inf), 1e-7 * own.spread)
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
                rival, contender, key=lambda own: (not own.overreaches, own.scores.mean())
            )
        return sorted(best.values(), key=lambda own: _preference(own.likelihood))

    def contender(self, made: Predictive, scoring_set: ScoringSet) -> Contender:
        sample, (y, sides), shares, units = Sample.of(made, scoring_set, _MOST_LABELS)
        assert isinstance(sample, Predictive)
        sides = 0 if sides is None else sides
        above = np.where(sides > 0, 1, sample.cdf(y + self.step / 2))
        chances = above - np.where(sides < 0, 0, sample.cdf(y - self.step / 2))
        floor = 1e-6 * self.step / self.dataset.tasks.targets[self.target].spread
        sums = (np.bincount(units, shares * own) for own in (np.log(chances[0] + floor), 1))
        scores = np.divide(*(own[np.bincount(units, shares) > 0] for own in sums))
        outside = {
            (form.lowest, form.highest): _OUTSIDE * (10 if isinstance(form, Rating) else 1)
            for form in self.forms
        }
        overreaches = any(
            shares @ self._outside(sample, *ends) > share for ends, share in outside.items()
        )
        return Contender(made.likelihood, scores, overreaches)

    def _outside(self, made: Predictive, lowest: float, highest: float) -> np.ndarray:
        ends = (lowest - self.step / 2, highest + self.step / 2)
        below, within = (
            made.cdf(np.full(made.zeros.shape, end)) if np.isfinite(end) else float(end > 0)
            for end in ends
        )
        return (made.zeros * 0 + below + 1 - within)[0]

    def _quick_model(
        self, form: Likelihood, scoring_set: ScoringSet
    ) -> tuple[Predictive, ScoringSet]:
        """Predicts each half of the units from the other, by a line and a few trees."""
        import lightgbm  # Slow to import.

        scoring_set = as_numbers(scoring_set, self.dataset).of_target(self.target)
        x, level = self._described(form, scoring_set)
        known, values = scoring_set.known, level.copy()
        residuals = np.clip(form.link(scoring_set.labels.values) - level, -6, 6)
        for half in (0, 1):
            asked = scoring_set.units % 2 == half
            if not (fitted := known & ~asked).any() or not asked.any():
                continue
            gram = x[fitted].T @ x[fitted] + np.eye(x.shape[-1]) * fitted.sum() / 300
            line = x @ np.linalg.solve(gram, x[fitted].T @ residuals[fitted])
            trees = lightgbm.train(_TREES, lightgbm.Dataset(x[fitted], (residuals - line)[fitted]))
            values[asked] += line[asked] + trees.predict(x[asked], num_threads=1)
        made = dataclasses.replace(around(values[..., None]), likelihood=form)
        return adjusted(made, latent_settings(made, scoring_set, False)[None]), scoring_set

    def _described(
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
    """Holds the likelihoods that are worth a trial, and each kind's quick log score."""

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
        return Screening([combined([choose(own).likelihood for own in contenders])], {})
    log_scores = {own.likelihood.name: float(own.scores.mean()) for own in contenders[0]}
    return Screening(shortlist(contenders[0]), log_scores)


def choose(contenders: Sequence[Contender]) -> Contender:
    """Returns the first that nothing later clearly beats, of those that do not overreach."""
    first, *others = [own for own in contenders if not own.overreaches] or contenders
    for other in others:
        first = other if is_clearly_lower(-other.scores, -first.scores) else first
    return first


def shortlist(contenders: Sequence[Contender]) -> list[Likelihood]:
    """Returns the quick model's choice and its closest rival, if any is close, by preference."""
    chosen = choose(contenders)
    rivals = [
        own
        for own in contenders
        if own is not chosen and own.scores.mean() > chosen.scores.mean() - _CLOSE
    ]
    rivals = [
        own
        for own in rivals
        if own.scores.mean() > chosen.scores.mean()
        or _preference(own.likelihood) < _preference(chosen.likelihood)
    ]
    closest = sorted(rivals, key=lambda own: -own.scores.mean())[:1]
    return sorted((own.likelihood for own in (chosen, *closest)), key=_preference)


def holds_counts(dataset: Dataset) -> bool:
    """Tells whether numbered classes are better seen as counts than as ratings."""
    judge = Judge.of(dataset)
    forms: list[Likelihood] = [form for form in judge.forms if isinstance(form, Count | Rating)]
    return isinstance(choose(dataclasses.replace(judge, forms=forms).screened()).likelihood, Count)


def _preference(likelihood: Likelihood) -> int:
    """Ranks the kinds, the simplest first. A user's own kind comes last."""
    order = [Count.name, Normal.name, "positive", "proportion", Rating.name]
    return order.index(likelihood.name) if likelihood.name in order else len(order)
