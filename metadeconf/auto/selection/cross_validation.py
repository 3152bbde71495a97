"""Fits methods with each fold of tasks held out in turn. The test tasks are in no fold."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from metadeconf.audit.evaluation import Estimate
from metadeconf.auto.dataset.batches import joined
from metadeconf.auto.dataset.draws import ScoringSet
from metadeconf.auto.predictors.base import Prediction
from metadeconf.auto.predictors.members import Member
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.selection.calibration import Calibration, base_rates
from metadeconf.auto.selection.effort import Effort
from metadeconf.auto.selection.ensembles import Ensemble
from metadeconf.auto.selection.fitted_model import predict_in_batches
from metadeconf.auto.selection.scoring import losses, metric_scores, typical_loss
from metadeconf.auto.selection.training import Trained, Trainer
from metadeconf.auto.selection.workers import Workers
from metadeconf.base.errors import DivergenceError, InputError

# A fold stops once its held-out error has been clearly above its best for a few stages in a row.
_LEAST_STAGES, _PATIENCE, _TOLERANCE = 4, 2, 0.007


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A method at the stage of its training that did best on all folds together.

    Attributes:
        ensemble: Has a member for each fold, which was trained without it.
        values, loss: Its out-of-fold predictions, and their squared error or log loss.
        stages: How many stages lead to the chosen one.
        record: What the results say about its training.
    """

    method: Method
    ensemble: Ensemble
    values: np.ndarray
    loss: float
    stages: int
    record: dict[str, Any]


