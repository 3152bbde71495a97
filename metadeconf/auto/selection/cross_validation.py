"""Fits methods with each fold of tasks held out in turn. The test tasks are in no fold."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.audit.estimate import Estimate
from metadeconf.auto.dataset.scoring_sets import ScoringSet
from metadeconf.auto.predictors.base import Stage
from metadeconf.auto.predictors.calibration import (
    Calibrated,
    Calibration,
    ClassCalibration,
    LatentCalibration,
    RatingClasses,
)
from metadeconf.auto.predictors.ensembles import Ensemble
from metadeconf.auto.predictors.methods import MAML, PAPER, Method
from metadeconf.auto.predictors.preparation import Prepared
from metadeconf.auto.predictors.prior import ServedPrior
from metadeconf.auto.selection import calibrating, scoring
from metadeconf.auto.selection.effort import Effort
from metadeconf.auto.selection.training import Trainer
from metadeconf.auto.selection.workers import Workers
from metadeconf.base.errors import DivergenceError, InputError
from metadeconf.gp.distributions import Distribution

# The numbers here are rules of thumb.
# After this many stages, training stops once a stage lowers the held-out loss by less than the
# gain, which is about 0.2% of an error. A named method gets one more chance.
_LEAST_STAGES, _LEAST_GAIN = 3, 0.001
# Training also stops if this many further stages, at the latest rate of progress, would still leave
# more than that many times the best method's error.
_HOPED_STAGES, _FAR_BEHIND = 3, 2.0
# A fold scores smaller support sets on at least this many episodes, and on each of its tasks.
_LEAST_EPISODES = 128


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A cross-validated method, at the stage of its training that did best over all folds.

    Attributes:
        members: A predictor for each fold, which was trained without that fold.
        calibrations: The corrections that were fitted on its out-of-fold predictions.
        out_of_fold: Its calibrated out-of-fold distribution in each band of support set sizes.
            The last is for full support sets.
        losses: Each unit's error or log loss, with full support sets.
        stages: How many stages lead to the chosen one.
        record: Its steps, time and learning curve, for the fit's results.
    """

    method: Method
    members: list[Prepared]
    calibrations: list[Calibration]
    out_of_fold: list[Distribution]
    losses: np.ndarray
    stages: int
    record: dict[str, Any]

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    @property
    def predictor(self) -> Calibrated:
        return Calibrated(Ensemble(list(self.members)), self.calibrations)


class _Point(NamedTuple):
    """A point on a learning curve: one stage of every fold, and their out-of-fold predictions."""

    loss: float
    stages: Sequence[Stage]
    distribution: Distribution


