"""From a dataset to a model: cross-validates the methods, blends them, and trains on all tasks."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from metadeconf.auto.dataset.identifying import CONSTANT
from metadeconf.auto.dataset.reach import Reach
from metadeconf.auto.predictors.methods import MAML, PAPER, Method
from metadeconf.auto.selection import plan
from metadeconf.auto.selection.blending import blend_weights
from metadeconf.auto.selection.calibration import widening
from metadeconf.auto.selection.cross_validation import Candidate, CrossValidation
from metadeconf.auto.selection.effort import Effort
from metadeconf.auto.selection.ensembles import Blend, sides
from metadeconf.auto.selection.fitted_model import FittedModel
from metadeconf.auto.selection.scoring import typical_loss
from metadeconf.auto.selection.training import Trainer
from metadeconf.auto.selection.workers import Workers
from metadeconf.base.errors import DivergenceError

# Under a time limit, no method is begun after this share of it, to leave time for the refit.
_SEARCH_SHARE = 0.6
# A method with more weight than this is trained again for tasks outside the training period.
_LEADING = 0.3
# Factors on the least loss, within which a method contends with the best, or ties with it.
_CONTENDING, _TIED = 1.25, 1.05


class Search:
    """Holds what the search among the methods found.

    Attributes:
        candidates: The methods that were compared, in order.
        passed: Why each other method is not among them.
        values: The chosen model's out-of-fold predictions.
    """

    def __init__(self, effort: Effort, folder: Path | None, say: Callable[[str], None]) -> None:
        self._effort, self._dataset, self._say, workers = effort, effort.dataset, say, Workers()
        self._deadline = time.monotonic() + _SEARCH_SHARE * effort.seconds
        self.validation = CrossValidation(effort, workers, Trainer(effort, workers, folder), say)
        self.candidates: list[Candidate] = []
        self.passed: dict[Method, str] = {}
        self.values = np.zeros(0)

    def choose(self, named: Method | None) -> FittedModel:
        """Returns a model whose members have seen no test task, and which no test task helped to
        choose."""
        dataset, references = self._dataset, plan.references(self._dataset)
        if named is None:
            rounds = plan.meta_learners(self.validation)
            first = next(rounds)
            self._try([*first, *references], needed=[first[0], MAML, PAPER, *references])
            for methods in rounds:
                self._try(methods, needed=[])
        else:
            self._try([named, *references], needed=[named, *references])
        chosen = self.candidates if named is None else [self._required(named)]
        blend, self.values = self._blend(chosen)
        tasks, identity = dataset.tasks, dataset.identity
        constant = [some.column for some in identity.columns if some.share > CONSTANT]
        batches = dataset.batches(self.validation.scoring_set.episodes)
        reach = Reach.of(dataset.schema, batches, [*constant, *identity.idle(dataset.schema)])
        undated = (
            self._undated(blend, named) if dataset.schema.times and dataset.task_column else None
        )
        return FittedModel(
            dataset.schema, tasks.targets, dataset.task_column, tasks.shots, blend, undated, reach
        )

    def refit(self, model: FittedModel) -> FittedModel:
        """Returns the same blend, of members that learn from all tasks."""
        self._say("Training the chosen methods on all tasks.")
        blends = [model.blend, *filter(None, [model.undated])]
        methods = [Method.named(some.method) for blend in blends for some in blend.ensembles]
        members = self.validation.refit(methods)
        return model.with_members(lambda ensemble: members[Method.named(ensemble.method)])

    def _try(self, methods: Sequence[Method], needed: Sequence[Method]) -> None:
        known, validation = [some.method for some in self.candidates], self.validation
        methods = [method for method in dict.fromkeys(methods) if method not in known]
        # Under a time limit they take turns, so that those which come too late can be left out.
        for some in [methods] if self._effort.settings.minutes is None else zip(methods):
            if time.monotonic() < self._deadline or some[0] in needed:
                validation.run(some)
        for method in methods:
            error = validation.failed.get(method)
            if method in validation.tried:
                self.candidates.append(validation.tried[method])
            elif error is None:
                self.passed[method] = "not tried, for lack of time"
            else:
                diverged = isinstance(error, DivergenceError)
                self.passed[method] = "diverged" if diverged else f"failed: {error}"

    def _required(self, method: Method) -> Candidate:
        error = self.validation.failed.get(method)
        if isinstance(error, DivergenceError):
            raise DivergenceError(
                f"{method} diverged on this data; choose another --method, and a new --workdir."
            ) from error
        if error:
            raise error
        return self.validation.tried[method]

    def _blend(self, candidates: Sequence[Candidate]) -> tuple[Blend, np.ndarray]:
        scoring_set, ways = self.validation.scoring_set, self._dataset.tasks.ways
        predictions = [some.values for some in candidates]
        weights = blend_weights(predictions, scoring_set, ways, self._favourites(candidates))
        values = np.sum(
            [own * some.values for own, some in zip(weights, candidates, strict=True)], 0
        )
        ranked = sorted(
            range(len(candidates)), key=lambda at: (-weights[at].sum(), candidates[at].loss)
        )
        source = next(
            (at for at in ranked if candidates[at].method.gives_intervals and not ways), None
        )
        kept = [at for at in ranked if weights[at].any() or at == source]
        blend = Blend([candidates[at].ensemble for at in kept], weights[kept].tolist())
        if source is None:
            return blend, values
        own_sides = sides(self.validation.intervals(candidates[source]))
        factors = widening(values, own_sides, scoring_set.episodes.query)
        return dataclasses.replace(
            blend, interval_source=kept.index(source), widening=factors
        ), values

    def _favourites(self, candidates: Sequence[Candidate]) -> list[int]:
        """Returns the places of the best priors, if they are about as good as any method.

        A fold's prior is one network on 60% of the tasks. The stored one is an ensemble on all of
        them, and gains far more from that than a reference does.
        """
        scoring_set, targets = self.validation.scoring_set, self._dataset.tasks.targets
        least = min(some.loss for some in candidates)
        typical = {
            place: typical_loss(some.values, scoring_set, targets)
            for place, some in enumerate(candidates)
            if (some.method.foundation or some.method).base == "prior"
            and some.loss <= _CONTENDING * least
        }
        return [place for place, loss in typical.items() if loss <= _TIED * min(typical.values())]

    def _undated(self, blend: Blend, named: Method | None) -> Blend | None:
        """Returns the blend's leading methods again, as `FittedModel.undated` needs them."""
        leaders = [named] if named else []
        if named is None:
            heavy = (Method.named(name) for name, share in blend.shares.items() if share > _LEADING)
            leaders = [some for some in heavy if (some.foundation or some).base != "prior"]
            if prior := self.validation.best(lambda method: method.base == "prior"):
                leaders.append(prior.method)
        methods = [plan.undated(method, self._dataset) for method in leaders]
        self.validation.run(methods)
        fitted = [self.validation.tried[some] for some in methods if some in self.validation.tried]
        return self._blend(fitted)[0] if fitted else None
