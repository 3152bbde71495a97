"""How much work a fit does. That follows from the data's size, and never from the machine."""

import dataclasses
import math

import numpy as np

from metadeconf.auto.dataset.loading import Dataset
from metadeconf.auto.dataset.settings import Settings
from metadeconf.auto.predictors.methods import Method
from metadeconf.auto.predictors.recipes import BACKBONES

# The multiplications that all fits of one method may take, in their forward passes.
_WORK = 2.5e11
_NAMED_WORK, _NAMED_STEPS = 4, 4000
_LEAST_STEPS, _MOST_STEPS = 50, 100_000
# With more tasks than the first, training goes on for longer. With more than the second, the
# validation split alone is large enough to choose on.
_MANY_TASKS, _PLENTY_OF_TASKS = 600, 2500
# With more tasks than this, half of the folds hold out enough to choose on, and to audit.
_HALF_THE_FOLDS = 400
_MOST_LENGTHENING = 4
# Beyond this many minutes, more time also buys more steps.
_USUAL_MINUTES = 4


@dataclasses.dataclass(frozen=True)
class Effort:
    """Holds the effort of a fit.

    Attributes:
        named: Whether the user chose the method, which then gets more of the work.
        folds: How many folds are held out in turn.
        members: The size of a stored ensemble.
    """

    dataset: Dataset
    settings: Settings
    named: bool
    folds: int
    members: int

    @classmethod
    def of(cls, dataset: Dataset, named: bool) -> "Effort":
        every, prior = len(dataset.fold_scoring_sets), BACKBONES["prior"]
        costly = 2 * every * prior.steps * prior.step_cost(dataset) > _WORK
        plenty = len(dataset.tasks.names) > (_MANY_TASKS if costly else _PLENTY_OF_TASKS)
        members = 1 if plenty or dataset.schema.image_size else every
        is_halved = members > 3 and len(np.unique(dataset.tasks.units)) > _HALF_THE_FOLDS
        return cls(
            dataset, dataset.settings, named, members // 2 if is_halved else members, members
        )

    @property
    def withholds_rows(self) -> bool:
        """Tells whether each fold's model lacks a few rows, which serves only a paired audit."""
        return self.folds > 1

    @property
    def seconds(self) -> float:
        return 60 * (self.settings.minutes or math.inf)

    def steps(self, method: Method) -> int:
        recipe = method.family.recipe
        if recipe is None or self.settings.steps:
            return self.settings.steps or 0
        usual = recipe.steps * min(
            max(len(self.dataset.tasks.names) / _MANY_TASKS, 1), _MOST_LENGTHENING
        )
        affordable = _WORK / (2 * self.members * recipe.step_cost(self.dataset))
        if self.named:
            usual, affordable = (
                max(usual, _NAMED_STEPS * (not recipe.is_prior)),
                _NAMED_WORK * affordable,
            )
        longer = max((self.settings.minutes or 0) / _USUAL_MINUTES, 1)
        return math.ceil(min(longer * max(min(usual, affordable), _LEAST_STEPS), _MOST_STEPS))