class CrossValidation:
    """Trains methods in folds, and keeps their out-of-fold predictions.

    Attributes:
        scoring_set: The episodes of all folds.
        tried: The candidates so far.
        failed: The error of each method that could not be fitted.
    """

    def __init__(
        self, effort: Effort, workers: Workers, trainer: Trainer, say: Callable[[str], None]
    ) -> None:
        self.dataset, self.workers, self._trainer, self._say = effort.dataset, workers, trainer, say
        self._folds = self.dataset.fold_scoring_sets[: effort.folds]
        self.scoring_set = ScoringSet(
            joined([some.episodes for some in self._folds]),
            sum(some.tasks for some in self._folds),
            np.concatenate([some.units for some in self._folds]),
        )
        self.tried: dict[Method, Candidate] = {}
        self.failed: dict[Method, Exception] = {}

    def run(self, methods: Sequence[Method]) -> None:
        """Fits those that are new, after any that they build on."""
        new = [some for some in dict.fromkeys(methods) if some not in self.tried | self.failed]
        if foundations := [some.foundation for some in new if some.foundation]:
            self.run(foundations)
            new = [some for some in new if some not in self.tried | self.failed]
        # Fold by fold, so that threads compile different programs and do not wait for one.
        jobs = list(itertools.product(range(len(self._folds)), new))
        fits = dict(zip(jobs, self.workers.map(self._fit_fold, jobs), strict=True))
        folds = [[fits[fold, method] for fold in range(len(self._folds))] for method in new]
        outcomes = self.workers.map(
            lambda pair: self._candidate(*pair), zip(new, folds, strict=True)
        )
        for method, outcome in zip(new, outcomes, strict=True):
            if isinstance(outcome, Candidate):
                self.tried[method] = outcome
            else:
                self.failed[method] = outcome

    def best(self, among: Callable[[Method], bool]) -> Candidate | None:
        """Returns the earliest of those that tie."""
        kept = (candidate for method, candidate in self.tried.items() if among(method))
        return min(kept, key=lambda candidate: candidate.loss, default=None)

    def intervals(self, candidate: Candidate) -> Prediction:
        """Makes a method's out-of-fold predictions again, with their bounds."""
        members = enumerate(candidate.ensemble.members)
        made = self.workers.map(lambda pair: self._predict(pair[0], pair[1], True), members)
        return Prediction(*map(np.concatenate, zip(*made, strict=True)))

    def refit(self, methods: Sequence[Method]) -> dict[Method, list[Member]]:
        """Trains candidates again on all tasks, as far as their chosen stages. Every other member
        goes one stage further, since more tasks and an ensemble both put off overfitting."""
        foundations = list(dict.fromkeys(some.foundation for some in methods if some.foundation))
        first = list(
            dict.fromkeys([*foundations, *(some for some in methods if not some.foundation)])
        )
        members: dict[Method, list[Member]] = {}
        for some in (first, [method for method in methods if method.foundation]):
            jobs = [
                (method, place)
                for method in dict.fromkeys(some)
                for place in range(len(self._folds) if method.kind.is_random else 1)
            ]
            fits = self.workers.map(functools.partial(self._fit_all, members), jobs)
            for (method, _), member in zip(jobs, fits, strict=True):
                members.setdefault(method, []).append(member)
        return members

    def _fit_all(self, ready: dict[Method, list[Member]], job: tuple[Method, int]) -> Member:
        (method, place), every = job, np.ones(len(self.dataset.tasks.names), bool)
        foundation = method.foundation and ready[method.foundation][place]
        seed, stages = len(self._folds) + place, self.tried[method].stages + place % 2
        try:
            *_, last = itertools.islice(
                self._trainer.train(method, every, seed, foundation), stages
            )
        except DivergenceError:  # The other members still learn from all tasks.
            return self.tried[method].ensemble.members[place]
        return last.member

    def _fit_fold(self, job: tuple[int, Method]) -> list[tuple[Trained, np.ndarray]] | Exception:
        (fold, method), folds, foundation = job, self.dataset.tasks.folds, None
        if method.foundation in self.failed:
            return self.failed[method.foundation]
        if method.foundation:
            foundation = self.tried[method.foundation].ensemble.members[fold]
        if fold == 0:
            self._say(f"Fitting {method}.")
        stages, errors = [], []
        try:
            for stage in self._trainer.train(
                method, (folds >= 0) & (folds != fold), fold, foundation
            ):
                stages.append((stage, self._predict(fold, stage.member).values))
                errors.append(
                    typical_loss(stages[-1][1], self._folds[fold], self.dataset.tasks.targets)
                )
                if _has_overfitted(errors):
                    break
        except (DivergenceError, InputError) as error:
            return error
        return stages

    def _predict(self, fold: int, member: Member, bounds: bool = False) -> Prediction:
        predict, episodes = functools.partial(member, bounds=bounds), self._folds[fold].episodes
        return predict_in_batches(predict, self.dataset.schema, self.dataset.stored, episodes)

    def _candidate(self, method: Method, folds: list[Any]) -> Candidate | Exception:
        if errors := [some for some in folds if isinstance(some, Exception)]:
            return errors[0]
        targets, options, history = self.dataset.tasks.targets, [], []
        # A fold that stopped early stays at its last stage.
        for count in range(1, max(map(len, folds)) + 1):
            trained, parts = zip(*(stages[:count][-1] for stages in folds), strict=True)
            values = np.concatenate(parts)
            if not np.isfinite(values).all():
                continue
            if calibration := self._calibration(method, values):
                values = calibration(values, self.scoring_set.episodes.support)
            ensemble = Ensemble(str(method), [some.member for some in trained], calibration)
            loss = float(losses(values, self.scoring_set, targets).mean())
            score = Estimate.of(metric_scores(values, self.scoring_set, targets))
            steps = max(some.steps for some in trained)
            history.append({"step": steps, "validation": score.mean, "validation_ci95": score.ci95})
            options.append(Candidate(method, ensemble, values, loss, count, {"chosen_step": steps}))
        best = min(
            options,
            key=lambda option: typical_loss(option.values, self.scoring_set, targets),
            default=None,
        )
        if best is None or not math.isfinite(best.loss):
            return DivergenceError("No validation score was finite.")
        last = [stages[-1][0] for stages in folds]
        record = {
            "steps": max(some.steps for some in last),
            "cut_short": any(some.cut_short for some in last),
            "seconds": sum(some.seconds for some in last),
            "history": [] if method.is_reference else history,
        }
        return dataclasses.replace(best, record=best.record | record)

    def _calibration(self, method: Method, values: np.ndarray) -> Calibration | None:
        tasks = self.dataset.tasks
        if not tasks.ways:
            return None
        rates, ranks = None, []
        if self.dataset.task_column:
            rates = base_rates(tasks.labels[tasks.rows_in(tasks.folds >= 0)], tasks.ways)
        if "ordered" in method.cures:
            ranks = np.argsort(np.argsort(tasks.targets[0].values or [])).tolist()
        fills = bool(ranks) or method.kind.fills_classes
        return Calibration(rates, fills, ranks).fitted(values, self.scoring_set)


def _has_overfitted(errors: Sequence[float]) -> bool:
    recent = errors[-_PATIENCE:]
    return len(errors) >= _LEAST_STAGES and min(recent) > (1 + _TOLERANCE) * min(errors)