class CrossValidation:
    """Trains methods in folds, and keeps their out-of-fold predictions.

    A method is scored in up to three bands of support set sizes: no rows, fewer rows than the
    shots, and full support sets. Without a task column there is only the last.

    Attributes:
        edges: The numbers of support rows at which a new band of sizes begins.
        bands: For each band, the episodes of all folds. The last has full support sets.
        tried: The candidates so far.
        failed: The error of each method that could not be fitted.
    """

    def __init__(
        self, effort: Effort, workers: Workers, trainer: Trainer, say: Callable[[str], None]
    ) -> None:
        self.dataset, self.workers, self._trainer, self._say = effort.dataset, workers, trainer, say
        self.edges = sorted({1, self.dataset.tasks.shots}) if self.dataset.task_column else []
        self._folds = list(map(self._in_bands, self.dataset.fold_scoring_sets[: effort.folds]))
        self.bands = [ScoringSet.joined(band) for band in zip(*self._folds, strict=True)]
        self._is_named, self._members = effort.named, effort.members
        self.tried: dict[Method, Candidate] = {}
        self.failed: dict[Method, Exception] = {}

    def run(self, methods: Sequence[Method]) -> None:
        """Cross-validates the methods not yet tried, after any that they build on.

        Each ends up in `tried` or in `failed`.
        """
        new = [
            method for method in dict.fromkeys(methods) if method not in self.tried | self.failed
        ]
        if foundations := [method.foundation for method in new if method.foundation]:
            self.run(foundations)
            new = [method for method in new if method not in self.tried | self.failed]
        outcomes = self.workers.map(self._cross_validate, new)
        for method, outcome in zip(new, outcomes, strict=True):
            if isinstance(outcome, Candidate):
                self.tried[method] = outcome
            else:
                self.failed[method] = outcome

    def warm_up(self, methods: Sequence[Method]) -> None:
        """Trains each method's first stage in one fold, only to compile its program early.

        The method shares that program under other likelihoods.
        """
        self.workers.map(_next_or_error, [self._stages(method, 0) for method in methods])

    def refit(self, wanted: dict[Method, list[int]]) -> dict[Method, list[Prepared]]:
        """Trains methods on all tasks, and returns the members of each one's ensemble.

        `wanted` has, for each method, the number of stages that each member trains for.
        """
        foundations = [method.foundation for method in wanted if method.foundation]
        wanted = wanted | {method: self.member_stages(method) for method in foundations}
        members: dict[Method, list[Prepared]] = {}
        for has_foundation in (False, True):
            jobs = [
                (method, *member)
                for method, stages in wanted.items()
                if bool(method.foundation) == has_foundation
                for member in enumerate(stages)
            ]
            fits = self.workers.map(functools.partial(self._refit_member, members), jobs)
            for method in dict.fromkeys(job[0] for job in jobs):
                trained = [
                    fit for job, fit in zip(jobs, fits, strict=True) if job[0] == method and fit
                ]
                members[method] = _merged(trained) if trained else self.tried[method].members[:1]
        return members

    def member_stages(self, method: Method) -> list[int]:
        """Returns the number of stages that each member of a stored ensemble trains for.

        Every other one goes a stage beyond the chosen one, since more tasks and an ensemble both
        put off overfitting. Trees are grown once, on their foundation's whole ensemble.
        """
        count = self._members if method.family.is_random and not method.foundation else 1
        return [self.tried[method].stages + place % 2 for place in range(count)]

    def _deciding_band(self, method: Method) -> int:
        """Returns the band in which a method's stage is chosen."""
        return 0 if method.is_for_new_tasks else len(self.edges)

    def _in_bands(self, fold: ScoringSet) -> list[ScoringSet]:
        """Returns a fold's scoring set for each band, with the support sets cut to its sizes."""
        few = fold.first(max(fold.tasks, _LEAST_EPISODES))
        sizes = (
            low + np.arange(len(few.units)) % (high - low)
            for low, high in itertools.pairwise([0, *self.edges])
        )
        return [*map(few.with_support, sizes), fold]

    def _refit_member(
        self, ready: dict[Method, list[Prepared]], job: tuple[Method, int, int]
    ) -> Any:
        """Trains one member on all tasks, and returns its predictor, or None if it diverged.

        `job` is the method, the member's index and its stages. `ready` has the fitted foundations.
        """
        (method, place, stages), all_tasks = job, np.ones(len(self.dataset.tasks.names), bool)
        foundation = ready[method.foundation][0] if method.foundation else None
        # Only the fallback is not in `tried`. It has normal labels, so it can reuse the program of
        # a prior whose labels are normal on their latent scale.
        kinds = [tried.likelihood for tried in self.tried if tried.is_prior and tried.likelihood]
        brief = method not in self.tried and not any(kind.is_warped_normal for kind in kinds)
        trained = self._trainer.train(
            method, all_tasks, len(self._folds) + place, foundation, brief
        )
        try:
            return list(itertools.islice(trained, stages))[-1].predictor
        except DivergenceError:  # The other members still learn from all tasks.
            if method not in self.tried:
                raise
            return None

    def _stages(self, method: Method, fold: int) -> Iterator[tuple[Stage, Distribution]]:
        """Yields the stages of one fold's model, each with its held-out predictions."""
        folds, held_out = self.dataset.tasks.folds, self._folds[fold][self._deciding_band(method)]
        foundation = self.tried[method.foundation].members[fold] if method.foundation else None
        for stage in self._trainer.train(method, (folds >= 0) & (folds != fold), fold, foundation):
            yield stage, scoring.predicted(stage.predictor, self.dataset, held_out.episodes)

    def _cross_validate(self, method: Method) -> Candidate | Exception:
        """Trains all folds a stage at a time, until their joint held-out loss stops falling."""
        if method.foundation in self.failed:
            return self.failed[method.foundation]
        self._say(f"Fitting {method}.")
        folds = [self._stages(method, fold) for fold in range(len(self._folds))]
        band, points = self.bands[self._deciding_band(method)], list[_Point]()
        while not (self._has_stalled(method, points) or self._cannot_win(method, points)):
            reached = self.workers.map(_next_or_error, folds)
            if errors := [outcome for outcome in reached if isinstance(outcome, Exception)]:
                return errors[0]
            if None in reached:
                break
            stages, parts = zip(*reached, strict=True)
            distribution = parts[0].joined(parts)
            is_finite = np.isfinite(distribution.mean()).all()
            loss = self._typical_loss(method, distribution, band) if is_finite else math.inf
            points.append(_Point(loss, stages, distribution))
        return self._candidate(method, points)

    def _has_stalled(self, method: Method, points: Sequence[_Point]) -> bool:
        """Tells whether the latest stages have failed to lower the best loss by the least gain."""
        losses, patience = [point.loss for point in points], 1 + self._is_named
        if len(losses) < _LEAST_STAGES + self._is_named:
            return False
        # For numbers, 0.2% less error lowers `typical_loss` by about five times the least gain.
        least = _LEAST_GAIN * (5 if method.likelihood else 1)
        return min(losses[-patience:]) > min(losses[:-patience]) - least

    def _cannot_win(self, method: Method, points: Sequence[_Point]) -> bool:
        """Tells whether a few more stages like the last would leave it far behind the best so far.

        The baselines are trained to the end, so that the comparison with them is fair.
        """
        is_baseline = method.is_reference or method.base in (MAML.base, PAPER.base)
        if self._is_named or is_baseline or method.is_for_new_tasks or self.dataset.tasks.ways:
            return False
        rivals = [
            candidate.loss
            for candidate in self.tried.values()
            if candidate.method.likelihood == method.likelihood
        ]
        if len(points) < _LEAST_STAGES or not rivals:
            return False
        before, now = (
            scoring.losses(point.distribution, self.bands[-1]).mean() for point in points[-2:]
        )
        return bool(now ** (1 + _HOPED_STAGES) > _FAR_BEHIND * min(rivals) * before**_HOPED_STAGES)

    def _typical_loss(
        self, method: Method, distribution: Distribution, scoring_set: ScoringSet
    ) -> float:
        """Returns the loss that a stage is chosen by. Class probabilities are calibrated first."""
        if method.likelihood:
            scoring_set = scoring.as_numbers(scoring_set, self.dataset)
        else:
            distribution = self._class_calibration(method, distribution, scoring_set)(
                distribution, scoring_set.episodes
            )
        return scoring.typical_loss(
            distribution, scoring_set, method.is_prior or not method.likelihood
        )

    def _candidate(self, method: Method, points: Sequence[_Point]) -> Candidate | Exception:
        """Picks the best of the `points`, predicts every band with it, and calibrates it."""
        finite, deciding = (
            [point for point in points if point.loss < math.inf],
            self._deciding_band(method),
        )
        if not finite:
            return DivergenceError("No validation score was finite.")
        count = 1 + int(np.argmin(np.nan_to_num([point.loss for point in points], nan=math.inf)))
        (_, stages, distribution), last = points[count - 1], points[-1].stages
        members: list[Any] = [stage.predictor for stage in stages]
        history = [
            (max(stage.steps for stage in point.stages), point.distribution) for point in finite
        ]

        def out_of_fold(band: int) -> Distribution:
            pairs = zip(members, self._folds, strict=True)
            return distribution.joined(
                [
                    scoring.predicted(member, self.dataset, fold[band].episodes)
                    for member, fold in pairs
                ]
            )

        bands = [
            distribution if band == deciding else out_of_fold(band)
            for band in range(len(self.bands))
        ]
        calibrations, calibrated = self._calibrated(method, bands)
        record = {
            "chosen_step": max(stage.steps for stage in stages),
            "steps": max(stage.steps for stage in last),
            "cut_short": any(stage.cut_short for stage in last),
            "seconds": sum(stage.seconds for stage in last),
            "history": []
            if method.is_reference
            else [self._progress(*point, calibrations, self.bands[deciding]) for point in history],
        }
        losses = scoring.losses(calibrated[-1], self.bands[-1])
        return Candidate(method, members, calibrations, calibrated, losses, count, record)

    def _progress(
        self,
        step: int,
        distribution: Distribution,
        calibrations: list[Calibration],
        band: ScoringSet,
    ) -> dict[str, Any]:
        """Returns one entry of the learning curve that the results show."""
        for calibration in calibrations:
            distribution = calibration(distribution, band.episodes)
        score = Estimate.of(scoring.metric_scores(distribution, band, self.dataset.tasks.targets))
        return {"step": step, "validation": score.mean, "validation_ci95": score.ci95}

    def _calibrated(
        self, method: Method, distributions: list[Any]
    ) -> tuple[list[Calibration], list[Distribution]]:
        """Fits the method's calibrations in turn, and applies them to each band's distribution."""
        target, calibrations = self.dataset.tasks.targets[0], []

        def add(calibration: Calibration) -> None:
            calibrations.append(calibration)
            distributions[:] = [
                calibration(distribution, band.episodes)
                for distribution, band in zip(distributions, self.bands, strict=True)
            ]

        if method.likelihood:
            settings = [
                calibrating.latent_settings(
                    distribution, scoring.as_numbers(band, self.dataset), method.is_prior
                )
                for distribution, band in zip(distributions, self.bands, strict=True)
            ]
            add(LatentCalibration(np.array(settings), self.edges))
        if method.likelihood and target.values:
            add(RatingClasses(target.values))
        if target.ways:
            add(self._class_calibration(method, distributions[-1], self.bands[-1]))
        return calibrations, distributions

    def _class_calibration(
        self, method: Method, distribution: Distribution, scoring_set: ScoringSet
    ) -> ClassCalibration:
        """Fits a `ClassCalibration` to a method's out-of-fold class probabilities."""
        fills = bool(method.likelihood) or method.family.fills_classes
        initial = ClassCalibration(calibrating.base_rates(self.dataset), fills)
        return calibrating.class_calibration(initial, distribution, scoring_set)


def _next_or_error(stages: Iterator[Any]) -> Any:
    """Returns the next stage, None after the last, or the error if the method fails.

    The error is returned and not raised, since raising it would stop all the workers.
    """
    try:
        return next(stages, None)
    except (DivergenceError, InputError) as error:
        return error


def _merged(members: list[Prepared]) -> list[Prepared]:
    """Stacks members that are task priors into one `ServedPrior`, and leaves others as they are."""
    priors = [member.predictor for member in members if isinstance(member.predictor, ServedPrior)]
    if len(priors) < 2:
        return members
    return [Prepared(members[0].preparation, ServedPrior.of_members(priors))]
