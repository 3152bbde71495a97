"""Gathers all that a verdict rests on: the effects, the shortcuts, and what those cost."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from metadeconf.audit.effects import UNKNOWN, Effect, mean_ratio
from metadeconf.audit.measuring import (
    AFTER,
    BEFORE,
    CONSTANT,
    SWAPPED,
    Fold,
    Map,
    Measurements,
    Scorer,
    errors_in,
    measure,
)
from metadeconf.audit.shortcuts import Shortcut, exchanged_columns, shortcuts_among

# The fewest training tasks, and the fewest held-out tasks, whose intervals are trusted. This and
# the next threshold are conventions.
LEAST_TASKS = 10
# The smallest relative change of the error that is worth acting on.
MATERIAL = 0.05
# A training procedure's result: for each fold, the model that was trained without that fold.
HeldOutModels = Sequence[Scorer | None]


class Cost(NamedTuple):
    """The cost of a model's shortcuts on held-out tasks, found by retraining without them.

    Attributes:
        mean: How much higher the model's mean error is than the retrained model's.
        typical: The same for the error of a typical task.
        differences: How much the retrained model's error rises with another task's support set.
    """

    mean: Effect
    typical: Effect
    differences: Effect

    @property
    def is_material(self) -> bool:
        return is_material(self.typical) or is_material(self.mean)


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The measurements and effects from which a verdict and a `Report` are made.

    Attributes:
        has_plain_columns: Whether all inputs are columns, which the model can be retrained without.
            Any shortcut would then have been found among them.
        effects: The comparisons that `_effects` makes, by name. It is empty if there are too few
            tasks, or if `is_finite` is false.
        shortcuts: The columns by which the model recognises training tasks, the strongest first.
        cost: The cost of the shortcuts, if the model was retrained without them.
        cures: How much higher the model's mean held-out error is than with each cure that was
            tried.
    """

    folds: Sequence[Fold]
    measured: Measurements
    has_plain_columns: bool = False
    effects: dict[str, Effect] = dataclasses.field(default_factory=dict)
    shortcuts: Sequence[Shortcut] = ()
    cost: Cost | None = None
    cures: dict[str, Effect] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, folds: Sequence[Fold], has_plain_columns: bool = False, run: Map = map
    ) -> "Evidence":
        """Scores the folds, and computes the effects if the scores are enough to judge by."""
        evidence = cls(folds, measure(folds, run), has_plain_columns)
        if evidence.shortage > 1 or not evidence.is_finite:
            return evidence
        return dataclasses.replace(evidence, effects=_effects(evidence.measured))

    @property
    def shortage(self) -> float:
        """Returns the ratio of tasks needed to tasks present: at most 1 if they suffice."""
        measured = self.measured
        sides = min(measured.is_seen.sum(), measured.is_held_out.sum())
        return LEAST_TASKS / min(sides, len(measured.names) / 2)

    @property
    def is_finite(self) -> bool:
        """Tells whether all errors are finite, and the constant prediction is not perfect."""
        errors = np.concatenate(self.measured.scores, axis=1)[..., 1]
        return bool(np.isfinite(errors).all() and errors[CONSTANT].max() > self.measured.least)

    @property
    def leading_condition(self) -> int | None:
        """Returns the condition under which the model does better on training tasks, if any.

        Adaptation may hide a lead, though the shortcut has still spoiled what the model learned.
        """
        leads = {"lead": AFTER, "lead before": BEFORE}
        return next(
            (leads[name] for name in leads if self.effects and is_material(self.effects[name])),
            None,
        )

    @property
    def has_lead(self) -> bool:
        """Tells whether the model does materially better on training tasks than on new ones."""
        return self.leading_condition is not None

    @property
    def recognition(self) -> Effect:
        """Returns the lead due to recognising tasks, or the whole lead if no rows were withheld."""
        return self.effects.get("recognition", self.effects["lead"])

    def with_shortcuts(
        self,
        columns: Mapping[Any, int],
        retrain: Callable[[list[Any]], HeldOutModels | None] | None = None,
        run: Map = map,
    ) -> "Evidence":
        """Adds the shortcuts of a model that has a lead on training tasks, and their cost.

        Args:
            columns: Maps the name of each column that can tell tasks apart to its index.
            retrain: Trains again without the named columns, or returns None if it cannot.
            run: A `map`, which may work in parallel.
        """
        if (condition := self.leading_condition) is None:
            return self
        exchanged = exchanged_columns(self.folds, self.measured, columns, condition, run)
        shortcuts = shortcuts_among(exchanged)
        named = [name for shortcut in shortcuts for name in shortcut.columns]
        retrained = retrain(named) if retrain and named else None
        cost = self._cost(retrained, run) if retrained else None
        if cost and cost.typical.high < 0:  # The columns have proved useful after all.
            return self
        return dataclasses.replace(self, shortcuts=shortcuts, cost=cost)

    def with_cures(
        self, cures: Mapping[str, Callable[[], HeldOutModels]], run: Map = map
    ) -> "Evidence":
        """Trains each cure and compares the model with it, if the model has a lead."""
        tried = {
            name: self._excess_over(errors_in(self.folds, train(), run=run))
            for name, train in (cures.items() if self.has_lead else ())
        }
        return dataclasses.replace(self, cures=tried)

    def _cost(self, retrained: HeldOutModels, run: Map) -> Cost | None:
        """Compares the model with the retrained ones, unless their errors are not finite."""
        measured, errors = self.measured, errors_in(self.folds, retrained, run=run)
        if not np.isfinite(errors[measured.is_held_out]).all():
            return None
        swapped = errors_in(self.folds, retrained, lambda fold: fold.trial(SWAPPED), run)
        typical = measured.ratio(measured.held_out[AFTER, :, 1], errors)
        return Cost(self._excess_over(errors), typical, measured.ratio(swapped, errors))

    def _excess_over(self, errors: np.ndarray) -> Effect:
        """Returns how much higher the model's mean held-out error is than the mean of `errors`."""
        measured = self.measured
        if not np.isfinite(errors[measured.is_held_out]).all():
            return UNKNOWN
        model_errors, other_errors = map(
            measured.above_least, (measured.held_out[AFTER, :, 1], errors)
        )
        return mean_ratio(model_errors, other_errors, measured.folds)


