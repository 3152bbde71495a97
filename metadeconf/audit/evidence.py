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

# With fewer tasks on either side, the intervals are not to be trusted.
LEAST_TASKS = 10
# A smaller change of the error is too small to act on.
MATERIAL = 0.05
# A way to train is given by each fold's model that held that fold out.
HeldOutModels = Sequence[Scorer | None]


class Cost(NamedTuple):
    """Compares a model with the same one, trained without its shortcuts, on held-out tasks.

    Attributes:
        mean, typical: How much higher the model's mean error is, and that of a typical task.
        differences: How much the other model's error rises with another task's support set.
    """

    mean: Effect
    typical: Effect
    differences: Effect

    @property
    def is_material(self) -> bool:
        return is_material(self.typical) or is_material(self.mean)


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Holds what was found, which `Report` describes. It is little if nothing can be told.

    Attributes:
        has_plain_columns: Whether all inputs are columns, without which the model can be trained
            again. Any shortcut would then have been named.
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
        found = cls(folds, measure(folds, run), has_plain_columns)
        if found.shortage > 1 or not found.is_finite:
            return found
        return dataclasses.replace(found, effects=_effects(found.measured))

    @property
    def shortage(self) -> float:
        """Tells by what factor the tasks are too few, which is at most 1 if they suffice."""
        measured = self.measured
        sides = min(measured.is_seen.sum(), measured.is_held_out.sum())
        return LEAST_TASKS / min(sides, len(measured.names) / 2)

    @property
    def is_finite(self) -> bool:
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
        return self.leading_condition is not None

    @property
    def recognition(self) -> Effect:
        """Returns the lead on training tasks, without that of their rows where it is known."""
        return self.effects.get("recognition", self.effects["lead"])

    def with_shortcuts(
        self,
        columns: Mapping[Any, int],
        retrain: Callable[[list[Any]], HeldOutModels | None] | None = None,
        run: Map = map,
    ) -> "Evidence":
        """Finds the shortcuts of a model that has a lead, and their cost.

        Args:
            columns: The names of those that can tell tasks apart, and their places in the inputs.
            retrain: Trains again without some of those columns, or returns None if it cannot.
        """
        if (condition := self.leading_condition) is None:
            return self
        exchanged = exchanged_columns(self.folds, self.measured, columns, condition, run)
        shortcuts = shortcuts_among(exchanged)
        named = [name for shortcut in shortcuts for name in shortcut.columns]
        without = retrain(named) if retrain and named else None
        cost = self._cost(without, run) if without else None
        if cost and cost.typical.high < 0:  # The columns have proved useful after all.
            return self
        return dataclasses.replace(self, shortcuts=shortcuts, cost=cost)

    def with_cures(
        self, cures: Mapping[str, Callable[[], HeldOutModels]], run: Map = map
    ) -> "Evidence":
        """Compares a model that has a lead with other ways to train."""
        tried = {
            name: self._excess_over(errors_in(self.folds, train(), run=run))
            for name, train in (cures.items() if self.has_lead else ())
        }
        return dataclasses.replace(self, cures=tried)

    def _cost(self, without: HeldOutModels, run: Map) -> Cost | None:
        measured, errors = self.measured, errors_in(self.folds, without, run=run)
        if not np.isfinite(errors[measured.is_held_out]).all():
            return None
        swapped = errors_in(self.folds, without, lambda fold: fold.trial(SWAPPED), run)
        typical = measured.ratio(measured.held_out[AFTER, :, 1], errors)
        return Cost(self._excess_over(errors), typical, measured.ratio(swapped, errors))

    def _excess_over(self, errors: np.ndarray) -> Effect:
        measured = self.measured
        if not np.isfinite(errors[measured.is_held_out]).all():
            return UNKNOWN
        own, other = map(measured.above_least, (measured.held_out[AFTER, :, 1], errors))
        return mean_ratio(own, other, measured.folds)


def is_material(effect: Effect, least: float = MATERIAL) -> bool:
    """Tells whether an effect is both large enough to act on, and clearly above 0."""
    return effect.value >= least and effect.low > 0


def _effects(measured: Measurements) -> dict[str, Effect]:
    held_out, (trained, withheld, new) = measured.held_out[..., 1], measured.withheld
    unaided = (measured.ratio(held_out[other], held_out[AFTER]) for other in (BEFORE, SWAPPED))
    effects = {
        "lead": measured.ratio(held_out[AFTER], measured.adapted),
        "lead before": measured.ratio(held_out[BEFORE], measured.seen[BEFORE, :, 1]),
        "rows": measured.ratio(withheld, trained),
        "recognition": measured.ratio(new, withheld),
        "differences": min(unaided, key=lambda effect: effect.value),
        "skill": measured.ratio(held_out[CONSTANT], held_out[AFTER]),
    }
    return {name: effect for name, effect in effects.items() if not np.isnan(effect.value)}