def is_material(effect: Effect, least: float = MATERIAL) -> bool:
    """Tells whether an effect is both large enough to act on, and clearly above 0."""
    return effect.value >= least and effect.low > 0


def _effects(measured: Measurements) -> dict[str, Effect]:
    """Returns the effects that could be measured, by name.

    Each is the rise in the typical error from one condition to another:

    - "lead", "lead before": from training tasks to new tasks, after and before adaptation.
    - "rows": from a training task's trained rows to its withheld rows.
    - "recognition": from those withheld rows to the same rows when the whole task is held out.
    - "differences": from a new task's own support set to the better of none and another task's.
    - "skill": from the adapted model to a constant prediction, on new tasks.
    """
    held_out, (trained, withheld, new) = measured.held_out[..., 1], measured.withheld
    unaided = (
        measured.ratio(held_out[condition], held_out[AFTER]) for condition in (BEFORE, SWAPPED)
    )
    effects = {
        "lead": measured.ratio(held_out[AFTER], measured.adapted),
        "lead before": measured.ratio(held_out[BEFORE], measured.seen[BEFORE, :, 1]),
        "rows": measured.ratio(withheld, trained),
        "recognition": measured.ratio(new, withheld),
        "differences": min(unaided, key=lambda effect: effect.value),
        "skill": measured.ratio(held_out[CONSTANT], held_out[AFTER]),
    }
    return {name: effect for name, effect in effects.items() if not np.isnan(effect.value)}
